"""How arrays are seen as rows, and rows cut into tiles. Plain integers; no Pallas.

A 16-byte load must start on a 16-byte boundary, which a row of odd width does not. So a
row is an aligned *interior*, read in wide tiles, between two short *edges*, read one
element to a thread. Where tiles do not divide the interior, the last one steps back
and overlaps its neighbour. Sums mask the repeats, and stores write them twice.
"""

import dataclasses
import math

from jaxloss._job import Job, Operands, slope_dtype

LANES = 128  # Threads in a block.
LINE = 64  # Interiors start and end on a multiple of this many elements: a cache line.
MIN_WIDTH = 256  # Leaves room for one tile between the edges.
MAX_INDEX = 2**31 - 2**16  # Kernels count rows, columns and blocks in int32.

_TILE = 2048
_BLOCK_ELEMENTS = 8192
_SLICE_BYTES = 32 * 1024  # Six such blocks share a multiprocessor and hide each other's waits.
_LARGE_SLICE_BYTES = 72 * 1024
_MAX_SLICE_BYTES = 96 * 1024
_PORTABLE_CLUSTER = 8
_MAX_CLUSTER = 16
_MAX_SHORT_ROW = 160
_MAX_SHORT_BYTES = 80 * 1024


@dataclasses.dataclass(frozen=True)
class Cut:
    """A row of `width` as `blocks` blocks, each of up to `steps` tiles of `tile` elements."""

    width: int
    vector: int
    tile: int
    steps: int

    @property
    def ragged(self) -> bool:
        return self.width % LINE != 0

    @property
    def interior(self) -> int:
        return _interior(self.width)

    @property
    def length(self) -> int:
        """The most elements that one block covers."""
        return min(self.tile * self.steps, self.interior)

    @property
    def tiles(self) -> int:
        return ceil_div(self.interior, self.tile)

    @property
    def blocks(self) -> int:
        return ceil_div(self.tiles, self.steps)

    @property
    def overlaps(self) -> bool:
        return self.interior % self.tile != 0


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def _interior(width: int) -> int:
    return width if width % LINE == 0 else (width - LINE + 1) // LINE * LINE


def _cut(width: int, itemsize: int, blocks: int) -> Cut:
    """The widest loads and tiles that fit, shared evenly among at most `blocks` blocks."""
    interior = _interior(width)
    tile = min(_TILE, 1 << (interior.bit_length() - 1))
    if interior % tile and interior < 8 * tile:
        tile = max(tile // 2, LANES)  # In a short row the last tile's overlap would weigh.
    vector = min(16 // itemsize, tile // LANES)
    return Cut(width, vector, tile, steps=ceil_div(ceil_div(interior, tile), blocks))


def streaming_cut(width: int, itemsize: int) -> Cut:
    """For the elementwise kernel."""
    return _cut(width, itemsize, ceil_div(width, _BLOCK_ELEMENTS))


def resident_cut(width: int, itemsize: int, staged_bytes: int) -> Cut | None:
    """For the row kernel: the blocks of one cluster hold a row. None if it does not fit."""
    row_bytes = width * staged_bytes
    fits_portably = row_bytes <= _PORTABLE_CLUSTER * _LARGE_SLICE_BYTES
    blocks = min(
        ceil_div(row_bytes, _SLICE_BYTES), _PORTABLE_CLUSTER if fits_portably else _MAX_CLUSTER
    )
    cut = _cut(width, itemsize, blocks)
    return cut if cut.length * staged_bytes <= _MAX_SLICE_BYTES else None


def staged(operands: Operands) -> list[str]:
    """The operands that the row kernel holds on chip: full-sized, and wider than a byte."""
    shape = operands["predictions"].shape
    names = [name for name in ("predictions", "labels", "targets") if name in operands]
    return [name for name in names if operands[name].shape == shape and operands[name].itemsize > 1]


def row_cut(operands: Operands, axis: int) -> Cut | None:
    predictions = operands["predictions"]
    staged_bytes = sum(operands[name].itemsize for name in staged(operands))
    return resident_cut(max(predictions.shape[axis], MIN_WIDTH), predictions.itemsize, staged_bytes)


def short_rows_a_block(operands: Operands) -> int | None:
    """How many rows a block takes, if they are short and many enough for a thread each."""
    predictions = operands["predictions"]
    classes, dtypes = predictions.shape[-1], [operands[name].dtype for name in staged(operands)]
    # A slope needs a place of its own if it is wider than its operand.
    held = dtypes + [slope_dtype(dtype) for dtype in dtypes if slope_dtype(dtype) != dtype]
    block_bytes = LANES * classes * sum(dtype.itemsize for dtype in held)
    is_short = classes <= _MAX_SHORT_ROW and block_bytes <= _MAX_SHORT_BYTES
    if not is_short or predictions.size < LANES * classes:
        return None
    # Several rows to a thread share the arithmetic of their addresses.
    return LANES * next((rows for rows in (4, 2) if rows * block_bytes <= _SLICE_BYTES), 1)


def column_axes(job: Job, operands: Operands) -> int:
    """How many trailing axes the elementwise kernel can treat as one row.

    They must be all summed or all kept, and no operand may broadcast over only some.
    """
    shape = operands["predictions"].shape
    if "positives" in operands:
        return 1
    count = min(1, len(shape))
    while count < len(shape) and math.prod(shape[-count - 1 :]) <= MAX_INDEX:
        axes = range(-count - 1, 0)
        summed = {axis in job.sum_axes for axis in axes if shape[axis] > 1}
        widths = {math.prod(value.shape[-count - 1 :]) for value in operands.values()}
        if len(summed) > 1 or not widths <= {1, math.prod(shape[-count - 1 :])}:
            break
        count += 1
    return count
