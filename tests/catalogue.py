"""Every loss behind one interface, so that each property is tested once for all of them."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from scipy.special import expit, log_softmax, softmax

import jaxloss


def logits(rng, shape):
    return 3 * rng.standard_normal(shape)


def soft_labels(rng, shape):
    return np.where(rng.random(shape) < 0.5, rng.random(shape), rng.random(shape) < 0.3)


def distribution(rng, shape):
    return softmax(rng.standard_normal(shape), -1)


def class_indices(rng, shape):
    return rng.integers(shape[-1], size=shape[:-1], dtype=np.int32)


def positive_indices(rng, shape):
    return rng.integers(-1, shape[-1], size=(*shape[:-1], 3), dtype=np.int32)


def wide(array):
    array = np.asarray(array)
    return array if array.dtype.kind == "i" else array.astype(np.float64)


@dataclasses.dataclass(frozen=True)
class Loss:
    name: str
    function: Callable
    definition: Callable
    draw_predictions: Callable
    draw_labels: Callable
    per_example: bool = False
    has_kernel: bool = True
    invalid_label: float | None = None
    reductions: tuple = ("none", "sum", "mean", "batchmean", "weighted_mean")
    kernel_dtype: type = jnp.float32
    is_linear: bool = False

    def on(self, implementation):
        if self.has_kernel:
            return partial(self.function, implementation=implementation)
        if implementation == "mosaic_gpu":
            pytest.skip("no kernel")
        return self.function

    def draw(self, shape, dtype=None, seed=0, implementation=None):
        dtype = dtype or (self.kernel_dtype if implementation == "mosaic_gpu" else jnp.float32)
        rng = np.random.default_rng(seed)
        x, y = self.draw_predictions(rng, shape), self.draw_labels(rng, shape)
        label_dtype = np.float64 if dtype == np.float64 else np.float32
        y = np.asarray(y)
        return np.asarray(x).astype(dtype), y.astype(label_dtype) if y.dtype.kind == "f" else y

    def term_shape(self, shape):
        return shape[:-1] if self.per_example else shape

    def expected(self, x, y, reduction, **options):
        return reference.reduced(*self.definition(wide(x), wide(y)), reduction, **options)


def with_positives(function, x, indices, **options):
    return function(x, jaxloss.Positives(indices), **options)


def of_positives(definition, x, indices, **options):
    return definition(x, reference.dense(indices, x.shape[-1]), **options)


def _label_values(indices):
    return np.broadcast_to(np.linspace(0.25, 1, indices.shape[-1], dtype=np.float32), indices.shape)


def _sparse(x, indices, **options):
    indices = jnp.asarray(indices)
    values = jnp.zeros_like(indices, np.float32) + jnp.expand_dims(
        _label_values(np.zeros(indices.shape[-1])), range(indices.ndim - 1)
    )
    return jaxloss.softmax_cross_entropy(x, jaxloss.SparseLabels(indices, values), **options)


def _sparse_definition(x, indices, **options):
    labels = reference.spread(indices, _label_values(indices), x.shape[-1])
    return reference.softmax_dense(x, labels, **options)


def _layer(depth):
    return np.random.default_rng(1).integers(-8, 8, size=(depth, 150)) / 64


def _linear(x, indices, **options):
    x = jnp.asarray(x)
    kernel = _layer(x.shape[-1]).astype(x.dtype)
    return jaxloss.linear_sigmoid_cross_entropy(x, kernel, jaxloss.Positives(indices), **options)


def _linear_definition(x, indices):
    terms, slopes = _after_the_layer(partial(of_positives, reference.sigmoid), x, indices)
    return terms.sum(-1), slopes


def _on_linear_logits(function, x, y, **options):
    x = jnp.asarray(x)
    return function(jaxloss.LinearLogits(x, _layer(x.shape[-1]).astype(x.dtype)), y, **options)


def _after_the_layer(definition, x, y):
    kernel = _layer(x.shape[-1])
    terms, slopes = definition(x @ kernel, y)
    return terms, slopes @ kernel.T


def behind_a_layer(loss):
    """The same class loss, with its predictions as the features of `LinearLogits`."""
    return dataclasses.replace(
        loss,
        name=f"linear_{loss.name}",
        function=partial(_on_linear_logits, loss.function),
        definition=partial(_after_the_layer, loss.definition),
        draw_labels=lambda rng, shape: loss.draw_labels(rng, (*shape[:-1], 150)),
        kernel_dtype=jnp.bfloat16,
        is_linear=True,
    )


def _loss(name, function, definition, *draws, options=None, **traits):
    options = options or {}
    return Loss(
        name, partial(function, **options), partial(definition, **options), *draws, **traits
    )


_sigmoid = jaxloss.sigmoid_binary_cross_entropy
_integer = jaxloss.softmax_cross_entropy_with_integer_labels
_binary = partial(_loss, invalid_label=-1.0)
_class = partial(_loss, per_example=True, invalid_label=-1)

# fmt: off
LOSSES = [
    _binary("binary", jaxloss.binary_cross_entropy, reference.binary,
            lambda rng, shape: expit(logits(rng, shape) / 3), soft_labels, has_kernel=False),
    _binary("sigmoid", _sigmoid, reference.sigmoid, logits, soft_labels),
    _binary("focal", jaxloss.sigmoid_focal_loss, reference.focal, logits, soft_labels,
            options={"alpha": 0.25}),
    _loss("positives", partial(with_positives, _sigmoid), partial(of_positives, reference.sigmoid),
          logits, positive_indices, invalid_label=-2),
    _class("label", jaxloss.label_cross_entropy, reference.label, distribution, class_indices,
           has_kernel=False),
    _class("categorical", jaxloss.categorical_cross_entropy, reference.categorical, distribution,
           distribution, has_kernel=False),
    _class("kl", jaxloss.kl_divergence, reference.kl,
           lambda rng, shape: log_softmax(logits(rng, shape), -1), distribution, has_kernel=False,
           invalid_label=-1),
    _class("softmax", jaxloss.softmax_cross_entropy, reference.softmax_dense, logits, distribution),
    _class("integer", _integer, reference.softmax_integer, logits, class_indices),
    _class("distillation", jaxloss.softmax_kl_divergence, reference.softmax_kl, logits, logits,
           options={"temperature": 2.0}, invalid_label=None),
    _class("linear", _linear, _linear_definition, logits,
           lambda rng, shape: positive_indices(rng, (*shape[:-1], 150)), invalid_label=150,
           reductions=("sum", "mean", "batchmean", "weighted_mean"), kernel_dtype=jnp.bfloat16,
           is_linear=True),
]
LOSSES.append(behind_a_layer(next(loss for loss in LOSSES if loss.name == "integer")))

# These share every step of the pipeline with one above, so they run only with the slow tests.
MORE_LOSSES = [
    _binary("asymmetric", jaxloss.asymmetric_loss, reference.asymmetric, logits, soft_labels),
    _class("sparse", _sparse, _sparse_definition, logits, positive_indices, invalid_label=-2),
    _class("softmax_focal", jaxloss.softmax_focal_loss, reference.softmax_focal, logits,
           class_indices, options={"gamma": 1.5}),
    _class("js", jaxloss.softmax_js_divergence, reference.softmax_js, logits, logits,
           options={"beta": 0.3, "temperature": 2.0}, invalid_label=None),
]
MORE_LOSSES += [
    behind_a_layer(loss) for loss in LOSSES + MORE_LOSSES
    if loss.name in ("softmax", "distillation", "sparse", "softmax_focal", "js")
]

# The same machinery with another formula or option.
VARIANTS = [
    _binary("log_d_trick", partial(_sigmoid, log_d_trick=True), reference.log_d_trick, logits,
            soft_labels),
    _binary("unjoined", partial(_sigmoid, unjoined_lr_loss=True), reference.unjoined, logits,
            soft_labels),
    _binary("weighted_smooth", _sigmoid, reference.sigmoid, logits, soft_labels,
            options={"pos_weight": 3.0, "label_smoothing": 0.1}),
    _loss("bool_labels", _sigmoid, reference.sigmoid, logits,
          lambda rng, shape: rng.random(shape) < 0.3, options={"pos_weight": 3.0}),
    _binary("asymmetric_roots", jaxloss.asymmetric_loss, reference.asymmetric, logits, soft_labels,
            options={"gamma_positive": 0.5, "gamma_negative": 1.5, "margin": 0.0}),
    _binary("focal_root", jaxloss.sigmoid_focal_loss, reference.focal, logits, soft_labels,
            options={"gamma": 0.5}),
    _loss("focal_positives", partial(with_positives, jaxloss.sigmoid_focal_loss),
          partial(of_positives, reference.focal), logits, positive_indices,
          options={"gamma": 3}, invalid_label=-2),
    _class("softmax_smooth", jaxloss.softmax_cross_entropy, reference.softmax_dense, logits,
           soft_labels, options={"label_smoothing": 0.1}),
    _class("integer_smooth_z", _integer, reference.softmax_integer, logits, class_indices,
           options={"label_smoothing": 0.1, "z_loss": 0.01}),
]
# fmt: on

BY_NAME = {loss.name: loss for loss in LOSSES + MORE_LOSSES + VARIANTS}


def over(losses, slow=()):
    losses = [BY_NAME.get(loss, loss) for loss in losses]
    losses += [pytest.param(loss, marks=pytest.mark.slow) for loss in slow]
    return pytest.mark.parametrize("loss", losses, ids=lambda loss: loss.name)


every_loss = over(LOSSES, slow=MORE_LOSSES)


def assert_close(actual, expected, tolerance=None):
    """Equal to the precision of `actual`, relative to each entry or to the typical one."""
    tolerance = tolerance or {2: 1e-2, 4: 2e-5, 8: 1e-10}[np.dtype(actual.dtype).itemsize]
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    finite = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    typical = finite.mean() if finite.size else 0
    np.testing.assert_allclose(wide(actual), expected, rtol=tolerance, atol=tolerance * typical)


def value_and_gradient(function, x, *arguments, cotangent=None, **options):
    """Under `jit`, with every array an argument: XLA folds constants by other rules."""
    arrays = {name: value for name, value in options.items() if isinstance(value, np.ndarray)}

    def both(x, arguments, arrays, cotangent):
        value, pull_back = jax.vjp(lambda x: function(x, *arguments, **options | arrays), x)
        return value, *pull_back(jnp.ones_like(value) if cotangent is None else cotangent)

    return jax.jit(both)(x, arguments, arrays, cotangent)


def assert_matches(function, x, y, expected, **options):
    """Checks the value, and the gradient for a random cotangent."""
    value, gradient = expected
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    cotangent = np.random.default_rng(2).uniform(0.5, 2, value.shape).astype(dtype)
    found, slope = value_and_gradient(function, x, y, cotangent=cotangent, **options)
    assert (found.dtype, slope.dtype) == (dtype, x.dtype)
    assert_close(found, value)
    assert_close(slope, gradient(cotangent))
