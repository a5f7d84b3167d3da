import threading

import pytest

from functx._core.chunking import check_chunk_size, chunked, chunks


def test_chunks_cover_the_range():
    assert chunks(5, 2) == [slice(0, 2), slice(2, 4), slice(4, 5)]
    assert chunks(5, None) == chunks(5, 9) == [slice(0, 5)]
    assert chunks(0, 2) == [slice(0, 0)]


@pytest.mark.parametrize("progress", [False, True])
def test_bar_is_shown_on_request_and_leaves_no_thread(capsys, progress):
    threads = threading.active_count()
    with chunked(5, 2, progress, "tiles") as pieces:
        assert list(pieces) == chunks(5, 2)
    assert ("3/3" in capsys.readouterr().err) is progress
    assert threading.active_count() == threads


def test_bar_is_closed_on_an_error():
    with pytest.raises(KeyError), chunked(5, 2, True, "tiles") as bar:
        raise KeyError
    assert bar.disable


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError)])
def test_bad_chunk_size(value, error):
    with pytest.raises(error, match="chunk_size"):
        check_chunk_size(value)
