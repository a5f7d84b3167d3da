"""Cutting work into chunks, with an optional progress bar."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from functx._core.checks import as_int
from functx._torch.settings import ignoring_warning


def check_chunk_size(chunk_size: int | None) -> int | None:
    """`chunk_size` as None or a positive int."""
    return None if chunk_size is None else as_int(chunk_size, "chunk_size", minimum=1)


def chunks(total: int, chunk_size: int | None) -> list[slice]:
    """Slices that cover `range(total)`. There is always one, so that empty work has a shape."""
    if chunk_size is None or total == 0:
        return [slice(0, total)]
    return [slice(start, min(start + chunk_size, total)) for start in range(0, total, chunk_size)]


@contextmanager
def chunked(
    total: int, chunk_size: int | None, progress: bool, label: str
) -> Iterator[Iterable[slice]]:
    """`chunks`, counted off on a bar if `progress` is set. The bar is closed on an error too."""
    pieces = chunks(total, chunk_size)
    if not progress:
        yield pieces
        return
    with ignoring_warning("IProgress not found"):  # A text bar does as well.
        from tqdm.auto import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # tqdm's monitor thread would outlive the call.

    with Bar(pieces, desc=label, unit="chunk") as bar:
        yield bar
