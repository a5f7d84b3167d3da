"""The one package that touches torch's private API.

Each name says why the public API does not do, and has a test in `tests/torch_api/` that fails when
torch changes it. Most code needs only `questions.py`.
"""
