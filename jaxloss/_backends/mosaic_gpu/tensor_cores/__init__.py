"""`LinearLogits` on Hopper's tensor cores, as the `Matmuls` of `chunked.factored`."""

from jaxloss._backends.chunked import factored
from jaxloss._backends.chunked.epilogue import Matmuls
from jaxloss._backends.mosaic_gpu.hardware import HOPPER, Gpu
from jaxloss._core.backend import Target
from jaxloss._core.job import Job, Operands, Wanted

_NARROW = 256  # Up to this depth, a warpgroup's registers hold a whole row of the gradient.
_BLOCK_BYTES = 1248 * 2**20  # Few, large blocks spare passes over the sums of the gradients.


def unsupported(job: Job, operands: Operands, gpu: Gpu) -> str | None:
    if gpu.capability != HOPPER:
        return "the tensor-core kernels need compute capability 9.0 exactly"
    if obstacle := factored.unsupported(job, operands):
        return f"the tensor-core kernels cannot take {obstacle}"
    dtypes = {str(operands[f"logits.{part}"].dtype) for part in ("features", "kernel")}
    if others := dtypes - {"bfloat16"}:
        return f"the tensor-core kernel takes bfloat16, not {' and '.join(sorted(others))}"
    return None


def evaluate(job: Job, operands: Operands, wanted: Wanted, gpu: Gpu, target: Target) -> Operands:
    from jaxloss._backends.mosaic_gpu.tensor_cores import narrow, wide

    matmuls: Matmuls = narrow.Narrow(target)
    if operands["logits.features"].shape[-1] > _NARROW:
        matmuls = wide.Wide(target, gpu.multiprocessors // 2, is_turned=job.by_row)
    wanted = factored.written(operands, wanted)
    return factored.evaluate(matmuls, _BLOCK_BYTES, target, job, operands, wanted) if wanted else {}
