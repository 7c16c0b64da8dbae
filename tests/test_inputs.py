"""Data as tokenizers and loaders hand it over, and the weighted mean."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from catalogue import assert_close, wide

import jaxloss
from jaxloss import sigmoid_binary_cross_entropy as sigmoid
from jaxloss import softmax_cross_entropy as softmax
from jaxloss import softmax_cross_entropy_with_integer_labels as integer

Z, Y = np.float32([[2, 0, -1], [0, 1, 3], [1, 1, 0]]), np.array([0, 2, 1])
CLASS_WEIGHTS = np.float32([1, 2, 5])
IMAGE = np.zeros((1, 3, 2, 2), np.float32)
PER_CHANNEL = CLASS_WEIGHTS.reshape(1, 3, 1, 1)

# name: (function, arguments, options, the mean)
ACCEPTED = {
    "a mask of integers": (integer, (Z, Y), {"where": np.array([1, 0, 1])}, 0.5159204),
    "a mask of floats": (integer, (Z, Y), {"where": np.float16([1, 0, 1])}, 0.5159204),
    "a positional mask": (integer, (Z, Y, -1, np.array([1, 0, 1])), {}, 0.5159204),
    "float32 indices": (integer, (Z, np.float32(Y)), {}, 0.4005623),
    "float64 indices": (integer, (Z, np.float64([0, -100, 1])), {"ignore_index": -100}, 0.5159204),
    "float Positives": (sigmoid, (Z[0], jaxloss.Positives(np.float32([0, -1]))), {}, 0.3777790),
    "labels with a class axis": (integer, (Z.T[None], Y[None, None]), {"axis": 1}, 0.4005623),
    "weights with a class axis": (integer, (Z, Y), {"weights": np.full((3, 1), 2)}, 0.8011246),
    "boolean weights": (integer, (Z, Y), {"weights": np.array([True, False, True])}, 0.3439469),
    "pos_weight for channels": (sigmoid, (IMAGE, 1), {"pos_weight": PER_CHANNEL}, 1.848392),
    "alpha for channels": (
        jaxloss.sigmoid_focal_loss,
        (IMAGE, 1),
        {"alpha": PER_CHANNEL / 8},
        0.05776227,
    ),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted(name, implementation):
    function, arguments, options, expected = ACCEPTED[name]
    options = options | {"reduction": "mean", "implementation": implementation}
    arrays = {name: value for name, value in options.items() if isinstance(value, np.ndarray)}
    assert_close(function(*arguments, **options), expected)
    traced = jax.jit(lambda first, arrays: function(*first, *arguments[2:], **options | arrays))
    assert_close(traced(arguments[:2], arrays), expected)


def test_float_indices_do_not_widen_the_arithmetic(x64):
    assert integer(Z, np.float64(Y), where=np.float64([1, 0, 1])).dtype == np.float32


def test_a_fraction_that_float32_cannot_hold_is_still_invalid():
    with pytest.raises(ValueError, match="class indices"):
        integer(Z, np.array([0, 1, 2 - 1e-9]))


def test_a_label_on_a_masked_class_is_fine_in_a_masked_example():
    where = np.array([[1, 1, 1], [0, 0, 0], [1, 1, 1]])
    assert_close(integer(Z, Y, where=where, reduction="mean"), 0.5159204)


@pytest.mark.parametrize("form", ["indices", "dense", "sparse", "focal", "layer"])
@pytest.mark.sampled(period=2)
def test_weighted_mean_divides_by_weights_and_class_weights(form, implementation):
    labels, weights = np.array([0, -100, 1]), np.float32([1, np.nan, 3])
    options = {"reduction": "weighted_mean", "class_weights": CLASS_WEIGHTS, "where": labels >= 0}
    options["implementation"] = implementation
    functions = {
        "indices": lambda **more: integer(Z, labels, **more),
        "dense": lambda **more: softmax(Z, np.eye(3)[Y], **more),
        "sparse": lambda **more: softmax(
            Z, jaxloss.SparseLabels(np.c_[Y, Y], np.full((3, 2), 0.5)), **more
        ),
        "focal": lambda **more: jaxloss.softmax_focal_loss(Z, labels, gamma=0, **more),
        "layer": lambda **more: integer(
            jaxloss.LinearLogits(*jnp.bfloat16([Z, np.eye(3)])), labels, **more
        ),
    }
    assert_close(functions[form](**options), 0.6312785)
    value, gradient = jax.value_and_grad(lambda w: functions[form](weights=w, **options))(weights)
    first, _, last = reference.softmax_integer(wide(Z), Y)[0]
    expected = (first + 6 * last) / 7
    assert_close(value, expected)
    assert_close(gradient, np.array([first - expected, 0, 2 * (last - expected)]) / 7)


def test_weights_that_cancel_give_zero():
    assert sigmoid([1.0, 2.0], 1, weights=[1, -1], reduction="weighted_mean") == 0
