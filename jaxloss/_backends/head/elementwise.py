"""An elementwise loss on a layer. Its sweep stores the rule, so the gradient is a factor away."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxloss._backends.head import sums
from jaxloss._backends.head.blocks import Rows
from jaxloss._backends.head.layer import BIAS, BlockedLayer, Totals
from jaxloss._backends.head.plan import Plan
from jaxloss._backends.head.types import Engine, Factored, Gradients, Head, Stored, Sums, Tile
from jaxloss._core.job import Job, weighed
from jaxloss._core.numerics import poison, times
from jaxloss._core.operands import Key, Operands, Wanted


@dataclasses.dataclass(frozen=True)
class Rule:
    """The `Epilogue`. Its own inputs are the formula's options, and weights for each class."""

    job: Job
    sums_slopes: bool
    stores_cap_slopes = False

    @property
    def sums(self) -> Sums:
        return Sums(total=self.job.dtype, slope=self.job.dtype if self.sums_slopes else None)

    def __call__(self, tile: Tile) -> tuple[Stored, Sums]:
        logits = tile.vectors.logits(tile.products, tile.tanh)
        operands = tile.vectors.own | {"logits": logits, "labels": tile.hits}
        operands |= {} if tile.class_mask is None else {Key.CLASS_MASK: tile.class_mask}
        slopes = self.job.element_gradient(operands | {Key.COTANGENT: jnp.ones((), self.job.dtype)})
        slopes *= tile.vectors.cap_slope(logits)
        terms = weighed(self.job.element_terms(operands), operands)
        return Stored(slopes), Sums(total=terms, slope=slopes if self.sums_slopes else None)


def evaluate(engine: Engine, plan: Plan, job: Job, operands: Operands, wanted: Wanted) -> Operands:
    layer = BlockedLayer(engine, plan, job, operands, wanted)
    start = layer.start()
    epilogue = Rule(job, sums_slopes=BIAS in start.results)

    def add_block(rows: Rows, totals: Totals) -> Totals:
        small, asked = layer.small_operands(rows), layer.asked(totals)
        head = Head.of(job, small)
        own, weights = dict(head.options), head.weights
        if weights is not None and weights.shape[1] > 1:
            own[Key.WEIGHTS], weights = weights, None
        own = {name: layer.per_class(v) if v.shape[1] > 1 else v for name, v in own.items()}
        block = layer.block(rows, small, head.indices, own)
        swept = engine.sweep(epilogue, block, asked)
        found = sums.of_rows(swept.sums, layer.classes, ())

        factor = head.cotangent if weights is None else head.cotangent * weights
        has_one_factor, terms = factor.size == 1, found.total
        if head.valid is not None:
            factor, terms = (x * poison(head.valid, x) for x in (factor, terms))
        results: Operands = {Key.LOSS: terms if weights is None else times(weights, terms)}
        results[Key.WEIGHTS] = head.cotangent * terms
        results |= {BIAS: factor * found.slope} if epilogue.sums_slopes else {}
        gradients = Gradients()
        if jax.tree.leaves(asked):
            dz = Factored(rows.masked(factor), has_one_factor=has_one_factor)
            gradients = engine.gradients(epilogue, block, swept.stored, dz, asked)
        return layer.added(rows, totals, block, results, gradients)

    return layer.results(layer.blocks.fold(add_block, start))
