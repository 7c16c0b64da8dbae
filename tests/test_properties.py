"""What holds for every loss, on every path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalogue import (
    LOSSES,
    MORE_LOSSES,
    VARIANTS,
    assert_close,
    assert_matches,
    every_loss,
    over,
    value_and_gradient,
)

SHAPE = (3, 300)


def per_term(loss, draw):
    return draw(np.random.default_rng(3), loss.term_shape(SHAPE))


def some_kept(rng, shape):
    keep = rng.random(shape) < 0.7
    keep[0], keep[1, ...] = False, True
    return keep


@over(LOSSES + MORE_LOSSES + VARIANTS)
def test_terms_match_the_definition(loss, implementation):
    x, y = loss.draw(SHAPE, implementation=implementation)
    reduction = loss.reductions[0]
    expected = loss.expected(x, y, reduction)
    assert_matches(loss.on(implementation), x, y, expected, reduction=reduction)


@every_loss
@pytest.mark.sampled
def test_reductions_with_weights_and_a_mask(loss, implementation):
    x, y = loss.draw(SHAPE, implementation=implementation)
    shared = {
        "weights": per_term(loss, lambda rng, shape: rng.uniform(-1, 2, shape).astype(np.float32)),
        "where": per_term(loss, some_kept),
    }
    choices = [{"reduction": name} for name in loss.reductions]
    choices.append({"reduction": "sum", "normalizer": np.array(7.0, np.float32)})
    # Kernels see a divisor only as a factor, so one reduction stands for all.
    for options in choices if implementation == "xla" else [{"reduction": "mean"}]:
        expected = loss.expected(x, y, **options, **shared)
        assert_matches(loss.on(implementation), x, y, expected, **options, **shared)


@every_loss
@pytest.mark.sampled(period=2)
def test_masked_garbage_changes_no_value_or_gradient(loss, implementation):
    x, y = loss.draw(SHAPE, implementation=implementation)
    weights = np.ones(loss.term_shape(SHAPE), np.float32)
    keep = np.array([True, False, False]).reshape((3,) + (1,) * (weights.ndim - 1))
    value, gradient = loss.expected(x, y, "mean", where=keep)
    x[1], x[2], weights[1] = np.nan, np.inf, np.nan
    y[1], y[2] = (np.nan, np.inf) if y.dtype.kind == "f" else (-7, 2**30)

    def mean(x, y, weights):
        return loss.on(implementation)(x, y, weights=weights, where=keep, reduction="mean")

    moving = (0, 1, 2) if y.dtype.kind == "f" else (0, 2)
    found, gradients = jax.value_and_grad(mean, moving)(x, y, weights)
    assert_close(found, value)
    assert_close(gradients[0], gradient(1))
    for slopes in gradients:
        assert np.isfinite(slopes).all()
        assert not slopes[1:].any()


@every_loss
@pytest.mark.sampled
def test_nothing_kept_or_no_weight_gives_zero(loss):
    x, y = loss.draw(SHAPE)
    nothing = np.zeros(loss.term_shape(SHAPE), bool)
    for options in [
        {"reduction": "mean", "where": nothing},
        {"reduction": "weighted_mean", "weights": np.zeros((), np.int32)},
    ]:
        value, gradient = value_and_gradient(loss.function, x, y, **options)
        assert value == 0
        assert not gradient.any()


@every_loss
def test_empty_batch(loss, implementation):
    x, y = loss.draw((0, 5), implementation=implementation)
    expected = {"none": np.zeros(loss.term_shape(x.shape)), "sum": 0.0, "mean": np.nan}
    for reduction in expected.keys() & set(loss.reductions):
        value, gradient = value_and_gradient(loss.on(implementation), x, y, reduction=reduction)
        assert_close(value, expected[reduction])
        assert gradient.shape == x.shape


@every_loss
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.sampled
def test_half_precision_gives_a_float32_loss(loss, dtype, implementation):
    x, y = loss.draw(SHAPE, dtype)
    assert_matches(loss.on(implementation), x, y, loss.expected(x, y, "sum"), reduction="sum")


@over(LOSSES + MORE_LOSSES + VARIANTS)
@pytest.mark.sampled
def test_float64_stays_float64(loss, x64):
    x, y = loss.draw((3, 7), np.float64)
    assert_matches(loss.function, x, y, loss.expected(x, y, "mean"), reduction="mean")


@every_loss
def test_float32_stays_float32_with_x64_enabled(loss, path, implementation, x64):
    if loss.is_linear and path == "interpreted":
        pytest.skip("the interpreter's threads do not share the x64 setting")
    x, y = loss.draw(SHAPE, implementation=implementation)
    y = y.astype(np.int64) if y.dtype.kind == "i" else y
    options = {"reduction": "mean", "weights": 0.5}
    assert_matches(loss.on(implementation), x, y, loss.expected(x, y, **options), **options)


@every_loss
def test_lists_give_the_same_as_arrays(loss):
    x, y = loss.draw((2, 3))
    weights = np.full(loss.term_shape(x.shape), 2)
    found = loss.function(x.tolist(), y.tolist(), weights=weights.tolist(), reduction="sum")
    assert_close(found, loss.expected(x, y, "sum", weights=2)[0])


@over([loss for loss in LOSSES + MORE_LOSSES if loss.invalid_label is not None])
@pytest.mark.sampled
def test_invalid_label_raises_or_under_jit_poisons_its_example(loss, implementation):
    x, y = loss.draw(SHAPE, implementation=implementation)
    y.reshape(3, -1)[1, 0] = loss.invalid_label
    function = loss.on(implementation)
    if implementation == "xla":
        with pytest.raises(
            ValueError, match=rf"(labels|indices|targets) must .* {loss.invalid_label}"
        ):
            function(x, y, reduction="sum")
    value, gradient = value_and_gradient(function, x, y, reduction="sum")
    assert np.isnan(value)
    assert np.isnan(gradient[1, 0])
    assert np.isfinite(gradient[::2]).all()


@every_loss
def test_nan_prediction_gives_nan(loss, implementation):
    x, y = loss.draw(SHAPE, implementation=implementation)
    x[1] = np.nan
    assert np.isnan(jax.jit(lambda x: loss.on(implementation)(x, y, reduction="sum"))(x))
