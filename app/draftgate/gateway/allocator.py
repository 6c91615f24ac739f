"""Has glibc give a large buffer's memory back as soon as it is freed.

Left alone, it learns to keep buffers of up to 32 MiB in its heap, and the holes that they leave
add hundreds of megabytes to what `max_buffered_bytes` counts.
"""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def release_large_buffers() -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**22)
        mallopt(_M_TRIM_THRESHOLD, 2**24)
