site_name: functx
strict: true
theme:
  name: material
  font: false
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            merge_init_into_class: true
nav:
  - index.md
  - Guide:
      - vmap.md
      - control-flow.md
      - transformable.md
      - special-points.md
      - checkpoint.md
      - trees.md
      - repeated-values.md
      - segments.md
      - patches.md
      - masked-jacobians.md
      - per-sample.md
      - sparse.md
      - solving.md
      - recipes.md
      - plots.md
  - translations.md
  - limits.md
  - devices.md
  - figures.md
  - reference.md
  - architecture.md
