"""How arrays are seen as rows, and rows cut into tiles. Plain integers; no Pallas.

A 16-byte load must start on a 16-byte boundary, which a row of odd width does not. So a
row is an aligned *interior*, read in wide tiles, between two short *edges*, read one
element to a thread. Where tiles do not divide the interior, the last one steps back
and overlaps its neighbour. Sums mask the repeats, and stores write them twice.
"""

import dataclasses
import math

from jaxloss._backends.hardware import Gpu
from jaxloss._core.formula import Role
from jaxloss._core.job import Job
from jaxloss._core.numerics import ceil_div, round_up
from jaxloss._core.operands import Key, Operands

LANES = 128  # Threads in a block.
LINE = 64  # Interiors start and end on a multiple of this many elements: a cache line.
MIN_WIDTH = 256  # Leaves room for one tile between the edges.
MIN_LONG_ROW = 768  # From here on, a row is worth a block of its own.
MAX_INDEX = 2**31 - 2**16  # Kernels count rows, columns and blocks in int32.

_LOAD_BYTES = 16
_RESIDENT_TILE = 2048
_STREAMED_TILE = 1024  # With more, a long formula's registers leave room for only two blocks.
_BLOCK_ELEMENTS = 8192
_SLICE_BYTES = 32 * 1024  # Six such blocks share a multiprocessor and hide each other's waits.
_LARGE_SLICE_BYTES = 72 * 1024
_MAX_SLICE_BYTES = 96 * 1024
_PORTABLE_CLUSTER = 8
_MAX_BLOCKS = 64  # Of one row.
_RESERVED_BYTES = 4 * 1024  # Of shared memory, for the driver and for sums across warps.
_MAX_PACKED_ROW = 160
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


def _interior(width: int) -> int:
    return width if width % LINE == 0 else (width - LINE + 1) // LINE * LINE


def _cut(width: int, itemsize: int, blocks: int, largest: int) -> Cut:
    """The widest loads and tiles that fit, shared evenly among at most `blocks` blocks."""
    interior = _interior(width)
    tile = min(largest, 1 << (interior.bit_length() - 1))
    if interior % tile and interior < 8 * tile:
        tile = max(tile // 2, LANES)  # In a short row the last tile's overlap would weigh.
    vector = min(_LOAD_BYTES // itemsize, tile // LANES)
    return Cut(width, vector, tile, steps=ceil_div(ceil_div(interior, tile), blocks))


def largest_index(operands: Operands, width: int) -> int:
    """The most rows, columns or elements that a kernel counts in any of its arrays."""
    logits = operands["logits"]
    if width < MIN_WIDTH:
        return logits.size
    if width % LINE == 0:
        return max(width, logits.size // width)
    # Ragged rows lie end to end, and an operand that they share has a copy for each alignment.
    copies = _LOAD_BYTES // logits.itemsize * round_up(width, LINE)
    shared = (v.size for v in operands.values() if v.size < logits.size and v.size % width == 0)
    return max(logits.size, max(shared, default=0) // width * copies)


def streaming_cut(width: int, itemsize: int) -> Cut:
    """For the elementwise kernel."""
    return _cut(width, itemsize, ceil_div(width, _BLOCK_ELEMENTS), _STREAMED_TILE)


def staged(job: Job, operands: Operands) -> list[str]:
    """The operands that a row kernel holds on chip: full-sized, and wider than a byte."""
    full = (name for name in operands if job.role(name) in (Role.LOGITS, Role.ELEMENT))
    shape = operands["logits"].shape
    return [name for name in full if operands[name].shape == shape and operands[name].itemsize > 1]


def row_cut(job: Job, operands: Operands, gpu: Gpu) -> Cut | None:
    """For the row kernel: a few blocks hold a row, one cluster's if they can. None if too long.

    Other blocks wait for each other, so they take at most half of the GPU's shared memory.
    """
    width = max(operands["logits"].shape[job.class_axis], MIN_WIDTH)
    staged_bytes = sum(operands[name].itemsize for name in staged(job, operands))
    fits_portably = width * staged_bytes <= _PORTABLE_CLUSTER * _LARGE_SLICE_BYTES
    cluster = [_PORTABLE_CLUSTER if fits_portably else gpu.max_cluster] * (gpu.max_cluster > 1)
    room = min(_MAX_SLICE_BYTES, gpu.shared_memory // 2 - _RESERVED_BYTES)
    resident = min(_MAX_BLOCKS, gpu.resident_blocks)
    usual = [(most, _RESIDENT_TILE) for most in (*cluster, resident)]
    # A slice is whole tiles, so smaller ones leave less of its room unused.
    for most, tile in (*usual, (resident, _RESIDENT_TILE // 2)):
        blocks = min(ceil_div(width * staged_bytes, _SLICE_BYTES), most)
        cut = _cut(width, operands["logits"].itemsize, blocks, tile)
        if cut.length * staged_bytes <= room:
            return cut
    return None


@dataclasses.dataclass(frozen=True)
class Team:
    """How a block's threads share short rows."""

    # Threads for each row, and rows for each thread. One of them is 1.
    lanes: int
    repeats: int
    # Whether a block's rows are one piece of memory, which it then copies at once.
    is_packed: bool


def short_rows_team(job: Job, operands: Operands, gpu: Gpu) -> Team | None:
    """None if the rows are too long, or too few, for the short-row kernel."""
    logits = operands["logits"]
    classes, is_last = (
        logits.shape[job.class_axis],
        math.prod(logits.shape[job.class_axis :]) == logits.shape[job.class_axis],
    )
    row_bytes = classes * (
        sum(operands[name].itemsize for name in staged(job, operands))
        + 4 * (Key.INDICES in operands)
    )
    room = min(_MAX_SHORT_BYTES, gpu.shared_memory - _RESERVED_BYTES)
    if not LANES * classes <= logits.size <= MAX_INDEX:
        return None
    if LANES * row_bytes <= room and not is_last:
        return Team(1, 1, is_packed=False)
    if LANES * row_bytes <= room and classes <= _MAX_PACKED_ROW:
        # Several rows to a thread share the arithmetic of their addresses.
        return Team(1, next((n for n in (4, 2) if n * LANES * row_bytes <= _SLICE_BYTES), 1), True)
    is_medium = is_last and classes < MIN_LONG_ROW and Key.INDICES not in operands
    return Team(16 if classes < 512 else 32, 1, is_packed=False) if is_medium else None


def column_axes(job: Job, operands: Operands) -> int:
    """How many trailing axes the elementwise kernel can treat as one row.

    They must be all summed or all kept, and no operand may broadcast over only some.
    """
    shape = operands["logits"].shape
    if Key.INDICES in operands:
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
