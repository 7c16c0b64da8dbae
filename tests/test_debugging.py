"""JAX's debugging modes raise no false alarm, and `debug_nans` gives our messages."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalogue import assert_close, every_loss
from jax.experimental import checkify

import jaxloss


@contextlib.contextmanager
def every_alarm():
    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit():
        yield


@every_loss
@pytest.mark.sampled
def test_valid_input_raises_no_alarm(loss):
    x, y = loss.draw((2, 3))
    keep = np.arange(2).reshape((2,) + (1,) * (not loss.per_example)) == 0
    mean = partial(loss.function, where=keep, reduction="mean")
    value, gradient = loss.expected(x, y, "mean", where=keep)
    with every_alarm():
        found = jax.value_and_grad(mean)(x, y)
    assert_close(found[0], value)
    assert_close(found[1], gradient(1))
    error, _ = checkify.checkify(jax.jit(jax.grad(mean)), checkify.nan_checks)(x, y)
    assert error.get() is None


def test_ignored_labels_raise_no_alarm():
    integer = jaxloss.softmax_cross_entropy_with_integer_labels
    mean = partial(integer, labels=np.array([0, -100]), ignore_index=-100, reduction="mean")
    with every_alarm():
        assert_close(mean(np.zeros((2, 3))), np.log(3))
    assert (
        checkify.checkify(jax.grad(mean), checkify.float_checks)(jnp.zeros((2, 3)))[0].get() is None
    )


def in_a_scan(function):
    return lambda x: jax.lax.map(function, x).sum()


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda f: f, id="eager"),
        pytest.param(jax.jit, id="jit"),
        pytest.param(jax.grad, id="grad"),
        pytest.param(jax.vmap, id="vmap"),
        pytest.param(lambda f: jax.jit(jax.vmap(jax.grad(f))), id="jit_of_vmap_of_grad"),
        pytest.param(lambda f: jax.jit(jax.grad(jax.checkpoint(f))), id="checkpoint"),
        pytest.param(in_a_scan, id="scan"),
        pytest.param(lambda f: jax.jit(jax.grad(in_a_scan(jax.jit(f)))), id="grad_of_scan"),
    ],
)
def test_debug_nans_gives_the_eager_message(transform):
    step = transform(lambda p: jaxloss.binary_cross_entropy(p, 1, reduction="sum"))
    probs = jnp.full((2, 3), 0.5)
    invalid = probs.at[1, 2].set(-0.5)
    with jax.debug_nans(True):
        assert np.isfinite(step(probs)).all()
        with pytest.raises(Exception, match=r"probs must be in \[0, 1\], but holds -0.5"):
            jax.block_until_ready(step(invalid))
