"""How the extents of what a function returns follow from those of the window that it was given."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from functx._core import pytree
from functx._core.checks import describe
from functx._patches.geometry import Ints, as_list, one_per_dim, resolve_dims, unit_of

Scale: TypeAlias = float | Sequence[float] | Mapping[Any, Any]


class Resolution(NamedTuple):
    """Along one dim, a window loses `dropped` elements at each end, and `unit` become `scaled`.

    `unit` divides the size and the step, and so the function's stride divides it.
    """

    unit: int
    scaled: int
    dropped: int

    def of(self, length: int) -> int:
        """`length * scale`, rounded down."""
        return length * self.scaled // self.unit

    def allows(self, window: int, result: int) -> bool:
        """Whether `result` is the scaled extent of `window`, rounded either way to whole units."""
        kept = window - 2 * self.dropped
        low, high = kept // self.unit, (kept + self.unit - 1) // self.unit
        return low * self.scaled <= result <= high * self.scaled


class Resolutions:
    """The `scale` of `patchwise`, checked: a `Resolution` for each dim of each output."""

    def __init__(
        self, scale: Scale, sizes: list[int], steps: list[int], halos: list[int], valid: bool
    ) -> None:
        def per_dim(scale: Any) -> list[Resolution]:
            each = one_per_dim(scale, len(sizes), "scale")
            return [
                _resolution(each[d], sizes[d], steps[d], halos[d], valid) for d in range(len(each))
            ]

        self.default = per_dim(1 if isinstance(scale, Mapping) else scale)
        self.by_name = {name: per_dim(entry) for name, entry in _by_name(scale, ())}
        self.all = [self.default, *self.by_name.values()]

    def of_outputs(self, skeleton: pytree.Skeleton) -> list[list[Resolution]]:
        """Those of each leaf. A name in `scale` stands for all the leaves under it."""
        outputs = [pytree.dotted(path) for path in pytree.paths(skeleton)]
        chosen = [self.default] * len(outputs)
        for name in sorted(self.by_name):  # A longer name overrides the one that it starts with.
            under = [at for at, output in enumerate(outputs) if f"{output}.".startswith(f"{name}.")]
            if not under:
                known = "one tensor" if outputs == [""] else f"the outputs {outputs}"
                raise ValueError(
                    f"scale names the output '{name}', but f returns {known}; "
                    "use the keys of its result, or one scale for all"
                )
            for at in under:
                chosen[at] = self.by_name[name]
        return chosen


def tiled_dims(
    shape: Sequence[int],
    dim: Ints,
    window: Sequence[int],
    along: Sequence[Resolution],
    skeleton: pytree.Skeleton,
    at: int,
) -> list[int]:
    """Where `dim` is in output number `at`, which has `shape` for a `window` of these extents."""
    name = pytree.leaf_name("the output of f", skeleton, at)
    fix = "return a tensor that has those dims"
    if all(-len(shape) <= d < len(shape) for d in as_list(dim)):
        dims = resolve_dims(dim, len(shape), of=name)
        got = [shape[d] for d in dims]
        if all(r.allows(w, n) for r, w, n in zip(along, window, got, strict=True)):
            return dims
        fix = _what_would_fit(window, got, along, pytree.dotted(pytree.paths(skeleton)[at]))
    wanted = tuple([r.of(w - 2 * r.dropped) for r, w in zip(along, window, strict=True)])
    duty = f"turn a tile's extents {tuple(window)} into {wanted}"
    duty = f"keep a tile's extents {wanted}" if wanted == tuple(window) else duty
    raise ValueError(f"f must {duty} along dim={dim}, but {name} has shape {tuple(shape)}; {fix}")


def _what_would_fit(
    window: Sequence[int], got: Sequence[int], along: Sequence[Resolution], key: str
) -> str:
    def argument(values: Sequence[Any]) -> str:
        texts = [str(x) if x != round(x, 6) else f"{float(x):.12g}" for x in values]
        return texts[0] if len(set(texts)) == 1 else f"({', '.join(texts)})"

    triples, fixes = list(zip(window, got, along, strict=True)), []
    halos = [(w - n * r.unit / r.scaled) / 2 for w, n, r in triples]
    if any(r.dropped for r in along) and not any(halos):
        fixes.append("if f pads its input, pass valid=False")
    elif all(halo >= 0 and halo.is_integer() for halo in halos):
        fixes.append(f"if f drops the borders, pass valid=True and halo={argument(halos)}")
    # A scale must turn the size, the step and the halo into whole numbers, and so their unit.
    ratios = [Fraction(n, max(w - 2 * r.dropped, 1)) for w, n, r in triples]
    nearest = [
        r._replace(scaled=max(round(x * r.unit), 1)) for x, r in zip(ratios, along, strict=True)
    ]
    if all(r.allows(w, n) for w, n, r in zip(window, got, nearest, strict=True)):
        scale = argument([Fraction(r.scaled, r.unit) for r in nearest])
        scale = f"{{{key!r}: {scale}}}" if key else scale
        fixes.append(f"if f changes the resolution, pass scale={scale}")
    else:
        fixes.append(
            "if f changes the resolution, make size, step and halo multiples of its stride, and "
            "then pass its scale"
        )
    return "; ".join(fixes)


def _by_name(scale: Any, path: pytree.Path) -> list[tuple[str, Any]]:
    if not isinstance(scale, Mapping):
        return [(pytree.dotted(path), scale)] if path else []
    return [pair for key, entry in scale.items() for pair in _by_name(entry, (*path, key))]


def _resolution(scale: Any, size: int, step: int, halo: int, valid: bool) -> Resolution:
    if isinstance(scale, bool) or not isinstance(scale, int | float | Real):
        raise TypeError(f"scale must be a number such as 4 or 0.5, got {describe(scale)}")
    scale = float(scale)
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, got {scale:g}")
    lengths = {"size": size, "step": step, "halo": 0 if valid else halo}
    unit = unit_of(*lengths.values())
    for name, length in lengths.items():
        if abs(length * scale - round(length * scale)) > 1e-7 * length * scale:
            exact = Fraction(scale).limit_denominator(10**6).denominator
            fix = f"use a multiple of {exact}, such as {name}={-(-length // exact) * exact}"
            if abs(round(unit * scale) - unit * scale) < 0.02 * unit * scale:  # as 0.33 for a third
                fix = f"write it exactly, as scale={Fraction(round(unit * scale), unit)}, or {fix}"
            raise ValueError(
                f"{name}={length} at scale={scale:g} is {length * scale:g} elements of the output; "
                f"{fix}"
            )
    return Resolution(unit, round(unit * scale), halo if valid else 0)
