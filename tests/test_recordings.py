"""Replays outputs recorded from PaddlePaddle, Caffe2 and PyTorch."""

import json
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxloss

CASES = {
    f"{system}/{case['id']}": case
    for system in ("caffe2", "paddle", "torch")
    for case in json.loads((Path(__file__).parent / "data" / f"{system}.json").read_text())["cases"]
    if case["op"] != "nll_loss"  # It has no function of its own here.
}
KERNEL_CASES = [
    name
    for name, case in CASES.items()
    if case["dtype"] == "float32"
    and ("ogits" in case["op"] or case["op"] == "cross_entropy")
    and "edge" in name
    and "elementwise" not in name
]


def array(stored):
    return (
        np.array([float(v) for v in stored["data"]])
        .astype(stored["dtype"])
        .reshape(stored["shape"])
    )


def exact(case, key, stored):
    values = array(stored)
    if mismatch := case.get("exact_mismatch", {}).get(key):
        values.flat[mismatch["index"]] = [float(v) for v in mismatch["exact"]]
    return values


def elementwise(function, x, target, weight=None, **options):
    if weight is not None:
        weight = weight.reshape((1,) * (x.ndim - weight.ndim) + weight.shape)
    return function(x, target, weights=weight, **options)


def caffe2_sigmoid(x, target, weight=None, log_D_trick=False, **options):
    return jaxloss.sigmoid_binary_cross_entropy(
        x, target, weights=weight, log_d_trick=log_D_trick, reduction="mean", axis=-1, **options
    )


def caffe2_classes(function, x, target):
    """Caffe2 takes all axes after the first as classes, and a vector as one example."""
    x = x[None] if x.ndim == 1 else x
    target = target.reshape(x.shape) if target.dtype.kind == "f" else target
    return function(x, target, axis=tuple(range(1, x.ndim)))


def torch_cross_entropy(x, target, weight=None, reduction="mean", **options):
    options |= {"class_weights": weight, "axis": min(1, x.ndim - 1), "reduction": reduction}
    if target.dtype.kind == "f":
        return jaxloss.softmax_cross_entropy(x, target, **options)
    options.setdefault("ignore_index", -100)
    options["reduction"] = "weighted_mean" if reduction == "mean" and x.size else reduction
    return jaxloss.softmax_cross_entropy_with_integer_labels(x, target, **options)


OPERATORS = {
    "LabelCrossEntropy": partial(caffe2_classes, jaxloss.label_cross_entropy),
    "CrossEntropy": partial(caffe2_classes, jaxloss.categorical_cross_entropy),
    "MakeTwoClass": lambda x: jaxloss.make_two_class(x),
    "SigmoidCrossEntropyWithLogits": caffe2_sigmoid,
    "WeightedSigmoidCrossEntropyWithLogits": caffe2_sigmoid,
    "binary_cross_entropy": partial(elementwise, jaxloss.binary_cross_entropy),
    "binary_cross_entropy_with_logits": partial(elementwise, jaxloss.sigmoid_binary_cross_entropy),
    "kl_div": lambda x, target, **options: jaxloss.kl_divergence(
        x, target, axis=(), skip_negative_targets=True, **options
    ),
    "cross_entropy": torch_cross_entropy,
}


def replay(case, **options):
    inputs = {name: array(stored) for name, stored in case["inputs"].items()}
    operator = partial(OPERATORS[case["op"]], **case["args"], **options)

    @jax.jit
    def run(moving, fixed, cotangent):
        output, pull_back = jax.vjp(lambda moving: operator(**moving, **fixed), moving)
        return output, *pull_back(cotangent.reshape(output.shape))

    moving = {name: inputs.pop(name) for name in case["grads"]}
    return run(moving, inputs, array(case["cotangent"]))


def assert_replays(case, **options):
    with jax.enable_x64(case["dtype"] == "float64"):
        output, gradients = replay(case, **options)
    rtol, atol = (1e-5, 1e-6) if case["dtype"] == "float32" else (1e-10, 1e-10)
    assert_equal = partial(np.testing.assert_allclose, rtol=rtol, atol=atol, strict=True)
    assert_equal(output, exact(case, "output", case["output"]))
    for name, stored in case["grads"].items():
        assert_equal(gradients[name], exact(case, f"grads.{name}", stored))


def differs_on_purpose(name):
    return any(
        part in name for part in ("LabelCrossEntropy/outside", "all-ignored-mean", "subnormal")
    )


@pytest.mark.parametrize("name", [name for name in CASES if not differs_on_purpose(name)])
@pytest.mark.sampled(period=3)
def test_recording(name):
    assert_replays(CASES[name])


@pytest.mark.parametrize(
    "path", ["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("name", KERNEL_CASES)
@pytest.mark.sampled
def test_extreme_recording_through_a_kernel(name, path):
    assert_replays(CASES[name], implementation="mosaic_gpu")


def test_probabilities_outside_the_unit_interval_are_invalid():
    inputs = CASES["caffe2/LabelCrossEntropy/outside-unit/f32"]["inputs"]
    with pytest.raises(ValueError, match=r"probs must be in \[0, 1\]"):
        jaxloss.label_cross_entropy(array(inputs["x"]), array(inputs["target"]))


def test_mean_with_every_label_ignored_is_zero():
    output, gradients = replay(CASES["torch/cross_entropy/all-ignored-mean/f32"])
    assert output == 0
    assert not gradients["x"].any()


@pytest.mark.parametrize("system", ["paddle", "torch"])
def test_a_cpu_reads_subnormal_probabilities_as_zero(system):
    case = CASES[f"{system}/binary_cross_entropy/edge-subnormal/f32"]
    with jax.default_device(jax.devices("cpu")[0]):
        output, _ = replay(case)
    np.testing.assert_allclose(output, 100 * array(case["inputs"]["target"]), rtol=1e-6)
