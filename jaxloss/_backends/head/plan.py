"""Every size and threshold of a last layer, as pure functions of plain numbers."""

import dataclasses
from typing import Any, NamedTuple

from jaxloss._core.numerics import ceil_div, round_up

MIB = 2**20
MIN_FACTORED = 2**22  # With fewer logits, XLA's engine takes a CPU more steps than it saves.
MIN_TAPERED = 1024  # Smaller blocks gain too little from skipping masked examples.
MIN_CONVERTED = 192  # From so many examples, a split matmul costs more than copies of the kernel.
MIN_WIDENED = 1024  # From so many examples, a matmul costs more than a float32 gradient's trip.
MAX_ROWS = 2**15
NARROW_DEPTH = 256  # Up to this, a warpgroup's registers hold a whole row of the gradient.
ADAPTER_RANK = 128  # Up to this, a second layer is worth three times its depth in the sweep.
PASS_TURNS = 16  # A pass over a block may take a copy of one turn's rows.
LISTED_AT_ONCE = 4  # Each takes a copy of a block's features.
TILE, WIDE_DEPTH, WIDE_TILE, PAIRED_ROWS, PAIRED_GROUP = 64, 128, 256, 256, 128

# An H100's bytes and half-precision multiplications a second, and the seconds that an engine's
# small launches take beyond those of the plain computation.
_BANDWIDTH, _RATE, _LAUNCHES = 3e12, 3.3e14, 8e-5
# The bytes that XLA's passes over float32 products move for each logit, and those of a pass.
_XLA_TRAFFIC, _CUBLAS_TRAFFIC, _PASS_TRAFFIC = 18, 8, 4
_ENOUGH_BLOCKS = 1024  # Several waves over the GPU, so that the last one counts for little.
_ROUND, _ROUND_CHUNK, _ROUNDEST = 128, 512, 4096  # Round sizes spare XLA's matmuls from padding.
# A CPU is fastest when a block stays in its cache. A block of whole rows needs more: enough
# examples to pay for each pass over the kernel matrix.
_CPU_CHUNK_BYTES, _CPU_BLOCK_BYTES, _CPU_ROWS = 8 * MIB, 256 * MIB, 256
# For more listed classes, plain blocks beat gathering their columns: 1.5× for 32 in bfloat16.
_CPU_SLOTS = 16
_LOGIT_BYTES = 4
_SUMS_BYTES = 64  # What is kept for each example, beside its row.
_TYPICAL_SIZE = 4096  # Stands in for a symbolic one.


@dataclasses.dataclass(frozen=True)
class Problem:
    examples: int
    depth: int
    classes: int
    memory_limit: int
    platform: str | None = "cuda"
    # Whether all of an example's classes must be in one block.
    by_row: bool = True
    is_masked: bool = False
    # Bytes: of an entry of the matrix, for each logit of a block, and of the kernel's gradient.
    itemsize: int = 2
    stored: int = 0
    kernel_gradient: int = 0
    # Whether the factors go through `scaling.py`, and how many copies of the kernel that makes.
    is_scaled: bool = False
    copies: int = 0
    has_units: bool = False  # Whether the block is float16.
    is_quantised: bool = False
    has_bias_gradient: bool = False
    excludes: bool = False  # A kernel then reads a bit for each logit, in each sweep's order.
    # Whether the stored values take a pass of their own before the gradients' matmuls.
    has_pass: bool = False
    # Whether each example has one label or `Positives`, and all have the same scale.
    is_plain: bool = True
    searches: bool = False  # For the top k. It then lists the classes of k tiles.
    # How many classes each example lists, and whether the kernel lies in memory as `[C, D]`.
    slots: int = 1
    kernel_is_transposed: bool = False
    # The room for a block between the forward and the backward pass, in bytes.
    kept_bytes: int = 0


class Walk(NamedTuple):
    """How the examples are cut into blocks. The unmasked ones come first, if it `sorts`."""

    rows: int
    sorts: bool = False
    # Whether the loop ends after the last unmasked example. JAX cannot reverse such a loop.
    stops: bool = False
    # If not 0, the size of the last blocks. Each block costs a pass over the kernel's gradient.
    tail: int = 0


class Plan(NamedTuple):
    walk: Walk
    # How many classes are taken at a time, and the depth and that number in whole tiles.
    classes: int
    depth: int = 0
    width: int = 0
    is_narrow: bool = False
    # Whether the forward pass keeps its first block.
    keeps: bool = False
    # Whether the engine's matrix is `[C, D]`.
    is_transposed: bool = True
    # How many columns of a block are multiplied at once, in the sweep and in the gradients.
    piece: int = 0
    gradient_piece: int = 0
    # How many logits a second look may take at once.
    look: int = 0
    # Of the kernel's gradient. Where that is the kernel's own, no copy has to trim it.
    gradient_width: int = 0
    gradient_is_transposed: bool = False


def kept_bytes(problem: Problem) -> int:
    """Room for any engine's block. It is fixed when tracing, before the engine is known."""
    if _may_be_narrow(problem) or not suits_xla_engine(dataclasses.replace(problem, platform=None)):
        return 0
    row = round_up(problem.classes, _ROUNDEST) * problem.stored + _SUMS_BYTES
    return min(problem.memory_limit, round_up(problem.examples, 2 * WIDE_TILE) * row)


def suits_tensor_cores(problem: Problem, has_cap: bool) -> bool:
    tile = _wide_unit(problem.depth) * problem.classes * (4.2 if has_cap else 2.1)
    fits = not problem.by_row or _may_be_narrow(problem) or tile <= problem.memory_limit
    is_large = min(problem.examples, problem.classes) >= TILE
    if problem.searches:
        return is_large and _search_pays(problem)
    unit = TILE if _may_be_narrow(problem) else WIDE_TILE
    return fits and is_large and _beats_plain(problem, round_up(problem.examples, unit), 0)


def suits_cublas(problem: Problem) -> bool:
    fits = TILE * problem.classes * problem.stored <= share(problem, 3 / 4)
    return fits and _beats_plain(problem, round_up(problem.examples, TILE), _CUBLAS_TRAFFIC)


def suits_xla_engine(problem: Problem) -> bool:
    if problem.platform == "cuda":
        return _beats_plain(problem, problem.examples, _XLA_TRAFFIC)
    if problem.platform == "cpu" and problem.slots > _CPU_SLOTS and not problem.kept_bytes:
        return False
    # A CPU's plain blocks widen a narrow kernel, which counts as much as its logits.
    length = max(problem.examples, problem.depth * (problem.itemsize == 2))
    return length * problem.classes >= MIN_FACTORED


def _search_pays(problem: Problem) -> bool:
    """Whether to score k tiles again costs less than to write and read float32 logits."""
    gathered = 2 * problem.slots * round_up(problem.depth, WIDE_DEPTH)  # At half the bandwidth.
    saved = problem.examples * 2 * (_LOGIT_BYTES * problem.classes - gathered)
    copied = 4 * (1 + problem.copies) * problem.depth * problem.classes
    return (saved - copied) / _BANDWIDTH > _LAUNCHES


def _beats_plain(problem: Problem, rows: int, traffic: int) -> bool:
    """Whether a GPU's engine, on `rows` in whole tiles, is faster than one block of float32 logits.

    With few examples each matmul waits for the kernel, and any copy of it costs as much again.
    """
    logits, entries = problem.examples * problem.classes, problem.depth * problem.classes
    if 2 * _LOGIT_BYTES * logits > share(problem, 1):
        return True
    count = 1 + bool(problem.stored) + bool(problem.kernel_gradient)

    def matmuls(rows: int, itemsize: int) -> float:
        return count * entries * itemsize * max(rows / 2 / _RATE, 1 / _BANDWIDTH)

    # Plain blocks convert a kernel only beside bfloat16 features, and then as an engine does.
    converts = problem.copies > 0 and (problem.has_units or problem.examples < MIN_CONVERTED)
    plain = matmuls(problem.examples, 4 if converts else problem.itemsize)
    # A float16 block takes one more pass, which plain blocks take only for a float16 kernel.
    moved = (traffic - _XLA_TRAFFIC + _PASS_TRAFFIC * (problem.has_units and converts)) * logits
    moved += converts * (8 + 2 * problem.copies) * entries
    if problem.by_row and not problem.kernel_is_transposed and not problem.copies:
        moved += 4 * min(entries, 16 * problem.examples * problem.slots * problem.depth)
    return matmuls(rows, problem.itemsize) + moved / _BANDWIDTH + _LAUNCHES < plain


def on_tensor_cores(problem: Problem) -> Plan:
    # Only a kept block, or the sum of the kernel's gradient, gains from the last quarter.
    budget = share(problem, 39 / 40 if problem.kernel_gradient or problem.kept_bytes else 3 / 4)
    is_narrow = _may_be_narrow(problem) and problem.is_plain and not problem.has_pass
    if is_narrow:  # It stores nothing but a table of its tiles.
        depth, unit, class_unit, each = round_up(problem.depth, TILE), TILE, TILE, 8 / TILE**2
    else:  # The bias's gradient is that of a kernel of depth 1. Sums and units take 5% more.
        depth, unit = round_up(problem.depth, WIDE_DEPTH), _wide_unit(problem.depth)
        class_unit = _wide_unit(1) if problem.has_bias_gradient else unit
        each = max(1.05 * problem.stored, 0.4 if problem.searches else 0.1)
    examples = round_up(problem.examples, unit)
    each += problem.excludes * (1 + is_narrow) / 8
    most = budget / (each * min(examples, MAX_ROWS))
    if most < problem.classes or not problem.kernel_gradient:
        # Beside its logits, a class has a copy of its column and that column's gradient.
        # For all classes at once, those take the place of the gradient's float32 sum.
        most = budget / (each * min(examples, MAX_ROWS) + 8 * problem.depth)
    classes = _chunk(problem, most)
    width, entries = round_up(classes, class_unit), problem.depth * classes
    is_transposed = is_narrow or (problem.by_row and not _gathers_columns(problem))
    piece = 0
    if problem.is_quantised:  # The pieces are unrolled, so they must be few.
        piece = _even_size(width, max(share(problem, 1 / 8) / (2 * depth), width / 16), class_unit)
        is_transposed, width = problem.kernel_is_transposed, round_up(width, piece)
    padded = depth * round_up(classes, 8 if is_transposed else TILE)
    is_as_given = padded <= entries and is_transposed == problem.kernel_is_transposed
    is_copied = problem.copies > 0 or not (is_as_given or problem.is_quantised)
    # A single block needs no float32 sum of the kernel's gradient, and can use that room.
    spare = (4 - problem.kernel_gradient) * entries if not problem.kept_bytes else 0
    if not (problem.kernel_gradient and examples * width * each <= budget + spare):
        spare = -_matrix_bytes(problem, budget, padded, entries) * is_copied
    rows = _even_size(examples, min((budget + spare) / (each * width), MAX_ROWS), unit)
    stops = problem.is_scaled or (problem.has_pass and problem.is_masked)
    walk = Walk(rows, problem.is_masked, stops)
    return Plan(walk, classes, depth, width, is_narrow)._replace(
        keeps=_keeps(problem, rows, width),
        is_transposed=is_transposed,
        piece=piece,
        look=_look(problem),
        # Mosaic ignores the column of a copy to a matrix that is one tile wide, so the tiles past
        # its end, which the hardware would skip, overwrite it.
        gradient_width=max(round_up(classes, TILE), min(2 * TILE, width)),
        gradient_is_transposed=problem.kernel_is_transposed and (is_narrow or unit == WIDE_TILE),
    )


def narrow_grid(rows: int, columns: int, depth: int) -> tuple[int, int]:
    """The warpgroups of a narrow kernel's block, and the parts that its columns make."""
    team = 3 if depth <= 128 else 2  # As many as have registers for the gradient.
    splits = ceil_div(_ENOUGH_BLOCKS, ceil_div(rows, team * TILE))
    return team, max(min(splits, columns // (8 * TILE)), 1)


def beside_cublas(problem: Problem) -> Plan:
    return on_xla(problem, has_kernel=True)


def on_xla(problem: Problem, has_kernel: bool = False) -> Plan:
    """XLA's engine takes only formulas that go by row. A kernel after it needs whole tiles."""
    row_unit, class_unit = (TILE, WIDE_TILE) if has_kernel else (1, _ROUND)
    depth, classes, each = problem.depth, problem.classes, float(problem.stored or problem.itemsize)
    if problem.platform == "cpu":
        most = share(problem, 3 / 4) / (each * classes)
        if not problem.kept_bytes:
            most = min(most, max(_CPU_BLOCK_BYTES / (each * classes), _CPU_ROWS))
        rows, width = _even_size(problem.examples, min(most, MAX_ROWS), 1), classes
        # A CPU widens both factors of a piece, and writes its product before it adds it.
        left = max(share(problem, 1) - rows * classes * each, 0) / 2
        piece = gradient_piece = _even_size(classes, left / (4 * (rows + depth)), 1)
    else:
        # XLA splits a long contraction with a small result into a power of two of parts. If
        # those are uneven it pads a copy of the block: 1.8× the memory at 8192×128×500000.
        parts = 1 << (classes // (4 * max(depth, 1))).bit_length()
        width = gradient_piece = round_up(classes, min(max(parts, class_unit), _ROUNDEST))
        budget = share(problem, 13 / 16 if problem.has_units else 15 / 16)
        if problem.has_units:  # The kernel's gradient is written before it meets its units.
            gradient_piece = _even_size(width, share(problem, 1 / 12) / (4 * depth), _ROUND)
        budget -= _matrix_bytes(problem, budget, depth * width, depth * classes)
        if has_kernel:  # Each strip has its sums, and each tile a unit.
            each = 1.05 * each + problem.excludes / 8
        most = min(budget / (each * width), MAX_ROWS)
        rows = _even_size(problem.examples, most, _ROUND if most >= _ROUND else row_unit)
        if has_kernel:  # Its products may take the room that the block leaves.
            room = share(problem, 1 / 20) + max(budget - rows * each * width, 0)
            piece = _even_size(width, room / (4 * (rows + depth)), class_unit)
        else:
            piece = _even_size(width, share(problem, 1 / 20) / (4 * rows), class_unit)
    keeps = _keeps(problem, rows, width)
    walk = _stopping_walk(problem, rows, row_unit, may_taper=not keeps)
    # A CPU is better off with no copy.
    is_transposed = problem.platform != "cpu" or problem.kernel_is_transposed
    return Plan(walk, classes, depth, width, False, keeps, is_transposed)._replace(
        piece=piece,
        gradient_piece=gradient_piece,
        look=_look(problem),
        gradient_width=width,
        gradient_is_transposed=problem.kernel_is_transposed,
    )


def in_dense_blocks(problem: Problem) -> Plan:
    """For the fallback. `stored` counts the logits and their gradient.

    Only a quantised kernel is multiplied in pieces.
    """
    logits = logits_at_once(problem)
    classes = _chunk(problem, logits / (problem.examples + problem.depth))
    most = logits // classes
    rows = _even_size(problem.examples, most, _ROUND if _ROUND <= most < problem.examples else 1)
    walk = _stopping_walk(problem, rows) if problem.platform else Walk(rows)
    piece = _even_size(classes, share(problem, 1 / 16) / (4 * (rows + problem.depth)), _ROUND)
    return Plan(walk, classes, piece=piece)


def logits_at_once(problem: Problem) -> int:
    if problem.platform == "cpu":  # It writes several arrays of a block's size.
        budget = min(
            share(problem, 1 / 4), _CPU_BLOCK_BYTES if problem.by_row else _CPU_CHUNK_BYTES
        )
    else:  # So does plain code that is differentiated.
        budget = share(problem, 15 / 16 if problem.by_row and problem.platform else 1 / 5)
    return budget // problem.stored


def in_groups(problem: Problem) -> Plan:
    """For a divergence between two layers. Each group of classes keeps a few sums."""
    width = round_up(problem.classes, PAIRED_GROUP)
    most = share(problem, 39 / 40) / (width * (4.2 if problem.stored else 0.4))
    rows = _even_size(problem.examples, most, PAIRED_ROWS)
    return Plan(
        _stopping_walk(problem, rows, PAIRED_ROWS)._replace(sorts=True), problem.classes, 0, width
    )


def share(problem: Problem, fraction: float) -> int:
    return int(problem.memory_limit * fraction)


def known(size: Any) -> int:
    return max(size, 1) if isinstance(size, int) else _TYPICAL_SIZE


def at_a_look(chosen: Plan, length: int) -> int:
    """How many rows or columns of this `length`."""
    return max(chosen.look // length // 8, 1) * 8


def _may_be_narrow(problem: Problem) -> bool:
    return problem.itemsize == 2 and not problem.is_scaled and problem.depth <= NARROW_DEPTH


def _look(problem: Problem) -> int:
    return share(problem, 1 / 40) // 12


def _wide_unit(depth: int) -> int:
    """A cluster's two tiles share the depth if it is long enough, or else lie side by side."""
    return WIDE_TILE if round_up(depth, WIDE_DEPTH) % WIDE_TILE == 0 else 2 * WIDE_TILE


def _gathers_columns(problem: Problem) -> bool:
    """Whether to read the listed classes' columns entry by entry, and spare a transposed copy.

    An entry then costs 24 times what it does in the copy. Without the kernel's gradient to lie
    in, that copy also takes room from the blocks.
    """
    is_whole = problem.classes % TILE == 0 and problem.depth % WIDE_DEPTH == 0
    cost = problem.examples * problem.slots * (24 if problem.kernel_gradient else 4)
    is_turned_anyway = problem.kernel_is_transposed or problem.copies > 0
    return is_whole and not is_turned_anyway and cost <= problem.classes


def _matrix_bytes(problem: Problem, budget: int, padded: int, entries: int) -> int:
    """What the engine's copies of the kernel take. One can lie where the gradient will."""
    each, copies = padded * problem.itemsize, max(problem.copies, 1)
    is_turned_after = problem.kernel_is_transposed and _wide_unit(problem.depth) != WIDE_TILE
    if problem.kernel_gradient == 4 and padded == entries and not is_turned_after:
        # The sum is the result itself, so the copies have its room.
        return 0
    return min((copies - (each <= entries * problem.kernel_gradient)) * each, budget * 3 // 4)


def _keeps(problem: Problem, rows: int, width: int) -> bool:
    units = 2 * problem.stored * ceil_div(width, TILE) * problem.has_units
    return rows * (width * problem.stored + units + _SUMS_BYTES) <= problem.kept_bytes


def _stopping_walk(problem: Problem, rows: int, unit: int = 1, may_taper: bool = True) -> Walk:
    # A GPU would lose more to the loop and the sums than one block's masked examples cost.
    is_cut = problem.platform == "cpu" or rows < problem.examples
    tapers = may_taper and problem.is_masked and rows >= MIN_TAPERED and is_cut
    unit = max(unit, _ROUND if rows % _ROUND == 0 else 1)
    sorts = problem.is_masked and (tapers or rows < problem.examples)
    return Walk(rows, sorts, stops=True, tail=round_up(ceil_div(rows, 4), unit) * tapers)


def _chunk(problem: Problem, most: float) -> int:
    if problem.by_row or problem.classes <= max(most, _ROUND_CHUNK):
        return problem.classes
    return _even_size(problem.classes, most, _ROUND_CHUNK)


def _even_size(length: int, most: float, unit: int) -> int:
    """The size of the fewest blocks, of whole units and at most `most`, that cover `length`."""
    count = ceil_div(length, max(int(most) // unit, 1) * unit)
    return round_up(ceil_div(length, count), unit)
