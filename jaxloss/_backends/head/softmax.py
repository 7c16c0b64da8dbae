"""A softmax loss on a layer. Each block goes sweep, summaries, objective, slopes, two matmuls."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.head import backward, forward, kept
from jaxloss._backends.head.blocks import Rows
from jaxloss._backends.head.forward import Exponentials, Forward, Listed
from jaxloss._backends.head.layer import SOFTCAP, BlockedLayer, Totals
from jaxloss._backends.head.plan import Plan
from jaxloss._backends.head.types import Block, Engine, Gradients, Head
from jaxloss._core import mesh
from jaxloss._core.job import Job
from jaxloss._core.numerics import at_least, lowest, poison, times
from jaxloss._core.operands import Key, Operands, Wanted, layer_parts, part_of
from jaxloss._core.softmax import Slopes, Softmax, Uniform, required


def epilogue_of(job: Job, operands: Operands, has_gradient: bool) -> tuple[Exponentials, bool]:
    """Also, whether the backward pass may take a pass over the stored values."""
    head, has_entropy = Head.of(job, operands), "entropy" in job.statistics
    smooths = "label_smoothing" in head.options
    # A kept block must suit whichever cotangents arrive.
    has_beta = job.formula.has_entropy_slope or "entropy" in head.of_statistics
    has_beta = has_gradient and (has_entropy if job.kept else has_beta)
    apart = has_gradient and SOFTCAP in operands and (smooths or has_beta)
    predicts = has_beta or "prediction" in job.statistics
    return Exponentials(job.dtype, predicts, has_entropy, smooths, apart), has_beta or apart


def evaluate(engine: Engine, plan: Plan, job: Job, operands: Operands, wanted: Wanted) -> Operands:
    run = _Run(BlockedLayer(engine, plan, job, operands, wanted), operands, wanted)
    blocks, totals = run.layer.blocks, run.layer.start(is_corrected=run.corrects)
    found: Operands = {}
    if plan.keeps and (Key.KEPT in wanted or Key.KEPT in operands):
        rows = required(blocks.first)
        sweep = partial(run.sweep, rows, Gradients(features=job.dtype))
        if Key.KEPT in wanted:
            first = sweep()
            found[Key.KEPT] = kept.packed(first, required(job.kept).nbytes // 2)
        else:
            first = kept.unpacked(operands[Key.KEPT], jax.eval_shape(sweep))
            # What all devices share was stored as each one's own.
            first = first._replace(
                shift=lax.pmax(first.shift, job.class_shards),
                sums=lax.pmax(first.sums, job.class_shards),
            )
        totals = blocks.fold_rest(run.add_block, run.add_block(rows, totals, first))
    else:
        totals = blocks.fold(run.add_block, totals)
    return found | run.layer.results(run.corrected(totals))


class _Run:
    def __init__(self, layer: BlockedLayer, operands: Operands, wanted: Wanted):
        job = self.job = layer.job
        self.layer, self.has_gradient = layer, bool(layer_parts(wanted))
        self.epilogue, _ = epilogue_of(job, operands, self.has_gradient or bool(job.kept))
        self.corrects = (
            self.has_gradient and self.epilogue.smooths and not self.epilogue.stores_cap_slopes
        )
        self._moving = [k for k in wanted if k in operands and not part_of(k)]
        self._is_global = (
            Key.INDICES not in operands
        )  # Sparse labels count from the device's first.
        self._is_weighted, self._uniform = "class_weights" in operands, None
        weights = jnp.reshape(operands.get("class_weights", 1), (1, -1)).astype(job.dtype)
        mask = layer.per_class(jnp.ones((), bool)) if layer.class_mask is None else layer.class_mask
        self._class_weights = jnp.where(mask, layer.per_class(weights), 0.0)
        if self.epilogue.smooths:
            count, mass = (
                mesh.sum_over(x.sum(dtype=job.dtype), job.class_shards)
                for x in (mask, self._class_weights)
            )
            share = 1.0 / at_least(count, 1.0)
            self._uniform = Uniform(share, share * mass, share)
        if self.corrects:
            self._mean_column = self._weighted_columns()

    def sweep(self, rows: Rows, asked: Gradients) -> Forward:
        _, block, _ = self._block(rows)
        return forward.sweep(self.layer, self.epilogue, block, asked, rows.keep)

    def add_block(self, rows: Rows, totals: Totals, swept: Forward | None = None) -> Totals:
        layer, asked, (small, block, listed) = (
            self.layer,
            self.layer.asked(totals),
            self._block(rows),
        )
        swept = swept or forward.sweep(layer, self.epilogue, block, asked, rows.keep)
        head, softmax = Head.of(self.job, small), forward.summaries(swept, listed, self._uniform)

        # Each row has its own copy of an option, so that a masked row's NaN stays there.
        moving = {
            k: small[k] if k == "class_weights" else rows.masked(small[k]) for k in self._moving
        }
        objective = partial(self._objective, small, listed, softmax)
        terms, pull_back, slopes = jax.vjp(objective, moving, has_aux=True)
        validity = jnp.ones_like(terms) if head.valid is None else poison(head.valid, terms)
        results = {Key.LOSS: terms * validity} | pull_back(
            head.cotangent * validity + jnp.zeros_like(terms)
        )[0]
        for name in self.job.statistics:
            value = softmax.statistic(name)
            value = jnp.where(head.indices >= 0, value, 0.0) if name == "log_probs" else value
            results[name] = value if name == "prediction" else value * validity
        if not self.has_gradient:
            return layer.added(rows, totals, block, results, Gradients())

        cotangent = head.cotangent if head.weights is None else head.cotangent * head.weights
        slopes = slopes.pulled_back(cotangent * validity, **head.of_statistics)
        stored, dz, gamma = backward.logits_gradient(
            layer,
            swept,
            listed,
            softmax,
            slopes,
            block.vectors.softcap,
            self._class_weights,
            rows.keep,
        )
        block = forward.shifted(block, swept.shift)
        gradients = layer.engine.gradients(self.epilogue, block, stored, dz, asked)
        if gamma is not None:
            totals, gradients = self._less_uniform(totals, gradients, block, gamma)
        return layer.added(rows, totals, block, results, gradients)

    def corrected(self, totals: Totals) -> Totals:
        """Takes `gamma w` off the gradients of the kernel and the bias."""
        if totals.uniform is None:
            return totals
        correction = times(totals.uniform.T, self._class_weights)
        return totals._replace(
            kernel=None if totals.kernel is None else totals.kernel - correction[:-1],
            bias=None if totals.bias is None else totals.bias - correction[-1:],
        )

    def _block(self, rows: Rows) -> tuple[Operands, Block, Listed]:
        """The block has the anchors as its indices, and their logits as its shift."""
        layer, job, highest = self.layer, self.job, -lowest(self.job.dtype)
        small = layer.small_operands(rows)
        small = job.with_valid_labels(small, mesh.whole_size(layer.classes, job.class_shards))
        first = mesh.first_index(layer.classes, job.class_shards) if self._is_global else 0
        block = layer.block(rows, small, Head.of(job, small).indices - first, None)
        vectors = block.vectors
        vectors = vectors._replace(
            bias=None if vectors.bias is None else jnp.minimum(vectors.bias, highest)
        )
        listed = forward.listed_classes(layer, block._replace(vectors=vectors))
        anchor = lax.argmax(listed.logits, 1, jnp.int32)[:, None]
        shift, indices = (
            jnp.take_along_axis(x, anchor, 1, mode="clip") for x in (listed.logits, listed.local)
        )
        # The highest shift makes a masked example store zeros.
        shift = rows.masked(jnp.clip(shift, -highest, highest), highest)
        weights = jnp.minimum(self._class_weights, highest)  # Their mean shows an infinite one.
        inputs = forward.Inputs(
            shift, weights if self._is_weighted and self.epilogue.smooths else None
        )
        return small, block._replace(indices=indices, vectors=vectors._replace(own=inputs)), listed

    def _objective(
        self, small: Operands, listed: Listed, softmax: Softmax, moving: Operands
    ) -> tuple[Array, Slopes]:
        head = Head.of(self.job, small | moving)
        if head.class_weights is not None:
            weights = listed.everywhere(forward.at(head.class_weights, listed.local))
            softmax = softmax._replace(weights=weights)
        values = {} if head.values is None else {"values": listed.everywhere(head.values)}
        terms, slopes = required(self.job.formula.objective)(softmax, **head.options, **values)
        return terms if head.weights is None else times(head.weights, terms), slopes

    def _weighted_columns(self) -> Array:
        """`kernel @ w`, as a row. An infinite weight shows in alpha, unless gamma is 0."""
        weights = self._class_weights[:, : self.layer.classes]
        weights = jnp.where(jnp.isinf(weights), 0.0, weights)
        column = (self.layer.kernel.astype(self.job.dtype) * weights).sum(1)
        return jnp.pad(column, (0, self.layer.plan.depth - len(column)))[None]

    def _less_uniform(
        self, totals: Totals, gradients: Gradients, block: Block, gamma: Array
    ) -> tuple[Totals, Gradients]:
        scaled = gamma if block.vectors.scale is None else gamma * block.vectors.scale
        left = jnp.hstack([scaled * block.features.astype(gamma.dtype), gamma])
        totals = totals._replace(uniform=required(totals.uniform) + left.sum(0, keepdims=True))
        if gradients.features is not None:
            gradients = gradients._replace(features=gradients.features - gamma * self._mean_column)
        return totals, gradients
