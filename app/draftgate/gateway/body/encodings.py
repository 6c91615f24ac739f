"""Request bodies with a Content-Encoding."""

import io
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from starlette.datastructures import Headers

from draftgate.gateway.errors import ApiError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_DECODERS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "zstd": zstd.ZstdDecompressor,
}
_IN, _OUT = 2**14, 2**18
# Empty frames cost time and add no size, so no other limit would stop them.
_MOST_FRAMES = 2**14


def encoding_of(headers: Headers) -> str | None:
    words = ",".join(headers.getlist("content-encoding")).lower().replace(" ", "").split(",")
    name = ", ".join(word for word in words if word not in ("", "identity"))
    name = "gzip" if name == "x-gzip" else name
    if name and name not in _DECODERS:
        raise ApiError(
            415,
            "unsupported_encoding",
            f"The body's Content-Encoding is '{name[:100]}'. Send it as gzip, as zstd, or plain.",
            headers={"Accept-Encoding": ", ".join(_DECODERS)},
        )
    return name or None


def decoded_size(raw: bytes, encoding: str, most: int) -> int:
    """Keeps nothing, and stops counting once it is past `most`."""
    size = 0
    for piece in _pieces(raw, encoding):
        if (size := size + len(piece)) > most:
            break
    return size


def decode(raw: bytes, encoding: str) -> bytes:
    with io.BytesIO() as body:
        body.writelines(_pieces(raw, encoding))
        return body.getvalue()


def _pieces(raw: bytes, encoding: str) -> Iterator[bytes]:
    """Both formats allow several frames in a row."""
    source = io.BytesIO(raw)
    for _ in range(_MOST_FRAMES):
        frame, piece = _DECODERS[encoding](), b""
        while not frame.eof:
            # zlib hands back the input that it had no room for. zstd keeps it.
            is_full = len(piece) == _OUT
            data = getattr(frame, "unconsumed_tail", b"") if is_full else source.read(_IN)
            if not (data or is_full):
                raise _damaged(encoding, "it is cut off")
            try:
                yield (piece := frame.decompress(data, _OUT))
            except (zlib.error, zstd.ZstdError) as error:
                raise _damaged(encoding, str(error)) from None
        if source.seek(-len(frame.unused_data), io.SEEK_CUR) == len(raw):
            return
    raise _damaged(encoding, f"it has more than {_MOST_FRAMES} frames")


def _damaged(encoding: str, cause: str) -> ApiError:
    message = (
        f"The body cannot be read as {encoding}: {cause}. "
        "Compress it again, or send it plain with no Content-Encoding."
    )
    return ApiError(400, "invalid_encoding", message)
