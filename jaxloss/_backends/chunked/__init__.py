"""Runs any formula on `LinearLogits`, by building the logits of one block at a time."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._backends import xla
from jaxloss._backends.chunked import factored, walk
from jaxloss._backends.chunked.plain_matmuls import PlainMatmuls, contract
from jaxloss._core.backend import Target
from jaxloss._core.job import Job, Operands, Wanted, layer_parts, linear_sides
from jaxloss._core.linear_logits import finish

IMPLEMENTATION = "xla"

# What a block may allocate. A CPU is fastest when that stays in its cache. A block of whole
# rows needs more: enough examples to pay for each pass over the kernel matrix.
_BLOCK_BYTES, _CPU_BLOCK_BYTES = 256 * 2**20, 8 * 2**20
_ROWS_BYTES, _CPU_ROWS_BYTES = 1200 * 2**20, 256 * 2**20
_PIECE = 2**24  # How many float32 products an accelerator builds beside a block's stored values.
_MIN_FACTORED = 2**22  # With fewer logits, its many small steps cost more than they save.
# Matmul precisions that lack the range for exponentials before they are normalised.
_NARROW_RANGE = ("F16", "ANY_F8")
_UNIT = 128  # A round number of examples spares the matmuls from padding.


def unsupported(job: Job, operands: Operands, target: Target) -> str | None:
    return None if linear_sides(operands) else "it takes LinearLogits"


def preferred(job: Job, operands: Operands, wanted: Wanted, target: Target) -> bool:
    return True


def evaluate(job: Job, operands: Operands, wanted: Wanted, target: Target) -> Operands:
    if _is_worth_factoring(job, operands, wanted, target):
        products = _CPU_ROWS_BYTES if target.platform == "cpu" else _PIECE
        matmuls = PlainMatmuls(job, _matmul_dtype(job, operands, "logits"), products, target)
        return factored.evaluate(matmuls, _budget(True, target), target, job, operands, wanted)
    return in_blocks(partial(xla.evaluate, target=target), job, operands, wanted, target)


def _budget(whole_rows: bool, target: Target) -> int:
    if target.platform == "cpu":
        return _CPU_ROWS_BYTES if whole_rows else _CPU_BLOCK_BYTES
    return _ROWS_BYTES if whole_rows else _BLOCK_BYTES


def _is_worth_factoring(job: Job, operands: Operands, wanted: Wanted, target: Target) -> bool:
    """XLA makes one pass of an elementwise formula anyway, but three of a softmax."""
    shape = job.shape(operands)
    if not (target.platform and job.by_row) or not all(isinstance(size, int) for size in shape):
        return False
    if math.prod(shape) < _MIN_FACTORED or factored.unsupported(job, operands):
        return False
    if str(job.matmul_precision).startswith(_NARROW_RANGE):
        return False
    return wanted == factored.written(operands, wanted)


def in_blocks(
    dense: walk.Evaluate,
    job: Job,
    operands: Operands,
    wanted: Wanted,
    target: Target,
    is_kernel: bool = False,
) -> Operands:
    """`dense` gives one block's loss and gradients. If it `is_kernel`, nothing fuses with it."""
    kernels = [operands[f"{side}.kernel"] for side in linear_sides(operands)]

    def logit_bytes(side: str) -> int:
        """With its gradient. An entry of a kernel matrix takes about as many."""
        if not layer_parts(wanted, side):
            return job.dtype.itemsize
        if is_kernel and layer_parts(operands, side).keys() > {"features", "kernel"}:
            return 3 * job.dtype.itemsize  # The product stays, and the gradient is rounded later.
        return job.dtype.itemsize + _matmul_dtype(job, operands, side).itemsize

    logits = _budget(job.by_row, target) // sum(map(logit_bytes, linear_sides(operands)))
    depth = max(walk.known(kernel.shape[-2]) for kernel in kernels)

    def some_classes(job: Job, operands: Operands, wanted: Wanted) -> Operands:
        examples, classes = map(walk.known, job.shape(operands))
        most = logits // classes
        unit = 1 if examples <= most or most < _UNIT else _UNIT
        block = partial(_block, dense, target)
        return walk.over_examples(block, most, unit, bool(target.platform), job, operands, wanted)

    def flat(job: Job, operands: Operands, wanted: Wanted) -> Operands:
        most = logits // (walk.known(job.shape(operands)[0]) + depth)
        return walk.over_classes(some_classes, most, target, job, operands, wanted)

    return walk.flattened(flat, logits, job, operands, wanted)


def _block(
    dense: walk.Evaluate, target: Target, job: Job, operands: Operands, wanted: Wanted, _: Operands
) -> Operands:
    operands, asked, layers = dict(operands), dict(wanted), {}
    for side in linear_sides(operands):
        layer = layers[side] = _Layer(job, side, operands, wanted, target)
        operands = {k: v for k, v in operands.items() if k not in layer.names} | {
            side: layer.logits
        }
        asked = {name: dtype for name, dtype in asked.items() if name not in layer.names}
        asked |= {side: layer.gradient_dtype} if layer.wanted else {}
    found = dense(job, operands, asked)
    for side, layer in layers.items():
        if side in found:
            found |= layer.gradients(found.pop(side))
    return found


class _Layer:
    """One block of one `LinearLogits`: its logits, and the way back from their gradient."""

    def __init__(self, job: Job, side: str, operands: Operands, wanted: Wanted, target: Target):
        self.names = [name for name in operands if name.startswith(f"{side}.")]
        self.wanted = {name: wanted[name] for name in self.names if name in wanted}
        self._job, self._side = job, side
        self._features, (self._kernel,) = operands[f"{side}.features"], operands[f"{side}.kernel"]
        # A CPU lacks some batched products in bfloat16, and plain code must run anywhere.
        is_widened = target.platform in ("cpu", None)
        self._dtype = job.dtype if is_widened else _matmul_dtype(job, operands, side)
        small = {
            name.partition(".")[2]: job.decoded(name, operands[name].astype(job.dtype))
            for name in self.names
            if not name.endswith((".features", ".kernel"))
        }
        products = self._contract("bd,dc->bc", self._features, self._kernel, job.dtype)
        self.logits, self._pull_back = jax.vjp(lambda p, small: finish(p, **small), products, small)
        # The gradient is rounded once, on its way into the matmuls.
        self.gradient_dtype = job.dtype if small else self._dtype

    def gradients(self, of_logits: Array) -> Operands:
        of_products, small = self._pull_back(of_logits.astype(self._job.dtype))
        found = {f"{self._side}.{part}": gradient for part, gradient in small.items()}
        if dtype := self.wanted.get(name := f"{self._side}.features"):
            found[name] = self._contract("bc,dc->bd", of_products, self._kernel, dtype)
        if dtype := self.wanted.get(name := f"{self._side}.kernel"):
            found[name] = self._contract("bd,bc->dc", self._features, of_products, dtype)[None]
        return {name: found[name] for name in self.wanted}

    def _contract(self, subscripts: str, a: Array, b: Array, result: np.dtype) -> Array:
        return contract(self._job, subscripts, a, b, self._dtype, result)


def _matmul_dtype(job: Job, operands: Operands, side: str) -> np.dtype:
    """bfloat16 stays as it is. In float16, small gradients would underflow."""
    features, kernel = operands[f"{side}.features"], operands[f"{side}.kernel"]
    is_native = features.dtype == kernel.dtype == jnp.bfloat16 and job.dtype == jnp.float32
    return features.dtype if is_native else job.dtype
