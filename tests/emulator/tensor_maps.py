"""Maps for tensor_copies.cpp, within the limits that the driver documents."""

import struct
from array import array

_CORNER_LIMITS = {1: 2**15, 2: 2**7, 3: 2**4}


def encoded(layout, address):
    _, dtype, sizes, strides, channels, rows, walks = layout
    assert address % 16 == 0
    assert all(0 < size <= 2**32 for size in sizes)
    assert all(stride % 16 == 0 and 0 < stride < 2**40 for stride in strides)
    assert layout.row_bytes in (32, 64, 128)
    assert 0 < rows <= (1024 if walks else 256)
    assert len(sizes) == (len(walks) + 2 if walks else 5)
    for size, (before, after, step) in zip(sizes[1:], walks, strict=False):
        limit = _CORNER_LIMITS[len(walks)]
        assert -limit <= min(before, after) <= max(before, after) < limit
        assert before < size + after
        assert 0 < step <= 8
    columns = zip(*walks, *[(0, 0, 0)] * (3 - len(walks)), strict=True)
    numbers = (
        *(*strides, 0, 0)[:4],
        *(*sizes, 1, 1)[:5],
        *(number for column in columns for number in column),
        *(len(walks), layout.row_bytes // channels, dtype == "tf32", layout.row_bytes, rows),
    )
    return array("Q", struct.pack("P4q19i12x", address, *numbers))
