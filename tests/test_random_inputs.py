"""Hypothesis draws shapes, dtypes, options and extreme values; NumPy float64 judges."""

import jax.numpy as jnp
import numpy as np
import pytest
from catalogue import LOSSES, MORE_LOSSES, VARIANTS, over, value_and_gradient
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

SIZES = st.sampled_from([0, 1, 2, 7, 31])
WIDTHS = st.sampled_from([1, 2, 13, 127, 257, 1031])
ON_PROBABILITIES = {"binary", "label", "categorical", "kl"}


@st.composite
def calls(draw, loss, implementation):
    shape = tuple(draw(st.lists(SIZES, min_size=int(loss.is_linear), max_size=2)))
    if loss.per_example or "positives" in loss.name or draw(st.booleans()):
        shape += (draw(WIDTHS),)
    dtypes = [jnp.float32, jnp.bfloat16, jnp.float16]
    if loss.is_linear and implementation == "mosaic_gpu":
        dtypes = [jnp.bfloat16]
    x, y = loss.draw(shape, draw(st.sampled_from(dtypes)), seed=draw(st.integers(0, 99)))
    if loss.name not in ON_PROBABILITIES and not loss.is_linear:
        x = np.asarray(x * draw(st.sampled_from([0, 1e-4, 1, 30, 3000]))).astype(x.dtype)

    rng, terms = np.random.default_rng(11), loss.term_shape(shape)
    options = {"reduction": draw(st.sampled_from(loss.reductions))}
    for name, fill in [("weights", np.float32), ("where", lambda u: u < 0.7)]:
        if draw(st.booleans()):
            broadcast = [size if draw(st.booleans()) else 1 for size in terms]
            options[name] = np.asarray(fill(rng.random(broadcast)))
    if not loss.per_example and shape:
        options["axis"] = draw(st.sampled_from([None, -1, 0]))
    return x, y, options


@over(LOSSES, slow=MORE_LOSSES + VARIANTS)
@pytest.mark.parametrize("path", ["xla", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@settings(
    max_examples=6,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(data=st.data())
@pytest.mark.sampled
def test_against_float64(loss, implementation, data):
    function = loss.on(implementation)
    x, y, options = data.draw(calls(loss, implementation))
    value, gradient = value_and_gradient(function, x, y, **options)
    assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)
    if x.size == 0:
        divides = options["reduction"] in ("mean", "batchmean")
        assert ((value == 0) | (divides & np.isnan(value))).all()
        return
    expected, slopes = loss.expected(x, y, **options)
    slopes = slopes(np.ones(expected.shape))
    # Absolute room for what float64 itself loses, or a narrow dtype cannot hold.
    np.testing.assert_allclose(
        value, expected, rtol=1e-4, atol=1e-6 + 1e-5 * np.abs(expected).max()
    )
    room = float(jnp.finfo(x.dtype).eps) * 4 + 1e-5
    largest = float(jnp.finfo(x.dtype).max)
    np.testing.assert_allclose(
        np.clip(np.asarray(gradient, float), -largest, largest),
        np.clip(slopes, -largest, largest),
        rtol=room,
        atol=room * min(np.abs(slopes).max(), largest) + 1e-7,
    )
