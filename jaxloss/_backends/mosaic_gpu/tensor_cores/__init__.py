"""`LinearLogits` on Hopper's tensor cores: the `Matmuls` of `chunked.factored`, and `grouped`."""

from jaxloss._backends.chunked import factored
from jaxloss._backends.mosaic_gpu.hardware import HOPPER, Gpu
from jaxloss._core.backend import Target
from jaxloss._core.job import LOSS, Job, Operands, Wanted, linear_sides

_NARROW = 256  # Up to this depth, a warpgroup's registers hold a whole row of the gradient.
_BLOCK_BYTES = 1248 * 2**20  # Few, large blocks spare passes over the sums of the gradients.
_MATRICES = (".features", ".kernel")


def unsupported(job: Job, operands: Operands, gpu: Gpu) -> str | None:
    if gpu.capability != HOPPER:
        return "the tensor-core kernels need compute capability 9.0 exactly"
    if not _has_groups(job, operands) and (obstacle := factored.unsupported(job, operands)):
        return f"the tensor-core kernels cannot take {obstacle}"
    dtypes = {str(value.dtype) for name, value in operands.items() if name.endswith(_MATRICES)}
    if others := dtypes - {"bfloat16"}:
        return f"the tensor-core kernel takes bfloat16, not {' and '.join(sorted(others))}"
    return None


def written(job: Job, operands: Operands, wanted: Wanted) -> Wanted:
    """Those of the results that `evaluate` can give."""
    if not _has_groups(job, operands):
        return factored.written(operands, wanted)
    names = {LOSS, "weights", *(f"{_moving_side(wanted)}{part}" for part in _MATRICES)}
    return {name: dtype for name, dtype in wanted.items() if name in names}


def evaluate(job: Job, operands: Operands, wanted: Wanted, gpu: Gpu, target: Target) -> Operands:
    from jaxloss._backends.mosaic_gpu.tensor_cores import grouped, narrow, wide

    wanted, clusters = written(job, operands, wanted), gpu.multiprocessors // 2
    if not wanted:
        return {}
    rest = _BLOCK_BYTES, target, job, operands, wanted
    if _has_groups(job, operands):
        return grouped.evaluate(_moving_side(wanted), clusters, *rest)
    if operands["logits.features"].shape[-1] <= _NARROW:
        return factored.evaluate(narrow.Narrow(target), *rest)
    return factored.evaluate(wide.Wide(target, clusters, is_turned=job.by_row), *rest)


def _has_groups(job: Job, operands: Operands) -> bool:
    has_one_mask = "class_mask" not in operands or set(operands["class_mask"].shape[:-1]) <= {1}
    return job.formula.of_groups is not None and len(linear_sides(operands)) == 2 and has_one_mask


def _moving_side(wanted: Wanted) -> str | None:
    return min(
        (name.partition(".")[0] for name in wanted if name.endswith(_MATRICES)), default=None
    )
