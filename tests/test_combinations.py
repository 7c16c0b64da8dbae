"""Seeded calls that change many things at once, against the dense formula in NumPy float64.

A seed draws a loss, its options, a mesh, a `vmap`, masks over junk, and an uneven cotangent.
`JAXLOSS_SEEDS=100:2000 pytest -n 8 -m slow tests/test_combinations.py` runs more of them.
"""

import contextlib
import copy
import dataclasses
import math
import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from catalogue import wide
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxloss

BATCH = 2  # Of a `vmap`.
AXES = {"data": 2, "model": 4}
RANGES = {
    "label_smoothing": (0.05, 0.3),
    "z_loss": (0.01, 0.1),
    "gamma": (0.5, 2.5),
    "gamma_negative": (1.5, 3),
    "margin": (0.01, 0.1),
    "bonus": (0.1, 1),
    "temperature": (0.7, 2),
    "beta": (0.2, 0.8),
    "alpha": (0.2, 0.8),
    "pos_weight": (0.5, 3),
    "class_weights": (0.5, 3),
}
PER_CLASS = ("alpha", "pos_weight", "class_weights")
LAYER = ("logits", "logits.features", "logits.kernel", "logits.bias", "logits.scale")
STATISTICS = ("log_prob", "logsumexp", "entropy")


@dataclasses.dataclass(frozen=True)
class Loss:
    function: object
    definition: object
    labels: tuple
    options: tuple = ()
    is_elementwise: bool = False
    takes_logits: bool = True


def _sigmoid_of_a_layer(logits, labels, **options):
    parts = {name: getattr(logits, name) for name in ("features", "kernel", "bias", "scale")}
    return jaxloss.linear_sigmoid_cross_entropy(labels=labels, **parts, **options)


def _summed_sigmoid(x, y, **options):
    return reference.sigmoid(x, y, **options)[0].sum(-1), None


def _with_a_bonus(logits, labels, bonus=0.1, **options):
    def objective(stats, label):
        return jnp.where(label >= 0, jnp.sin(stats["log_prob"]), jnp.nan) - bonus * stats["entropy"]

    options["statistics"] = ("log_prob", "entropy")
    return jaxloss.token_loss(objective, logits, labels, labels, **options)[0]


def _bonus_definition(x, y, bonus=0.1):
    stats = reference.statistics(x, y)[0]
    return np.sin(stats["log_prob"]) - bonus * stats["entropy"], None


BINARY, SMOOTHED = ("soft", "bool", "positives"), ("class_weights", "label_smoothing")
# fmt: off
LOSSES = {
    "sigmoid": Loss(jaxloss.sigmoid_binary_cross_entropy, reference.sigmoid, BINARY,
                    ("pos_weight", "label_smoothing"), True),
    "focal": Loss(jaxloss.sigmoid_focal_loss, reference.focal, BINARY, ("alpha", "gamma"), True),
    "asymmetric": Loss(jaxloss.asymmetric_loss, reference.asymmetric, BINARY,
                       ("gamma_negative", "margin"), True),
    "binary": Loss(jaxloss.binary_cross_entropy, reference.binary, ("soft",), (), True, False),
    "linear": Loss(_sigmoid_of_a_layer, _summed_sigmoid, ("positives",), ("pos_weight",)),
    "integer": Loss(jaxloss.softmax_cross_entropy_with_integer_labels, reference.softmax_integer,
                    ("indices",), (*SMOOTHED, "z_loss")),
    "token": Loss(_with_a_bonus, _bonus_definition, ("indices",), ("bonus",)),
    "softmax_focal": Loss(jaxloss.softmax_focal_loss, reference.softmax_focal, ("indices",),
                          ("gamma", "class_weights")),
    "softmax": Loss(jaxloss.softmax_cross_entropy, reference.softmax_dense, ("soft", "sparse"),
                    SMOOTHED),
    "softmax_kl": Loss(jaxloss.softmax_kl_divergence, reference.softmax_kl, ("teacher",),
                       ("temperature",)),
    "softmax_js": Loss(jaxloss.softmax_js_divergence, reference.softmax_js, ("teacher",),
                       ("temperature", "beta")),
    "kl": Loss(jaxloss.kl_divergence, reference.kl, ("soft",), takes_logits=False),
    "label": Loss(jaxloss.label_cross_entropy, reference.label, ("indices",), takes_logits=False),
    "categorical": Loss(jaxloss.categorical_cross_entropy, reference.categorical, ("soft",),
                        takes_logits=False),
}
# fmt: on
# The losses with the most paths come up more often.
DRAWN = [
    *LOSSES,
    *["integer"] * 4,
    *["sigmoid"] * 2,
    "token",
    "softmax",
    "linear",
    *["retrieval"] * 3,
    "clip",
    "siglip",
]


class Call:
    """What all losses share: arguments by name, their places on a mesh, and a `vmap`."""

    def __init__(self, rng, rank):
        self.rng, self.arrays, self.runs_along, self.mapped, self.static = rng, {}, {}, set(), {}
        self.mode = self.choice(["one device", "auto", "explicit", "explicit", "manual", "manual"])
        self.names = self.choice([("data", "model"), ("model", "data")])
        self.vmap = self.choice([None, None, "inside grad", "outside grad"])
        self.split = [()] * rank
        for name in self.rng.permutation(self.names).tolist() * (self.mode != "one device"):
            if self.chance(0.85):
                self.split[self.rng.integers(rank)] += (name,)

    def choice(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def size(self, shards, *shares):
        return math.prod(AXES[name] for name in shards) * self.choice(shares)

    def add(self, name, runs_along, draw, may_map=True):
        """`runs_along` has, for each axis, the axis of the predictions, or None."""
        is_mapped = self.vmap and may_map and self.chance(0.3)
        array = np.stack([draw() for _ in range(BATCH)]) if is_mapped else np.asarray(draw())
        self.arrays[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.runs_along[name] = runs_along
        self.mapped |= {name} if is_mapped else set()

    def add_uniform(self, name, low, high, *runs_along, shape=()):
        self.add(name, runs_along, lambda: self.rng.uniform(low, high, shape))

    def spec(self, name):
        return P(
            *((axis is not None and self.split[axis]) or None for axis in self.runs_along[name])
        )

    def place(self, arrays, mesh):
        """Outside `shard_map`, an argument need not be split as the predictions are."""
        placed = {}
        for name, array in arrays.items():
            spec = self.spec(name)
            if self.mode != "manual" and self.chance(0.3):
                shape, spec = array.shape[name in self.mapped :], [None] * len(spec)
                for mesh_axis, axis in zip(
                    self.names, self.rng.permutation(len(spec)), strict=False
                ):
                    spec[axis] = mesh_axis if shape[axis] % AXES[mesh_axis] == 0 else None
            spec = P(*[None] * (name in self.mapped), *spec)
            placed[name] = jax.device_put(array, NamedSharding(mesh, spec))
        return placed

    def element(self, arrays, index):
        return {k: v[index] if k in self.mapped else v for k, v in arrays.items()}

    def __str__(self):
        arrays = {k: f"{v.dtype}{list(v.shape)}" for k, v in self.arrays.items()}
        parts = self.name, self.mode, self.names, self.split, self.vmap, self.mapped, self.static
        return f"{' '.join(map(str, parts))} {arrays}"


class PairCall(Call):
    def __init__(self, rng, name):
        super().__init__(rng, 1)
        self.name, shape = name, (self.size(self.split[0], 1, 1, 3), self.choice([1, 4]))
        for side in ("images", "texts"):
            self.add_uniform(side, -1, 1, 0, None, shape=shape)
        for option in ("scale", "bias")[: 1 + (name == "siglip")]:
            self.add_uniform(option, 0.5, 2)
        if self.chance(0.4):
            self.add("where", (0,), lambda: self.rng.random(shape[0]) < 0.7)
        if self.chance(0.4):
            self.add("ids", (0,), lambda: self.rng.integers(-2, shape[0], shape[0]))
        self.out_specs = [P()]

    def with_junk(self):
        return self.arrays

    def ours(self, arrays):
        arrays, loss = dict(arrays), getattr(jaxloss, f"{self.name}_loss")
        options = {"axis_name": self.split[0] or None} if self.mode == "manual" else {}
        return [loss(arrays.pop("images"), arrays.pop("texts"), **arrays, **options)]

    def expected(self, arrays):
        every = np.arange(len(arrays["images"]))
        keep, ids = arrays.get("where", every + 1) > 0, arrays.get("ids", every)
        logits = arrays["scale"] * arrays["images"] @ arrays["texts"].T + arrays.get("bias", 0)
        return [reference.pairs(self.name, logits, keep, ids)]


def taken(layer, arrays, name):
    """Removes `name` from `arrays`, or else its parts, of which it makes a `layer`."""
    if name in arrays:
        return arrays.pop(name)
    parts = {k.removeprefix(f"{name}.").partition(".")[0] for k in arrays if f"{name}." in k}
    return layer(**{part: taken(layer, arrays, f"{name}.{part}") for part in sorted(parts)})


class LossCall(Call):
    def __init__(self, rng, name):
        super().__init__(rng, rng.integers(2, 4))
        self.name, self.loss = name, LOSSES[name]
        self.shape = tuple(self.size(shards, 1, 1, 2, 3) for shards in self.split)
        self.every = tuple(range(len(self.shape)))
        self.terms = self.every if self.loss.is_elementwise else self.every[:-1]
        self.is_layer = name == "linear" or (self.loss.takes_logits and self.chance(0.6))
        self.add_predictions("logits", self.is_layer)
        self.add_labels()
        for option in self.loss.options:
            if self.chance():
                is_vector = option == "class_weights" or (option in PER_CLASS and self.chance())
                along = self.every[-1:] * is_vector
                self.add_uniform(option, *RANGES[option], *along, shape=self.shape[-1:] * is_vector)
        self.add_masks_and_weights()
        self.add_reduction()
        if name == "integer" and self.chance():
            self.static["statistics"] = tuple(s for s in STATISTICS if self.chance(0.6))
        examples = P(*(self.split[axis] or None for axis in self.every[:-1]))
        kept = P(*(self.split[axis] or None for axis in self.terms if axis not in self.summed))
        self.out_specs = [kept] + [examples] * len(self.static.get("statistics", ()))

    def add_predictions(self, side, is_layer):
        if not is_layer:
            low, high = (-3, 3) if self.loss.takes_logits else (0.05, 0.95)
            return self.add_uniform(side, low, high, *self.every, shape=self.shape)
        self.add_matrices(side)
        scalar, per_class = ((), ()), (self.every[-1:], self.shape[-1:])
        per_example = self.broadcasting(self.every[:-1], one_class=True)
        parts = {"bias": [scalar, per_class, per_class], "scale": [scalar]}
        if self.name != "linear":
            parts["scale"] += [per_example, per_class]
            parts |= {"softcap": [scalar], "outer": [scalar, per_example]}
        for part, shapes in parts.items():
            is_bias, (along, shape) = part == "bias", self.choice(shapes)
            if self.chance(0.5 if is_bias else 0.3):
                self.add_uniform(f"{side}.{part}", -2 if is_bias else 1, 2, *along, shape=shape)
        if self.name != "linear" and f"{side}.bias" not in self.arrays and self.chance(0.25):
            self.add_matrices(f"{side}.bias")  # An adapter.

    def add_matrices(self, layer):
        (*examples, classes), (*rows, last) = self.shape, self.every
        depth = self.choice([1, 4])
        self.add_uniform(f"{layer}.features", -1, 1, *rows, None, shape=(*examples, depth))
        self.add_uniform(f"{layer}.kernel", -2, 2, None, last, shape=(depth, classes))

    def broadcasting(self, axes, one_class=False):
        """What an array runs along, and its shape, if it has size 1 in some of `axes`."""
        along = (*(axis if self.chance(0.6) else None for axis in axes), *[None] * one_class)
        return along, tuple(1 if axis is None else self.shape[axis] for axis in along)

    def add_labels(self):
        kind = self.kind = self.choice(self.loss.labels)
        *examples, classes = self.shape
        if kind == "teacher":
            self.add_predictions("teacher", self.chance())
        elif kind == "soft":
            self.add_uniform("labels", 0.05, 0.95, *self.every, shape=self.shape)
        elif kind == "bool":
            self.add("labels", self.every, lambda: self.rng.random(self.shape) < 0.3)
        elif kind == "indices":
            self.add("labels", self.every[:-1], lambda: self.rng.integers(classes, size=examples))
        else:
            shape, along = (*examples, self.choice([1, 3])), (*self.every[:-1], None)
            self.add("indices", along, lambda: self.rng.integers(-1, classes, shape))
            if kind == "sparse":
                self.add_uniform("values", 0.1, 1, *along, shape=shape)

    def add_masks_and_weights(self):
        if self.chance():
            along, shape = self.broadcasting(self.terms)
            self.add_uniform("weights", 0.5, 2, *along, shape=shape)
        self.masks_classes = not self.loss.is_elementwise and self.chance(0.35)
        if self.masks_classes or self.chance(0.6):
            along, shape = self.broadcasting(self.terms)
            if self.masks_classes:
                along, shape = (*along, self.every[-1]), (*shape, self.shape[-1])
            elif self.name == "kl":
                along, shape = (*along, None), (*shape, 1)
            dtype, kept = self.choice([bool, bool, np.int32]), self.choice([0.3, 0.7, 0.7])
            self.add("where", along, lambda: (self.rng.random(shape) < kept).astype(dtype), False)
        if self.kind == "indices" and (self.masks_classes or self.chance()):
            self.static["ignore_index"], labels = -100, self.arrays["labels"]
            keep = np.broadcast_to(self.kept(self.arrays), (*labels.shape, self.shape[-1]))
            is_kept = np.take_along_axis(keep, labels[..., None], -1)[..., 0]
            labels[~is_kept | (self.rng.random(labels.shape) < 0.2)] = -100

    def add_reduction(self):
        reductions = ["sum", "mean", "mean", "weighted_mean", "batchmean", "none", "none"]
        must_reduce = self.name == "linear" or (self.is_layer and self.loss.is_elementwise)
        reduction = self.choice(reductions[: -2 if must_reduce else None])
        self.summed = () if reduction == "none" else self.terms
        if self.loss.is_elementwise and self.summed and self.chance():
            is_summed = [
                self.chance() or (self.is_layer and a == self.every[-1]) for a in self.every
            ]
            self.summed = self.static["axis"] = tuple(np.flatnonzero(is_summed).tolist())
        is_divided = self.summed or reduction == "batchmean"
        if self.mode == "manual" and any(self.split[:-1]) and is_divided:
            reduction = "sum"  # A device cannot know the others' share of a mean.
        if reduction == "sum" and self.chance(0.3):
            self.add_uniform("normalizer", 2, 5)
        self.static["reduction"] = reduction

    def kept(self, arrays):
        """For each logit, whether `where` keeps it."""
        where = np.asarray(arrays.get("where", True), bool)
        return np.broadcast_to(
            where[..., None] if where.ndim < len(self.shape) else where, self.shape
        )

    def with_junk(self):
        """NaN in every float that only masked terms read."""
        arrays, masked = dict(self.arrays), ~self.kept(self.arrays)
        masks_classes = self.every[-1] in self.runs_along.get("where", ())
        for name, array in arrays.items():
            along = self.runs_along[name]
            can_be_masked = set(along) & set(self.every if masks_classes else self.every[:-1])
            if array.dtype.kind == "f" and can_be_masked:
                unread = masked.all(tuple(axis for axis in self.every if axis not in along))
                shape = [1 if axis is None else self.shape[axis] for axis in along]
                arrays[name] = np.where(unread.reshape(shape), np.float32("nan"), array)
        return arrays

    def ours(self, arrays):
        arrays = dict(arrays)
        side = partial(taken, jaxloss.LinearLogits, arrays)
        if self.kind in ("positives", "sparse"):
            record = jaxloss.Positives if self.kind == "positives" else jaxloss.SparseLabels
            labels = record(*(arrays.pop(key) for key in ("indices", "values") if key in arrays))
        else:
            labels = side("teacher" if self.kind == "teacher" else "labels")
        logits, is_manual = side("logits"), self.mode == "manual"
        axis_name = self.split[-1] if is_manual and self.split[-1] else None
        found = self.loss.function(logits, labels, **arrays, **self.static, axis_name=axis_name)
        loss, statistics = found if "statistics" in self.static else (found, {})
        if is_manual:
            summed = (self.split[axis] for axis in self.summed if axis != self.every[-1])
            loss = jax.lax.psum(loss, sum(summed, ()))
        return [loss, *(statistics[name] for name in self.static.get("statistics", ()))]

    def expected(self, arrays):
        side = partial(taken, lambda **parts: reference.layer_logits(**parts)[0], dict(arrays))
        x, keep, classes = side("logits"), self.kept(arrays), self.shape[-1]
        if self.kind == "positives":
            y = reference.dense(arrays["indices"], classes)
        elif self.kind == "sparse":
            y = reference.spread(arrays["indices"], arrays["values"], classes)
        else:
            y = side("teacher" if self.kind == "teacher" else "labels")
        options = {name: arrays[name] for name in self.loss.options if name in arrays}
        weights, statistics = arrays.get("weights", 1.0), []
        if self.loss.is_elementwise:
            terms, share = self.loss.definition(x, y, **options)[0], 1.0
        else:
            keep = keep & (y != -100)[..., None] if self.kind == "indices" else keep
            terms, share, *statistics = self.row_by_row(x, y, keep, options)
            keep = keep.any(-1)
        divisor = {
            "mean": np.maximum(keep.sum(self.summed), 1),
            "weighted_mean": (keep * weights * share).sum(self.summed),
            "batchmean": self.shape[0],
        }.get(self.static["reduction"], arrays.get("normalizer", 1))
        total = (keep * weights * terms).sum(self.summed)
        return [total / np.where(divisor == 0, np.inf, divisor), *statistics]

    def row_by_row(self, x, y, keep, options):
        """Each example's term, label's weight and statistics, without its masked classes."""
        names = self.static.get("statistics", ())
        found = np.zeros((2 + len(names), *self.shape[:-1]))
        for row in zip(*np.nonzero(keep.any(-1)), strict=True):
            kept = keep[row]
            own = {k: v[kept] if v.ndim else v for k, v in options.items()}
            if self.kind == "indices":
                label, mass = np.array(kept[: y[row]].sum()), (np.arange(len(kept)) == y[row])[kept]
            else:
                label = mass = y[row][kept]
            term = self.loss.definition(x[row][kept], label, **own)[0]
            share = mass @ own["class_weights"] if "class_weights" in own else 1
            statistics = reference.statistics(x[row][kept], label)[0] if names else {}
            found[:, *row] = term, share, *(statistics[name] for name in names)
        return found


class RetrievalCall(LossCall):
    """The loss on integer labels with retrieval's options, and then the rank and `top_k`."""

    def __init__(self, rng, _):
        super().__init__(rng, "integer")
        (*examples, classes), rows = self.shape, self.every[:-1]
        if self.chance(0.6):
            shape = (*examples, self.choice([1, 2, 17]))
            self.add(
                "exclude",
                (*rows, None),
                lambda: rng.integers(-4 * classes, classes, shape).clip(-1),
            )
        if self.chance(0.6):
            self.add("class_ids", self.every[-1:], lambda: rng.integers(-2, classes, classes))
        if self.chance(0.6):
            along, shape = self.choice([((), ()), self.broadcasting(rows)])
            self.add_uniform("margin", -1, 3, *along, shape=shape)
        self.static["statistics"] = self.static.get("statistics", ()) + ("rank",) * self.chance()
        examples = P(*(self.split[axis] or None for axis in rows))
        self.out_specs = self.out_specs[:1] + [examples] * (len(self.static["statistics"]) + 1)

    def ours(self, arrays):
        masks = {name: arrays[name] for name in ("exclude", "where") if name in arrays}
        logits = taken(jaxloss.LinearLogits, dict(arrays), "logits")
        axis_name = (self.mode == "manual" and self.split[-1]) or None
        values, indices = jaxloss.top_k(logits, 2, **masks, axis_name=axis_name)
        found = [*super().ours(arrays), jnp.where(indices >= 0, values, 0.0)]
        return [value.astype(np.float32) for value in found]

    def expected(self, arrays):
        self.given, classes = arrays, self.shape[-1]
        self.excluded = reference.dense(arrays.get("exclude", np.array([-1])), classes) > 0
        x = taken(lambda **parts: reference.layer_logits(**parts)[0], dict(arrays), "logits")
        x = np.where(self.kept(arrays) & ~self.excluded, x, -np.inf)
        best = -np.sort(-np.concatenate([x, np.full_like(x, -np.inf)], -1))[..., :2]
        return [*super().expected(arrays), np.where(best > -np.inf, best, 0)]

    def row_by_row(self, x, y, keep, options):
        classes, names = np.arange(self.shape[-1]), self.static["statistics"]
        ids, is_label = self.given.get("class_ids", classes), classes == y[..., None]
        keep = keep & (is_label | ~(self.excluded | (ids == ids[y.clip(0)][..., None])))
        margin = np.asarray(self.given.get("margin", 0.0))[..., None]
        floats = copy.copy(self)
        floats.static = {"statistics": [name for name in names if name != "rank"]}
        terms = LossCall.row_by_row(floats, x - margin * is_label, y, keep, options)[:2]
        rank = (keep & (x >= (x * is_label).sum(-1, keepdims=True))).sum(-1) - 1
        ranks = [np.where(keep.any(-1), rank, len(classes))] * ("rank" in names)
        return [*terms, *LossCall.row_by_row(floats, x, y, keep, options)[2:], *ranks]


def check(seed, slack=1):
    rng = np.random.default_rng(seed)
    name = DRAWN[rng.integers(len(DRAWN))]
    call = (LossCall if name in LOSSES else RetrievalCall if name == "retrieval" else PairCall)(
        rng, name
    )
    print(call)
    clean = {k: wide(v) for k, v in call.arrays.items()}
    floats = [name for name, array in call.arrays.items() if array.dtype.kind == "f"]
    # The gradients that are wanted choose the path, so it is often the layer's alone.
    share = call.choice([0, 0, 0.5, 1])
    moving = [k for k in floats if k in LAYER or call.chance(share)]
    moving = [name for name in moving if call.chance(0.8)] or floats[:1]

    def expected(arrays):
        elements = [
            call.expected(call.element(arrays, i)) for i in range(BATCH if call.mapped else 1)
        ]
        return [
            np.stack(parts) if call.mapped else parts[0] for parts in zip(*elements, strict=True)
        ]

    values = expected(clean)
    cotangents = [np.float32(rng.uniform(-1, 2, np.shape(value))) for value in values]
    found, gradients = run(call, moving, cotangents)
    for ours, value in zip(found, values, strict=True):
        np.testing.assert_allclose(ours, value, rtol=1e-4 * slack, atol=2e-5 * slack)

    for name in moving:
        gradient, direction = wide(gradients[name]), rng.standard_normal(clean[name].shape)
        ahead, behind = (
            expected(clean | {name: clean[name] + s * direction}) for s in (1e-6, -1e-6)
        )
        changes = [ct * (a - b) / 2e-6 for ct, a, b in zip(cotangents, ahead, behind, strict=True)]
        # Outside `grad`, a `vmap` gives each element its own gradient.
        is_apart = bool(call.mapped) and call.vmap == "outside grad"
        total = partial(np.reshape, shape=(BATCH if is_apart else 1, -1))
        slope, summands = (
            sum(total(change).sum(1) for change in changes),
            total(gradient * direction),
        )
        room = 2e-4 * np.linalg.norm(summands) + 2e-5 * (1 + sum(np.abs(c).sum() for c in changes))
        np.testing.assert_allclose(summands.sum(1), slope, atol=room * slack, err_msg=name)


def run(call, moving, cotangents):
    """The results and their pullback, on the call's mesh."""
    function, arrays, context = call.ours, call.with_junk(), contextlib.nullcontext()
    if call.mode != "one device":
        kind = AxisType.Auto if call.mode == "auto" else AxisType.Explicit
        sizes = [AXES[name] for name in call.names]
        mesh = jax.make_mesh(sizes, call.names, (kind, kind), devices=jax.devices("cpu"))
        arrays, context = call.place(arrays, mesh), jax.set_mesh(mesh)
    if call.mode == "manual":
        specs = {name: call.spec(name) for name in arrays}
        function = jax.shard_map(function, in_specs=(specs,), out_specs=call.out_specs)

    def pulled_back(function, arrays, cotangents):
        def total(given):
            found = function(arrays | given)
            return sum(
                (ct * value).sum() for ct, value in zip(cotangents, found, strict=True)
            ), found

        return jax.grad(total, has_aux=True)({name: arrays[name] for name in moving})[::-1]

    axes = {name: 0 if name in call.mapped else None for name in arrays}
    if call.mapped and call.vmap == "inside grad":
        function = jax.vmap(function, (axes,))
    step = partial(pulled_back, function)
    if call.mapped and call.vmap == "outside grad":
        step = jax.vmap(step, (axes, 0))
    with context:
        return jax.jit(step)(arrays, cotangents)


FIRST, LAST = map(int, os.environ.get("JAXLOSS_SEEDS", "8:48").split(":"))


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(s, marks=pytest.mark.slow) for s in range(FIRST, LAST))]
)
def test_value_and_gradients(seed, request):
    if seed % 4:  # Small inputs then take the paths that start at 2**22 logits.
        request.getfixturevalue("small_blocks")
    if seed % 4 == 3:
        request.getfixturevalue("compile_as")("cuda")
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST, FIRST + (LAST - FIRST) // 4))
def test_in_scaled_float16(seed, small_blocks, compile_as, pretend_gpu, monkeypatch):
    monkeypatch.setitem(globals(), "DRAWN", ["integer", "token", "softmax"])
    compile_as("cuda")
    with jax.default_matmul_precision("default"):
        check(seed, slack=100)
