"""Compressed bodies, against the libraries' own compressors."""

import gzip
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.datastructures import Headers

from draftgate.gateway.body.encodings import decode, decoded_size, encoding_of, zstd
from draftgate.gateway.errors import ApiError

COMPRESS = {"gzip": gzip.compress, "zstd": zstd.compress}
pytestmark = pytest.mark.parametrize("encoding", COMPRESS)
# Around the sizes in which input is fed and output is taken.
sizes = st.sampled_from([0, 1, 2**14, 2**18 - 1, 2**18, 2**18 + 1, 2**19]) | st.integers(0, 2**15)


@given(frames=st.lists(st.tuples(sizes, st.booleans()), min_size=1, max_size=3))
def test_any_row_of_frames_gives_back_what_was_compressed(encoding, frames):
    parts = [random.Random(0).randbytes(size) if noise else b"a" * size for size, noise in frames]
    raw, whole = b"".join(map(COMPRESS[encoding], parts)), b"".join(parts)
    assert decode(raw, encoding) == whole
    assert decoded_size(raw, encoding, len(whole)) == len(whole)


def test_a_body_that_is_cut_anywhere_or_has_a_tail_is_refused(encoding):
    raw = COMPRESS[encoding](b'{"prompt": "How far is the harbour?"}')
    for damaged in [*(raw[:end] for end in range(1, len(raw))), raw + b"tail", b"{}"]:
        with pytest.raises(ApiError, match=f"cannot be read as {encoding}"):
            decode(damaged, encoding)


def test_measuring_a_huge_body_keeps_nothing_and_stops_at_the_limit(encoding):
    raw = COMPRESS[encoding](bytes(2**24)) * 64
    tracemalloc.start()
    try:
        assert 2**25 < decoded_size(raw, encoding, 2**25) <= 2**25 + 2**18
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_a_long_row_of_empty_frames_is_refused(encoding):
    with pytest.raises(ApiError, match="frames"):
        decoded_size(COMPRESS[encoding](b"") * 10**5, encoding, 100)


def test_an_encodings_name_is_read_as_http_allows(encoding):
    def read(*values):
        return encoding_of(Headers(raw=[(b"content-encoding", each.encode()) for each in values]))

    assert read(encoding.upper()) == read(f"identity, {encoding}") == encoding
    assert (read(), read(""), read("Identity"), read("x-gzip")) == (None, None, None, "gzip")
    with pytest.raises(ApiError, match=f"'{encoding}, br'"):
        read(encoding, "br")
