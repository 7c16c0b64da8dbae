"""Any formula on layers: it builds the logits of one block, and hands them to a dense backend."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.head import blocks, plan
from jaxloss._backends.head.blocks import Blocks, Evaluate, Rows
from jaxloss._backends.head.layer import KERNEL
from jaxloss._backends.head.problem import matmul_dtype, problem_of
from jaxloss._backends.head.product import Product
from jaxloss._core.backend import Target
from jaxloss._core.job import Job
from jaxloss._core.linear_logits import finish
from jaxloss._core.operands import (
    MATRICES,
    Key,
    Operands,
    Part,
    Wanted,
    addends_of,
    linear_sides,
    part_of,
    side_of,
)

_AFTER_THE_SUM = (Part.BIAS, Part.SOFTCAP, Part.OUTER)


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
        count = len(addends_of(operands, side))
        if not _of_side(wanted, side):
            return count * job.dtype.itemsize
        if is_kernel and len(_of_side(operands, side)) > len(MATRICES):
            # The products stay, and the gradient is rounded later.
            return (count + 2) * job.dtype.itemsize
        return count * (job.dtype.itemsize + matmul_dtype(job, operands, side).itemsize)

    problem = partial(
        problem_of, target=target, stored=sum(map(logit_bytes, linear_sides(operands)))
    )

    def one_layer(job: Job, operands: Operands, wanted: Wanted) -> Operands:
        chosen = plan.in_dense_blocks(problem(job, operands))
        chunk = partial(
            in_blocks, partial(_block, dense, chosen.piece, target), chosen.walk, target
        )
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
    summed = [name for name in kernels if name in wanted]

    def held(name: str, matrix: Array) -> Array:
        """Turns a tied kernel or its gradient, there or back. In a loop, XLA would copy it."""
        return matrix.T if name == KERNEL and job.hints.kernel_is_transposed else matrix

    as_given = {name: held(name, kernel) for name, kernel in kernels.items()}

    def add_block(rows: Rows, totals: Operands) -> Operands:
        part = {name: rows.take(v) for name, v in operands.items() if name not in kernels}
        part |= {k: rows.masked(v) for k, v in part.items() if part_of(k) is Part.FEATURES}
        if Key.WHERE in part or rows.index is not None:
            part[Key.WHERE] = rows.keep & part[Key.WHERE] if Key.WHERE in part else rows.keep
        part |= {name: held(name, matrix)[None] for name, matrix in as_given.items()}
        found = block(job.for_rows(), part, asked)
        sums = {k: held(k, found[k].reshape(kernels[k].shape)) for k in summed}
        sums = {k: totals[k] + v if k in totals else v for k, v in sums.items()}
        return sums | {name: rows.added(totals[name], found[name]) for name in zeros}

    # The first block, if there is one, starts the sums of the kernels' gradients.
    start = job.zeros(operands, {} if every.first else {k: asked[k] for k in summed})
    start = {k: held(k, v.reshape(kernels[k].shape)) for k, v in start.items()}
    step = add_block if every.is_single else blocks.recomputed(add_block, target)
    totals = every.fold(step, zeros | start)
    return every.results(
        totals | {k: held(k, totals[k]).reshape(operands[k].shape) for k in summed}
    )


def _block(
    dense: Evaluate, piece: int, target: Target, job: Job, operands: Operands, wanted: Wanted
) -> Operands:
    sides = linear_sides(operands)
    layers = {side: _Logits(job, side, operands, wanted, piece, target) for side in sides}
    operands = {k: v for k, v in operands.items() if not part_of(k)}
    asked = {k: v for k, v in wanted.items() if not part_of(k)}
    asked |= {side: layer.gradient_dtype for side, layer in layers.items() if layer.wanted}
    found = dense(job, operands | {side: layer.logits for side, layer in layers.items()}, asked)
    for side, layer in layers.items():
        found |= layer.gradients(found.pop(side)) if layer.wanted else {}
    return found


def _of_side[T](named: dict[str, T], side: str) -> dict[str, T]:
    return {k: v for k, v in named.items() if part_of(k) and side_of(k) == side}


class _Logits:
    """One block of one side: its logits, and the way back from their gradient."""

    def __init__(
        self, job: Job, side: str, operands: Operands, wanted: Wanted, piece: int, target: Target
    ):
        self._dtype, self.wanted = job.dtype, _of_side(wanted, side)
        names = addends_of(operands, side)
        self._layers = {name: Product(job, name, operands, piece, target) for name in names}
        small = {k: v for k, v in _of_side(operands, side).items() if part_of(k) not in MATRICES}
        small = {name: job.decoded(name, value.astype(job.dtype)) for name, value in small.items()}

        def logits(products: Operands, small: Operands) -> Array:
            terms = (finish(products[name], small.get(Part.SCALE.of(name))) for name in names)
            bias, softcap, outer = (small.get(part.of(side)) for part in _AFTER_THE_SUM)
            return finish(reduce(jnp.add, terms), None, bias, softcap, outer)

        products = {name: layer.products() for name, layer in self._layers.items()}
        self.logits, self._pull_back = jax.vjp(logits, products, small)
        # The gradient is rounded once, on its way into the matmuls.
        dtypes = {layer.dtype for layer in self._layers.values()}
        self.gradient_dtype = job.dtype if small or len(dtypes) > 1 else dtypes.pop()

    def gradients(self, of_logits: Array) -> Operands:
        of_products, found = self._pull_back(of_logits.astype(self._dtype))
        for name, layer in self._layers.items():
            if dtype := self.wanted.get(features := Part.FEATURES.of(name)):
                found[features] = layer.features_gradient(of_products[name], dtype)
            if dtype := self.wanted.get(kernel := Part.KERNEL.of(name)):
                found[kernel] = layer.kernel_gradient(of_products[name], dtype)
        return {name: found[name] for name in self.wanted}
