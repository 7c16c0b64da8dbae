"""Pallas kernels for NVIDIA's GPUs from Ampere on: which jobs they take, and where they win.

Pallas is imported only when a kernel is used, because that takes a second.
"""

import math
from functools import partial

import jax.numpy as jnp

from jaxloss._backends import hardware, xla
from jaxloss._backends.head import fallback
from jaxloss._backends.mosaic_gpu import geometry, tensor_cores
from jaxloss._core.backend import Target
from jaxloss._core.formula import Role
from jaxloss._core.job import Job
from jaxloss._core.negatives import MARGIN
from jaxloss._core.operands import HIDING, Key, Operands, Part, Wanted, linear_sides, part_of

IMPLEMENTATION = "mosaic_gpu"

_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)
# Below these sizes a launch costs more than the kernel saves.
_MIN_ELEMENTS = 2**24
_MIN_ELEMENTS_IN_SHORT_ROWS = 2**22
_MIN_WIDTH = 2048


def unsupported(job: Job, operands: Operands, target: Target) -> str | None:
    gpu = hardware.gpu_of(target) or hardware.ANY_HOPPER
    if target.platform != "cuda":
        return "the kernels need an NVIDIA GPU, and this program is not compiled for one"
    if gpu.capability < hardware.AMPERE:
        found = ".".join(map(str, gpu.capability))
        return f"the kernels need compute capability 8.0 or more, and this GPU has {found}"
    if target.devices > 1:
        return "under auto mesh axes XLA would gather its inputs; use explicit axes or shard_map"
    if job.formula.predictions != "logits":
        return "only the losses on logits have kernels"
    if not all(isinstance(size, int) for value in operands.values() for size in value.shape):
        return "the kernels need static shapes"
    dtypes = (v.dtype for name, v in operands.items() if part_of(name) is not Part.KERNEL)
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    if others := [dtype for dtype in (job.dtype, *floats) if dtype not in _FLOATS]:
        return f"the kernels take float32, bfloat16 and float16, not {others[0]}"
    if linear_sides(operands):
        obstacle = tensor_cores.unsupported(job, operands, gpu)
        # Failing that, a dense kernel can take the blocks that XLA's matmuls make.
        dense = obstacle and _unsupported_shape(job, _a_block(job, operands), gpu)
        return dense and f"{obstacle}, and {dense}"
    return _unsupported_shape(job, operands, gpu)


def _unsupported_shape(job: Job, operands: Operands, gpu: hardware.Gpu) -> str | None:
    logits, width = operands["logits"], _row_width(job, operands)
    if not job.formula.has_kernel:
        return "the row kernel takes neither token_loss, log_probs nor top_k"
    if job.by_row and ("rank" in job.statistics or operands.keys() & {MARGIN, *HIDING}):
        return "the row kernel takes neither exclude, class_ids, margin nor the rank"
    if job.class_shards:
        return "the row kernel needs all of an example's classes on one device"
    if job.by_row and geometry.row_cut(job, operands, gpu) is None:
        return f"a row of {width} classes does not fit in this GPU's shared memory"
    if geometry.largest_index(operands, width) > geometry.MAX_INDEX:
        return f"the kernels index in 32 bits, too few for these operands of shape {logits.shape}"
    return None


def preferred(job: Job, operands: Operands, wanted: Wanted, target: Target) -> bool:
    gpu = hardware.gpu_of(target)
    if gpu is None or not gpu.is_known:
        return False
    if linear_sides(operands):
        if not tensor_cores.unsupported(job, operands, gpu):
            return tensor_cores.preferred(job, operands, wanted, gpu, target)
        shape = job.shape(operands)  # Only an engine can keep a block, and so spare a matmul.
        is_large = math.prod(shape) >= _MIN_ELEMENTS and shape[-1] >= geometry.MIN_LONG_ROW
        return job.by_row and is_large and job.kept is None
    logits, width = operands["logits"], _row_width(job, operands)
    if job.hints.is_fusable or wanted != _written(job, operands, wanted):
        return False
    if job.by_row and geometry.short_rows_team(job, operands, gpu):
        return logits.size >= _MIN_ELEMENTS_IN_SHORT_ROWS
    if logits.size < _MIN_ELEMENTS or job.class_axis != -1:
        return False
    if job.by_row:
        return width >= geometry.MIN_LONG_ROW
    # XLA fuses the two passes of the `custom_vjp` into one. A kernel is one pass only if
    # the gradient is written early, or not at all.
    is_one_pass = Key.LOSS in wanted and (
        len(wanted) > 1 or job.result_type(Key.LOSS, job.dtype, operands).size == 1
    )
    return width >= _MIN_WIDTH and -1 in job.sum_axes and (is_one_pass or Key.INDICES in operands)


def evaluate(job: Job, operands: Operands, wanted: Wanted, target: Target) -> Operands:
    from jaxloss._backends.mosaic_gpu import elementwise, rows

    gpu = hardware.gpu_of(target) or hardware.ANY_HOPPER
    if linear_sides(operands) and tensor_cores.unsupported(job, operands, gpu):
        dense = partial(_dense_block, target)
        return fallback.evaluate(dense, job, operands, wanted, target, is_kernel=True)
    if linear_sides(operands):
        return tensor_cores.evaluate(job, operands, wanted, gpu, target)
    if not (wanted := _written(job, operands, wanted)):
        return {}
    if job.by_row:
        return rows.evaluate(job, operands, wanted, gpu)
    return elementwise.evaluate(job, operands, wanted, gpu)


def _dense_block(target: Target, job: Job, operands: Operands, wanted: Wanted) -> Operands:
    found = evaluate(job, operands, wanted, target)
    if missing := {name: dtype for name, dtype in wanted.items() if name not in found}:
        found = xla.evaluate(job, operands, missing, target) | found
    return {name: value for name, value in found.items() if name in wanted}


def _a_block(job: Job, operands: Operands) -> Operands:
    """The operands of one example, as the row kernel would get them from `LinearLogits`."""
    row = jnp.zeros((1, job.shape(operands)[-1]), job.dtype)
    dense = {name: row.astype(value.dtype) for name, value in operands.items() if job.in_tile(name)}
    dense |= {name: value for name, value in operands.items() if name in (MARGIN, Key.EXCLUDE)}
    return dense | dict.fromkeys(linear_sides(operands), row)


def _written(job: Job, operands: Operands, wanted: Wanted) -> Wanted:
    """What a kernel can write. An elementwise rule has a slope for the predictions alone."""
    logits = [k for k in wanted if job.role(k) is Role.LOGITS] if job.by_row else ["logits"]
    return {name: dtype for name, dtype in wanted.items() if name not in operands or name in logits}


def _row_width(job: Job, operands: Operands) -> int:
    shape = operands["logits"].shape
    if job.by_row:
        return shape[job.class_axis]
    return math.prod(shape[len(shape) - geometry.column_axes(job, operands) :])
