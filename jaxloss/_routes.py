"""Which jobs the elementwise and row kernels can take, and where they were measured to win."""

import math
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxloss._dispatch import Routes
from jaxloss._job import Job, Operands
from jaxloss._kernels import geometry
from jaxloss._xla import run as xla

_KERNEL_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)
# Below these sizes a launch costs more than the kernel saves.
_MIN_ELEMENTS = 2**24
_MIN_ELEMENTS_IN_SHORT_ROWS = 2**22
_MIN_CLASSES = 768
_MIN_WIDTH = 2048


def for_job(job: Job) -> Routes:
    return Routes(
        xla=partial(xla.evaluate, job),
        xla_on_whole_batch=partial(xla.evaluate, job, sees_batch=True),
        kernel=partial(_kernel, job),
        kernel_slopes=frozenset({"predictions", "targets"}),
        obstacle=partial(_obstacle, job),
        kernel_wins=partial(_kernel_wins, job),
        wins_rescaled=partial(_wins_rescaled, job),
        batches=True,
    )


def _kernel(job: Job, operands: Operands, wanted: frozenset[str]) -> tuple[Array, Operands]:
    from jaxloss._kernels import elementwise, rows  # Importing Pallas takes a second.

    return (elementwise if job.class_axis is None else rows).evaluate(job, operands, wanted)


def _obstacle(job: Job, operands: Operands) -> str | None:
    predictions = operands["predictions"]
    if job.dtype != jnp.float32 or predictions.dtype not in _KERNEL_FLOATS:
        found = predictions.dtype if job.dtype == jnp.float32 else job.dtype
        return f"the kernels take float32, bfloat16 and float16, not {found}"
    width = _row_width(job, operands)
    if job.class_axis is not None and job.class_shards:
        return "the row kernel needs all of an example's classes on one device"
    if job.class_axis is not None and geometry.row_cut(operands, job.class_axis) is None:
        return f"a row of {width} classes does not fit in a cluster's shared memory"
    end_to_end = width % geometry.LINE or width < geometry.MIN_WIDTH
    largest_index = predictions.size if end_to_end else max(width, predictions.size // width)
    if largest_index > geometry.MAX_INDEX:
        return f"the kernels index in 32 bits, too few for shape {predictions.shape}"
    return None


def _kernel_wins(job: Job, operands: Operands, wanted: frozenset[str]) -> bool:
    predictions, width = operands["predictions"], _row_width(job, operands)
    if predictions.dtype == jnp.float16 or job.class_axis not in (None, -1):
        return False
    if job.class_axis is not None and geometry.short_rows_a_block(operands):
        return predictions.size >= _MIN_ELEMENTS_IN_SHORT_ROWS
    if predictions.size < _MIN_ELEMENTS:
        return False
    if job.class_axis is not None:
        return width >= _MIN_CLASSES
    is_masked = "where" in operands and operands["where"].shape == predictions.shape
    if is_masked and not _wins_under_a_full_mask(operands, width, bool(wanted)):
        return False
    return width >= _MIN_WIDTH and -1 in job.sum_axes


def _wins_under_a_full_mask(operands: Operands, width: int, has_gradient: bool) -> bool:
    """XLA counts the mask in the value's own pass, and is fast on float32 read in pairs."""
    predictions, has_indices = operands["predictions"], "positives" in operands
    if predictions.itemsize < 4:
        return has_gradient or has_indices
    is_odd = predictions.size % 2 == 1
    return has_gradient and is_odd and (has_indices or width == predictions.size)


def _wins_rescaled(job: Job, operands: Operands) -> bool:
    """XLA takes several passes over a row, and is slow with indices and with odd rows."""
    width = _row_width(job, operands)
    odd_rows = width % 2 == 1 and width < operands["predictions"].size
    return job.class_axis is not None or "positives" in operands or odd_rows


def _row_width(job: Job, operands: Operands) -> int:
    shape = operands["predictions"].shape
    if job.class_axis is not None:
        return shape[job.class_axis]
    return math.prod(shape[len(shape) - geometry.column_axes(job, operands) :])
