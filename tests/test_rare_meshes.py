"""Splits that leave one example or one class on a device, and others that are easy to misread."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from catalogue import assert_close, wide
from jax import P
from jax.sharding import AxisType
from scipy.special import log_softmax

import jaxloss
from jaxloss import LinearLogits, Positives
from jaxloss import sigmoid_binary_cross_entropy as sigmoid
from jaxloss import softmax_cross_entropy_with_integer_labels as integer

EYE = np.eye(8, dtype=np.float32)
PAIRS = {"clip": jaxloss.clip_loss, "siglip": partial(jaxloss.siglip_loss, bias=0.0)}


def on_mesh(kind=AxisType.Explicit, **sizes):
    kinds, devices = (kind,) * len(sizes), jax.devices("cpu")
    return jax.set_mesh(jax.make_mesh((*sizes.values(),), (*sizes,), kinds, devices=devices))


@pytest.fixture
def auto_4():
    with on_mesh(AxisType.Auto, x=4):
        yield


def pairs_by_definition(name, images, texts):
    """The loss at a scale of 1, and its gradient in the images."""
    if name == "clip":
        value, gradients = reference.clip(wide(images), wide(texts), 1)
        return value, gradients[0]
    own, weight = np.c_[: len(images)], 1 / len(images)
    value, gradients = reference.linear(wide(images), wide(texts).T, own, weights=weight)
    return value, gradients["features"]


def test_a_bias_of_one_class_on_each_device_goes_round_the_ring(auto_4):
    arguments = np.zeros((8, 2)), np.zeros((2, 4)), Positives(np.zeros((8, 1), int))
    found = jaxloss.linear_sigmoid_cross_entropy(*arguments, bias=[-3, -1, 1, 3])
    assert_close(found, np.logaddexp(0, [3, -1, 1, 3]).sum())


def test_each_device_of_a_ring_has_its_own_cotangent(auto_4):
    def first(kernel):
        logits, labels = LinearLogits(np.ones((4, 16, 1)), kernel), -np.ones((4, 16, 1), int)
        sums = sigmoid(logits, Positives(labels), reduction="sum", axis=(1, 2))
        return sums @ np.float32([1, 0, 0, 0])

    assert_close(jax.jit(jax.grad(first))(np.zeros((1, 8), np.float32)), np.full((1, 8), 8))


def test_a_masked_class_that_has_a_device_to_itself_may_hold_nan(auto_4):
    def mean(features, kernel):
        labels = Positives(np.zeros((8, 1), int))
        return sigmoid(
            LinearLogits(features, kernel), labels, where=[[1, 1, 1, 0]], reduction="mean"
        )

    kernel = np.float32([[0, 0, 0, np.nan]] * 2)
    value, gradients = jax.jit(jax.value_and_grad(mean, (0, 1)))(
        np.ones((8, 2), np.float32), kernel
    )
    assert_close(value, np.log(2))
    assert_close(gradients[0], np.zeros((8, 2)))
    assert_close(gradients[1], np.array([[-1, 1, 1, 0]] * 2) / 6)


def test_a_mask_for_each_logit_with_one_class_on_each_device(auto_4, small_blocks):
    keep = np.tri(3, 4, dtype=bool)
    found = integer(LinearLogits(np.ones((3, 1)), np.zeros((1, 4))), [0, 0, 0], where=keep)
    assert_close(found, np.log([1, 2, 3]))


def test_a_weighted_mean_round_a_ring_meets_every_pair_of_weight_and_mask(auto_4):
    weights, keep = np.float32(np.c_[1:5]), np.array([[True, False, True, True]])
    logits, labels = LinearLogits(np.ones((4, 1)), np.zeros((1, 4))), Positives(np.c_[:4])
    found = sigmoid(logits, labels, weights=weights, where=keep, reduction="weighted_mean")
    assert_close(found, np.log(2))


@pytest.mark.parametrize(("reduction", "divisor"), [("sum", 1), ("mean", 8)])
def test_axis_name_makes_positives_index_all_the_classes(reduction, divisor):
    def loss(logits):
        return sigmoid(logits, Positives([[1]]), reduction=reduction, axis_name="x")

    with on_mesh(x=4):
        logits = jax.device_put(jnp.arange(8.0)[None], P(None, "x"))
        found = jax.shard_map(loss, out_specs=P())(logits)
    assert_close(found, np.logaddexp(0, [0, -1, 2, 3, 4, 5, 6, 7]).sum() / divisor)


def test_batchmean_counts_a_first_axis_that_holds_the_split_classes():
    loss = partial(integer, labels=[0, 7], axis=0, reduction="batchmean", axis_name="x")
    with on_mesh(x=4):
        found = jax.shard_map(loss, out_specs=P())(jax.device_put(np.zeros((8, 2)), P("x")))
    assert_close(found, 2 * np.log(8) / 8)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize(
    "specs", [[P(("fsdp", "data"))] * 2, [P("data"), P("fsdp")]], ids=["reversed", "apart"]
)
@pytest.mark.sampled(period=3)
def test_pairs_on_two_explicit_axes(name, specs):
    texts = EYE + np.roll(EYE, 1, 0) * np.float32(np.c_[:8])
    with on_mesh(data=2, fsdp=4):
        step = jax.jit(jax.value_and_grad(partial(PAIRS[name], scale=1.0)))
        found = step(*map(jax.device_put, (EYE, texts), specs))
    for ours, expected in zip(found, pairs_by_definition(name, EYE, texts), strict=True):
        assert_close(ours, expected)


@pytest.mark.parametrize("name", PAIRS)
def test_gradients_from_inside_pmap_are_averaged(name):
    def step(kernel, images, texts):
        def loss(kernel):
            return PAIRS[name](images @ kernel, texts, scale=1.0, axis_name="x")

        return jax.lax.pmean(jax.grad(loss)(kernel), "x")

    shares = EYE.reshape(4, 2, 8)
    found = jax.pmap(step, "x", in_axes=(None, 0, 0), devices=jax.devices("cpu")[:4])(
        EYE, shares, shares
    )
    assert_close(np.asarray(found)[0], pairs_by_definition(name, EYE, EYE)[1])


def test_a_mask_that_only_one_of_two_split_axes_runs_along():
    logits, where = np.sin(np.arange(80, dtype=np.float32)).reshape(2, 8, 5), np.c_[:8].T < 5
    with on_mesh(data=2, seq=4):
        placed = jax.device_put(logits, P("data", "seq"))
        found = integer(placed, np.zeros((2, 8), int), where=where, reduction="mean")
    assert_close(found, -log_softmax(wide(logits), -1)[:, :5, 0].mean())


def test_a_kernel_whose_gradient_stays_unreduced():
    features = np.float32([[1, -1], [0.5, 2], [-2, 0.5], [1, 1]])
    kernel, labels = np.float32([[1, 0, -1, 0.5], [0.5, -1, 1, 0]]), np.array([0, 3, 2, 1])

    def mean(kernel, features):
        return integer(LinearLogits(features, kernel), labels, reduction="mean")

    with on_mesh(data=4):
        placed = jax.device_put(features, P("data"))
        shared = jax.device_put(kernel, P(None, None, reduced={"data"}))
        value, gradient = jax.jit(jax.value_and_grad(mean))(shared, placed)
        assert gradient.sharding.spec.unreduced == {"data"}
        gradient = jax.sharding.reshard(gradient, P())
    terms, slopes = reference.softmax_integer(wide(features @ kernel), labels)
    assert_close(value, terms.mean())
    assert_close(gradient, features.T @ slopes / 4)
