"""Optax's own installed tests of the five functions that share its names, run on ours."""

import unittest

import jax
import pytest
from optax.losses import _classification, _classification_test

import jaxloss

SUITES = {
    "SoftmaxCrossEntropyTest": "softmax_cross_entropy",
    "SoftmaxCrossEntropyWithIntegerLabelsTest": "softmax_cross_entropy_with_integer_labels",
    "SigmoidCrossEntropyTest": "sigmoid_binary_cross_entropy",
    "SigmoidFocalLossTest": "sigmoid_focal_loss",
    "KLDivergenceTest": "kl_divergence",
}
TESTS = [
    test
    for suite in SUITES
    for test in unittest.defaultTestLoader.loadTestsFromTestCase(
        getattr(_classification_test, suite)
    )
]
# Two of them pass what jaxloss takes for a mistake, and must fail in just this way.
DIFFERENCES = {
    # Its finite differences step below a label of 0, where we clamp. Our slope is that above 0.
    "SoftmaxCrossEntropyTest.test_gradient": "JVP tangent",
    "SoftmaxCrossEntropyWithIntegerLabelsTest.test_per_logit_mask": "ValueError: labels must not",
}


def name_of(test):
    return f"{type(test).__name__}.{test._testMethodName}"


@pytest.mark.slow
@pytest.mark.parametrize("test", TESTS, ids=name_of)
def test_passes_with_ours_swapped_in(test, monkeypatch):
    for name in SUITES.values():
        monkeypatch.setattr(_classification, name, getattr(jaxloss, name))
    result = unittest.TestResult()
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        test.run(result)
    traces = [trace for _, trace in result.errors + result.failures]
    if name_of(test) in DIFFERENCES:
        assert DIFFERENCES[name_of(test)] in traces[0]
    else:
        assert not traces
