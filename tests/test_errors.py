"""Each error message, and the inputs that must not raise."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalogue import assert_close, value_and_gradient

import jaxloss
from jaxloss import LinearLogits, Positives, SparseLabels
from jaxloss import binary_cross_entropy as binary
from jaxloss import linear_sigmoid_cross_entropy as linear
from jaxloss import sigmoid_binary_cross_entropy as sigmoid
from jaxloss import softmax_cross_entropy as softmax
from jaxloss import softmax_cross_entropy_with_integer_labels as integer

X, Y, INDICES = np.zeros((2, 3), np.float32), np.ones((2, 3), np.float32), np.array([0, 1])
POSITIVES, SPARSE = Positives(INDICES[:, None]), SparseLabels(INDICES[:, None], Y[:, :1])

VALUE_ERRORS = {
    "memory_limit is in bytes": lambda: integer(X, INDICES, memory_limit=1024),
    "at least 1 MiB": lambda: jaxloss.clip_loss(X, X, scale=1, memory_limit=np.inf),
    "objective must return one scalar for one token": lambda: jaxloss.token_loss(
        lambda stats: stats["log_prob"] * Y[0], X, INDICES
    ),
    "per_token[0] must be a scalar or broadcast": lambda: jaxloss.token_loss(
        lambda stats, old: old, X, INDICES, Y[0]
    ),
    "indices must be class indices in [0, 3) or -1": lambda: jaxloss.log_probs(X, [[3], [0]]),
    "label_share must be in [0, 1]": lambda: jaxloss.distillation_loss(
        X, Y, INDICES, label_share=2
    ),
    "reduction must be one of 'none', 'sum', 'mean', 'batchmean'": lambda: sigmoid(
        X, Y, reduction="avg"
    ),
    "reduction must be one of 'sum', 'mean', 'batchmean'": lambda: linear(
        X, Y.T, POSITIVES, reduction="none"
    ),
    "implementation must be one of None, 'xla', 'mosaic_gpu'": lambda: sigmoid(
        X, Y, implementation="triton"
    ),
    "normalizer needs reduction='sum'": lambda: sigmoid(X, Y, normalizer=2),
    "normalizer must be a scalar": lambda: sigmoid(X, Y, reduction="sum", normalizer=[1, 2]),
    "labels must have the predictions' shape (2, 1), but has shape (2,)": lambda: sigmoid(
        X[:, :1], INDICES
    ),
    "weights[:, None] for one value a row, weights[None, :]": lambda: sigmoid(
        X, Y, weights=[1, 2, 3]
    ),
    "where[:, None]": lambda: sigmoid(X, Y, where=[True, False]),
    "weights must be a scalar or broadcast to the terms' shape (2,)": lambda: softmax(
        X, Y, weights=Y
    ),
    "axis 2 is out of range": lambda: sigmoid(X, Y, reduction="sum", axis=2),
    "names an axis twice": lambda: softmax(X, Y, axis=(1, -1)),
    "choose one": lambda: sigmoid(X, Y, log_d_trick=True, unjoined_lr_loss=True),
    "pos_weight cannot be combined": lambda: sigmoid(X, Y, log_d_trick=True, pos_weight=2),
    "pos_weight must be a scalar or have one value for each class": lambda: sigmoid(
        X, Y, pos_weight=[1, 2]
    ),
    "pos_weight must be at least 0, but holds -1": lambda: sigmoid(X, Y, pos_weight=[1, -1, 1]),
    "label_smoothing must be in [0, 1], but holds 10": lambda: softmax(X, Y, label_smoothing=10),
    "alpha must be in [0, 1], but holds -1": lambda: jaxloss.sigmoid_focal_loss(X, Y, alpha=-1),
    "gamma must be at least 0": lambda: jaxloss.sigmoid_focal_loss(X, Y, gamma=-1),
    "z_loss must be at least 0": lambda: integer(X, INDICES, z_loss=-1.0),
    "temperature must be above 0": lambda: jaxloss.softmax_kl_divergence(X, Y, temperature=0),
    "target_logits must have the predictions' shape": lambda: jaxloss.softmax_kl_divergence(
        X, Y[0]
    ),
    "cut both to its real size n": lambda: jaxloss.softmax_kl_divergence(
        LinearLogits(X, Y.T), LinearLogits(X, np.ones((3, 4)))
    ),
    "class_weights must have one value for each class": lambda: softmax(X, Y, class_weights=[1, 2]),
    "For indices use softmax_cross_entropy_with_integer_labels": lambda: softmax(X, INDICES),
    "labels must have shape (2,)": lambda: integer(X, [[0, 1, 2], [0, 1, 2]]),
    "no class to index": lambda: integer(X[:, :0], INDICES),
    "probs must be in [0, 1], but holds -0.5. If these are logits": lambda: binary(-0.5, 1),
    "probs must be in [0, 1], but holds nan": lambda: binary([0.5, np.nan], 1),
    "probs must be in [0, 1], but holds 1.003": lambda: binary(1.00390625, 1),
    "holds 2.0. If these are logits, use a softmax": lambda: jaxloss.categorical_cross_entropy(
        2 * Y, Y
    ),
    "labels must be in [0, 1], but holds -100": lambda: sigmoid([0.0, 0.0], [1, -100]),
    "labels must be in [0, 1], but holds 255": lambda: sigmoid(X, np.full((2, 3), 255, np.uint8)),
    "labels must be in [0, 1], but holds 2": lambda: jax.grad(sigmoid)(0.0, 2),
    "labels must be class indices in [0, 3), but holds 3": lambda: integer(X, [0, 3]),
    "labels must be class indices in [0, 3), but holds 2147483647": lambda: integer(
        X, np.array([0, 2**32 + 1])
    ),
    "Positives.indices must be integers of shape (2, K)": lambda: sigmoid(X, Positives(INDICES)),
    "Positives need logits with a class axis": lambda: sigmoid(0.0, POSITIVES),
    "features must be [..., D] and kernel [D, C]": lambda: linear(X, Y, POSITIVES),
    "bias must be a scalar, or [C], with one value for each class": lambda: linear(
        X, Y.T, POSITIVES, bias=Y[0]
    ),
    "must both be [N, D]": lambda: jaxloss.siglip_loss(X, Y.T, scale=1, bias=0),
    "where must be boolean, or all 0 and 1, but holds 0.5": lambda: sigmoid(X, Y, where=Y / 2),
    "where must be boolean, or all 0 and 1, but holds 2": lambda: integer(
        X, INDICES, where=[[1, 2, 0]]
    ),
    "where[:, None, None] for one value a row, where[None, None, :]": lambda: sigmoid(
        X[None], Y[None], where=[True]
    ),
    "class indices in [0, 3), but holds 0.5": lambda: integer(X, [0.5, 1]),
    "class indices in [0, 3), but holds 2147483647.": lambda: integer(X, np.uint64([0, 2**32 + 1])),
    "For channels first, pass axis=1": lambda: integer(
        np.zeros((2, 3, 5, 4)), np.zeros((2, 5, 4), int)
    ),
    "labels must not point at a masked class, but holds 2": lambda: integer(
        X, [0, 2], where=[[True, True, False]]
    ),
    "labels must not point at a masked class, but holds 1": lambda: jaxloss.label_cross_entropy(
        X, INDICES, where=[[1, 0, 1]]
    ),
    "pass log_target=True": lambda: jaxloss.kl_divergence(np.log([0.9, 0.1]), np.log([0.1, 0.9])),
    "Each of statistics must be one of 'log_prob'": lambda: integer(
        X, INDICES, statistics=("accuracy",)
    ),
    "beta must be between 0 and 1": lambda: jaxloss.softmax_js_divergence(X, Y, beta=1),
    "margin must be in [0, 1]": lambda: jaxloss.asymmetric_loss(X, Y, margin=-1),
    "SparseLabels.values must be at least 0, but holds -1": lambda: softmax(
        X, SparseLabels(SPARSE.indices, -SPARSE.values)
    ),
    "SparseLabels.values must have the indices' shape": lambda: softmax(
        X, SparseLabels(SPARSE.indices, X)
    ),
    "and it must be the last": lambda: softmax(X, SPARSE, axis=0),
    "the loss must reduce over them": lambda: sigmoid(LinearLogits(X, Y.T), 1),
    "For a tied head, pass embedding.T": lambda: integer(LinearLogits(X, Y), INDICES),
    "softcap must be above 0, but holds 0": lambda: integer(
        LinearLogits(X, Y.T, softcap=0.0), INDICES
    ),
    "the predictions are not split over it": lambda: softmax(X, Y, axis_name="model"),
    "axis_name is 'model', but": lambda: sigmoid(0.0, 1, axis_name="model"),
}
TYPE_ERRORS = {
    "memory_limit must be a number of bytes": lambda: integer(X, INDICES, memory_limit="1G"),
    "objective closes over a random key": lambda: jaxloss.token_loss(
        partial(lambda key, stats: jax.random.uniform(key), jax.random.key(0)), X, INDICES
    ),
    "objective must be a function": lambda: jaxloss.token_loss(X, INDICES, INDICES),
    "has dtype float16, which is too coarse": lambda: integer(X, np.float16(INDICES)),
    "sigmoid_binary_cross_entropy() got an unexpected keyword argument 'reduce'. Did you mean "
    "'reduction'?": lambda: sigmoid(X, Y, reduce="mean"),
    "argument 'dim'. Did you mean 'axis'?": lambda: softmax(X, Y, dim=1),
    "clip_loss() got an unexpected keyword argument 'tau'. It takes image_embeddings,": lambda: (
        jaxloss.clip_loss(X, Y, tau=1)
    ),
    "statistics must be a tuple of names": lambda: integer(X, INDICES, statistics="entropy"),
    "only softmax_cross_entropy takes as labels": lambda: sigmoid(X, SPARSE),
    "can stand only for logits": lambda: binary(LinearLogits(X, Y.T), 1),
    "logits must be floating-point, but has dtype bool": lambda: sigmoid(Y > 0, X),
    "logits must be real": lambda: sigmoid(1j, 1),
    "labels must be a rectangular array of numbers": lambda: sigmoid(X, [[0, 1, 1], [1]]),
    "labels must be an array, but got None": lambda: sigmoid(X, None),
    "only the sigmoid losses take as labels": lambda: softmax(X, POSITIVES),
    "labels must be jaxloss.Positives(indices)": lambda: linear(X, Y.T, INDICES),
    "axis must be an int": lambda: softmax(X, Y, axis=1.0),
    "axis must be a Python value": lambda: jax.jit(softmax)(X, Y, axis=1),
    "ignore_index must be an int": lambda: integer(X, INDICES, ignore_index=0.5),
}


@pytest.mark.parametrize("message", VALUE_ERRORS | TYPE_ERRORS)
def test_message(message):
    with pytest.raises(ValueError if message in VALUE_ERRORS else TypeError) as raised:
        (VALUE_ERRORS | TYPE_ERRORS)[message]()
    assert message in str(raised.value)


def test_invalid_traced_values_give_nan_in_value_and_gradient():
    assert np.isnan(jax.jit(jax.value_and_grad(binary))(-0.5, 1)).all()
    smoothed = jax.jit(jax.value_and_grad(lambda x, s: sigmoid(x, 1, label_smoothing=s)))
    assert np.isnan(smoothed(0.0, 2.0)).all()
    assert np.isnan(jax.vmap(integer)(X, np.array([-1, 3]))).all()


@pytest.mark.parametrize(
    ("function", "labels", "options"),
    [
        (integer, [0, 2], {"where": [[True, True, False]]}),
        (integer, [0, 1.5], {}),
        (integer, INDICES, {"where": [1, 2]}),
        (softmax, Y, {"where": [[1, 1, 0], [1, 0.5, 0]]}),
        (sigmoid, Y, {"where": [[1], [-1]]}),
        (sigmoid, Positives([[0.0], [0.5]]), {}),
        (softmax, SparseLabels([[0], [1]], [[1.0], [-1.0]]), {}),
    ],
)
def test_under_jit_only_the_invalid_example_is_nan(function, labels, options, implementation):
    total = partial(function, labels=labels, **options, implementation=implementation)
    for found in value_and_gradient(total, X):
        assert np.isfinite(found[0]).all()
        assert np.isnan(found[1]).any()


def test_rounding_may_overshoot():
    assert_close(sigmoid(0.0, 1 + 2**-7), np.log(2))
    assert_close(jaxloss.label_cross_entropy([1 + 2**-7, 0], 0), -np.log1p(2**-7))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int64, np.float16, np.float64])
def test_labels_of_any_dtype(dtype):
    assert_close(sigmoid([1, 2], np.array([1, 0], dtype)), np.logaddexp(0, [-1, 2]))


@pytest.mark.parametrize(
    "labels", [np.array([1, 255], np.uint8), jnp.array([[1], [255]]), range(1, 256, 254)]
)
def test_ignore_index_with_indices_of_any_form(labels):
    assert_close(integer(X, labels, ignore_index=255), [np.log(3), 0])


@pytest.mark.parametrize(
    "count", [3 * 10**9, np.int64(3 * 10**9), np.uint64([3 * 10**9]), [3 * 10**9]], ids=repr
)
def test_integers_past_32_bits_keep_their_size(count):
    assert_close(sigmoid([0.0], 1, reduction="sum", normalizer=count), np.log(2) / 3e9)
    assert_close(sigmoid([0.0], 1, reduction="sum", weights=count), np.log(2) * 3e9)


def test_one_invalid_value_among_many_is_named_unless_it_is_masked():
    x, labels = np.zeros((301, 503), np.float32), np.zeros((301, 503), np.float32)
    labels[-1, -1] = -100
    with pytest.raises(ValueError, match=r"labels must be in \[0, 1\], but holds -100"):
        jaxloss.sigmoid_binary_cross_entropy(x, labels)
    mean = jaxloss.sigmoid_binary_cross_entropy(x, labels, where=labels == 0, reduction="mean")
    np.testing.assert_allclose(mean, np.log(2), rtol=1e-6)
