"""Any formula on layers: it builds the logits of one block, and hands them to a dense backend."""

from functools import partial

import jax
import numpy as np
from jax import Array

from jaxloss._backends.head import blocks, plan
from jaxloss._backends.head.blocks import Blocks, Evaluate, Rows
from jaxloss._backends.head.problem import matmul_dtype, problem_of
from jaxloss._backends.head.xla_engine import contract
from jaxloss._core.backend import Target
from jaxloss._core.job import Job
from jaxloss._core.linear_logits import finish
from jaxloss._core.operands import (
    MATRICES,
    Key,
    Operands,
    Part,
    Wanted,
    layer_parts,
    linear_sides,
    part_of,
)


def evaluate(
    dense: Evaluate,
    job: Job,
    operands: Operands,
    wanted: Wanted,
    target: Target,
    is_kernel: bool = False,
) -> Operands:
    """`dense` gives one block's loss and gradients. If it `is_kernel`, nothing fuses with it."""
    operands = {name: value for name, value in operands.items() if name != Key.KEPT}
    wanted = {name: dtype for name, dtype in wanted.items() if name != Key.KEPT}

    def logit_bytes(side: str) -> int:
        """With its gradient. An entry of a kernel matrix takes about as many."""
        if not layer_parts(wanted, side):
            return job.dtype.itemsize
        if is_kernel and layer_parts(operands, side).keys() > {*MATRICES}:
            return 3 * job.dtype.itemsize  # The product stays, and the gradient is rounded later.
        return job.dtype.itemsize + matmul_dtype(job, operands, side).itemsize

    problem = partial(
        problem_of, target=target, stored=sum(map(logit_bytes, linear_sides(operands)))
    )

    def one_layer(job: Job, operands: Operands, wanted: Wanted) -> Operands:
        chosen = plan.in_dense_blocks(problem(job, operands))
        chunk = partial(in_blocks, partial(_block, dense, target), chosen.walk, target)
        return blocks.in_chunks(chunk, chosen.classes, target, job, operands, wanted)

    at_once = plan.logits_at_once(problem(job, operands))
    return blocks.for_each_layer(one_layer, at_once, job, operands, wanted)


def in_blocks(
    block: Evaluate, walk: plan.Walk, target: Target, job: Job, operands: Operands, wanted: Wanted
) -> Operands:
    """`block` gets `[R, X]` or `[1, X]` of each operand, and gives the terms of each row."""
    every = Blocks(walk, job, operands)
    kernels = {k: v.reshape(v.shape[-2:]) for k, v in operands.items() if part_of(k) is Part.KERNEL}
    zeros = every.zeros({name: dtype for name, dtype in wanted.items() if name not in kernels})
    asked = {name: total.dtype for name, total in zeros.items()}
    asked |= {k: v if every.is_single else job.dtype for k, v in wanted.items() if k in kernels}
    matrices = {name: kernel[None] for name, kernel in kernels.items()}

    def add_block(rows: Rows, totals: Operands) -> Operands:
        part = {name: rows.take(v) for name, v in operands.items() if name not in kernels}
        part |= {k: rows.masked(v) for k, v in part.items() if part_of(k) is Part.FEATURES}
        if Key.WHERE in part or rows.index is not None:
            part[Key.WHERE] = rows.keep & part[Key.WHERE] if Key.WHERE in part else rows.keep
        found = block(job.for_rows(), part | matrices, asked)
        sums = {k: found[k].reshape(operands[k].shape) for k in kernels if k in asked}
        sums = {k: totals[k] + v if k in totals else v for k, v in sums.items()}
        return sums | {name: rows.added(totals[name], found[name]) for name in zeros}

    # The first block, if there is one, starts the sums of the kernels' gradients.
    start = zeros | job.zeros(
        operands, {k: asked[k] for k in kernels if k in asked and not every.first}
    )
    step = add_block if every.is_single else blocks.recomputed(add_block, target)
    return every.results(every.fold(step, start))


def _block(
    dense: Evaluate, target: Target, job: Job, operands: Operands, wanted: Wanted
) -> Operands:
    layers = {side: _Logits(job, side, operands, wanted, target) for side in linear_sides(operands)}
    operands = {k: v for k, v in operands.items() if not part_of(k)}
    asked = {k: v for k, v in wanted.items() if not part_of(k)}
    asked |= {side: layer.gradient_dtype for side, layer in layers.items() if layer.wanted}
    found = dense(job, operands | {side: layer.logits for side, layer in layers.items()}, asked)
    for side, layer in layers.items():
        found |= layer.gradients(found.pop(side)) if layer.wanted else {}
    return found


class _Logits:
    """One block of one layer: its logits, and the way back from their gradient."""

    def __init__(self, job: Job, side: str, operands: Operands, wanted: Wanted, target: Target):
        self._job, self._side, self.wanted = job, side, layer_parts(wanted, side)
        small = layer_parts(operands, side)
        self._features, (self._kernel,) = small.pop(Part.FEATURES), small.pop(Part.KERNEL)
        small = {k: job.decoded(Part(k).of(side), v.astype(job.dtype)) for k, v in small.items()}
        # A CPU lacks some batched products in bfloat16, and plain code must run anywhere.
        is_widened = target.platform in ("cpu", None)
        self._dtype = job.dtype if is_widened else matmul_dtype(job, operands, side)
        products = self._contract("bd,dc->bc", self._features, self._kernel, job.dtype)
        self.logits, self._pull_back = jax.vjp(lambda p, small: finish(p, **small), products, small)
        # The gradient is rounded once, on its way into the matmuls.
        self.gradient_dtype = job.dtype if small else self._dtype

    def gradients(self, of_logits: Array) -> Operands:
        of_products, found = self._pull_back(of_logits.astype(self._job.dtype))
        if dtype := self.wanted.get(Part.FEATURES):
            found[Part.FEATURES] = self._contract("bc,dc->bd", of_products, self._kernel, dtype)
        if dtype := self.wanted.get(Part.KERNEL):
            found[Part.KERNEL] = self._contract("bd,bc->dc", self._features, of_products, dtype)
        return {Part(part).of(self._side): found[part] for part in self.wanted}

    def _contract(self, subscripts: str, a: Array, b: Array, result: np.dtype) -> Array:
        return contract(self._job, subscripts, a, b, self._dtype, result)
