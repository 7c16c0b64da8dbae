"""`jaxloss.keras.Loss` in real `fit`, against NumPy float64.

Keras does not install on Python 3.15 yet, so pytest collects this file only when it is named.
"""

import functools
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import reference
from keras import layers
from scipy.special import expit, softmax

import jaxloss
from jaxloss import sigmoid_binary_cross_entropy as sigmoid
from jaxloss import softmax_cross_entropy_with_integer_labels as integer
from jaxloss.keras import Loss

assert_close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-6)

# All three sizes are equal, so that weights on the wrong axis give no error, but a wrong value.
RNG = np.random.default_rng(0)
LOGITS, OTHER = RNG.standard_normal((2, 4, 4, 4), np.float32)
LABELS, SOFT = RNG.integers(4, size=(4, 4)), softmax(OTHER, -1)
KEEP = np.arange(4) < np.array([[4], [1], [0], [3]])
WEIGHTS, CLASS_WEIGHTS = np.float32([2, 0, 5, 0.5]), np.float32([1, 2, 0.5, 4])
Z = LOGITS.astype(np.float64)


@pytest.fixture(autouse=True)
def as_keras_needs():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
    keras.config.set_dtype_policy("float32")


class Table(keras.Layer):
    """Outputs its own weights, so that a step of SGD shows the loss's gradient."""

    def __init__(self, values, mask):
        super().__init__()
        self.values, self.mask = self.add_weight(values.shape, "zeros"), mask
        self.values.assign(values)

    def call(self, rows):
        return self.values[rows]

    def compute_mask(self, rows, previous_mask):
        return None if self.mask is None else keras.ops.take(self.mask, rows, axis=0)


def fit(loss, predictions, labels, mask=None, **arguments):
    """The loss that one step of `fit` reports, and its gradient where `predictions` is finite."""
    table, rows = Table(predictions, mask), keras.Input((), dtype="int32")
    model = keras.Model(rows, table(rows))
    model.compile(keras.optimizers.SGD(1.0, momentum=0.5), loss)
    history = model.fit(np.arange(len(predictions)), labels, verbose=0, **arguments).history
    return history["loss"][0], -np.asarray(model.optimizer.momentums[0])


def assert_mean(found, terms, slopes, keep=True, weights=1.0):
    keep = np.broadcast_to(keep, terms.shape)
    factor = np.where(keep, weights, 0) / keep.sum()
    assert_close(found[0], (factor * terms).sum())
    assert_close(found[1], factor[(..., *[None] * (slopes.ndim - terms.ndim))] * slopes)


@pytest.mark.parametrize("weights", [WEIGHTS, WEIGHTS[:, None], SOFT[0], SOFT[0, ..., None]])
def test_sample_weights_and_a_zero_still_counts(weights):
    found = fit(Loss(integer), LOGITS, LABELS, sample_weight=weights)
    assert_mean(found, *reference.softmax_integer(Z, LABELS), weights=weights.reshape(4, -1))


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.uint16, np.float32, np.float64])
def test_labels_and_class_weight(dtype, shape):
    labels = LABELS[0].astype(dtype).reshape(shape)
    class_weight = dict(enumerate(CLASS_WEIGHTS))
    found = fit(Loss(integer, ignore_index=-100), LOGITS[0], labels, class_weight=class_weight)
    expected = reference.softmax_integer(Z[0], LABELS[0])
    assert_mean(found, *expected, weights=CLASS_WEIGHTS[LABELS[0]])


def test_class_weight_lifts_a_rare_class():
    rng = np.random.default_rng(1)
    labels = (rng.random(4000) < 0.05).astype(int)
    inputs = rng.standard_normal((4000, 1)) + 1.5 * labels[:, None]

    def recall(**arguments):
        model = keras.Sequential([layers.Dense(2, kernel_initializer="zeros")])
        model.compile(keras.optimizers.Adam(0.1), Loss(integer))
        model.fit(inputs, labels, batch_size=4000, epochs=100, verbose=0, **arguments)
        return np.asarray(model(inputs[labels == 1])).argmax(-1).mean()

    # The best thresholds give 0.11 and 0.77.
    assert recall() < 0.2
    assert 0.7 < recall(class_weight={0: 1, 1: 19}) < 0.85


@pytest.mark.parametrize("by", ["mask", "ignore_index", "where", "all three"])
def test_padding_may_hold_junk(by):
    def part(kind, column):
        """All the padding, or a share of it, or none."""
        return KEEP | ((np.arange(4) % 3 != column) if by == "all three" else by != kind)

    logits = np.where(KEEP[..., None], LOGITS, np.float32([np.nan, np.inf, -np.inf, 1e30]))
    labels = np.where(part("ignore_index", 0), np.where(KEEP, LABELS, 999), -100)
    loss = Loss(integer, ignore_index=-100, where=part("where", 1))
    weights = np.where(KEEP, SOFT[0], np.nan)
    found = fit(loss, logits, labels, part("mask", 2), sample_weight=weights, shuffle=False)
    assert_mean(found, *reference.softmax_integer(Z, LABELS), KEEP, SOFT[0])


@pytest.mark.parametrize(("mask", "label"), [(np.zeros((4, 4), bool), 0), (None, -100)])
def test_a_batch_of_padding(mask, label):
    value, gradient = fit(Loss(integer, ignore_index=-100), LOGITS, np.full((4, 4), label), mask)
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize("first", ["Embedding", "Masking"])
def test_masking_layers(first):
    if first == "Embedding":
        layer, inputs = layers.Embedding(5, 3, mask_zero=True), KEEP * (1 + LABELS.T)
    else:
        layer, inputs = layers.Masking(), KEEP[..., None] * LOGITS
    model = keras.Sequential([layer, layers.Dense(4)])
    terms, slopes = reference.softmax_integer(np.asarray(model(inputs), np.float64), LABELS)
    model.compile(keras.optimizers.SGD(1.0), Loss(integer))
    data = {"x": inputs, "y": np.where(KEEP, LABELS, 77), "sample_weight": WEIGHTS, "verbose": 0}
    factor = KEEP * WEIGHTS[:, None] / KEEP.sum()
    assert_close(model.evaluate(**data), (factor * terms).sum())
    assert_close(model.fit(**data).history["loss"], (factor * terms).sum())
    assert_close(-model.layers[-1].bias.numpy(), np.einsum("bt,btc->c", factor, slopes))


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_mixed_precision_rounds_nothing(policy, dtype):
    keras.config.set_dtype_policy(policy)
    labels, inputs = np.array([2049, 257, 2051]), np.eye(3)  # No 16-bit float holds 2049.
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2052, use_bias=False)])
    model.set_weights([3 * np.random.default_rng(2).standard_normal((3, 2052))])
    logits = model(inputs)
    assert logits.dtype.itemsize == 2
    terms, slopes = reference.softmax_integer(np.asarray(logits, np.float64), labels)
    before = model.get_weights()[0]
    model.compile(keras.optimizers.SGD(1.0), Loss(integer))
    history = model.fit(inputs, labels.astype(dtype), verbose=0).history
    assert_close(history["loss"], terms.mean())
    assert_close(before - model.get_weights()[0], slopes / 3, rtol=1e-2)
    # An output layer that stays in float32 is not narrowed either.
    assert_close(Loss(integer)(LABELS, LOGITS), reference.softmax_integer(Z, LABELS)[0].mean())


# name: (the reference, predictions, labels, options)
LOSSES = {
    "sigmoid_binary_cross_entropy": (reference.sigmoid, Z, SOFT, {"pos_weight": CLASS_WEIGHTS}),
    "sigmoid_focal_loss": (reference.focal, Z, SOFT, {"alpha": 0.25, "gamma": 1.5}),
    "asymmetric_loss": (reference.asymmetric, Z, 1.0 * (OTHER > 0), {}),
    "binary_cross_entropy": (reference.binary, expit(Z), SOFT, {}),
    "softmax_cross_entropy": (reference.softmax_dense, Z, SOFT, {"class_weights": CLASS_WEIGHTS}),
    "softmax_cross_entropy_with_integer_labels": (
        reference.softmax_integer,
        Z,
        LABELS,
        {"class_weights": CLASS_WEIGHTS, "label_smoothing": 0.1},
    ),
    "softmax_focal_loss": (reference.softmax_focal, Z, LABELS, {}),
    "softmax_kl_divergence": (reference.softmax_kl, Z, OTHER, {"temperature": 2.0}),
    "softmax_js_divergence": (reference.softmax_js, Z, OTHER, {"beta": 0.25}),
    "kl_divergence": (reference.kl, Z, SOFT, {}),
    "categorical_cross_entropy": (reference.categorical, softmax(Z, -1), SOFT, {}),
    "label_cross_entropy": (reference.label, softmax(Z, -1), LABELS, {}),
}


@pytest.mark.parametrize("name", LOSSES)
def test_weights_and_masks_line_up_with_the_examples(name):
    formula, predictions, labels, options = LOSSES[name]
    terms, slopes = formula(predictions, labels, **options)
    keep, weights = KEEP, WEIGHTS[:, None]
    if terms.ndim == 3:
        keep, weights = keep[..., None], weights[..., None]
    junk = [np.where(KEEP.T, array.T, np.nan).T for array in (predictions, labels)]
    found = fit(Loss(getattr(jaxloss, name), **options), *junk, KEEP, sample_weight=WEIGHTS)
    assert_mean(found, terms, slopes, keep, weights)


def test_every_function_is_tested_or_refused():
    tested = LOSSES.keys() | {"clip_loss", "siglip_loss", "linear_sigmoid_cross_entropy"}
    for name in set(filter(str.islower, jaxloss.__all__)) - tested:
        with pytest.raises(TypeError, match="losses of predictions and labels"):
            Loss(getattr(jaxloss, name))


@pytest.mark.parametrize(("ours", "theirs"), [((4, 1), (4,)), ((4,), (4, 1)), ((4, 1), (4, 1))])
def test_one_binary_output(ours, theirs):
    labels = np.uint8([0, 1, 1, 0])
    found = fit(
        Loss(sigmoid), LOGITS[0, 0].reshape(ours), labels.reshape(theirs), class_weight={1: 3}
    )
    expected = (part.reshape(ours) for part in reference.sigmoid(Z[0, 0], 1.0 * labels))
    assert_mean(found, *expected, weights=(1 + 2 * labels).reshape(ours))


def test_channels_first():
    loss, logits = Loss(integer, axis=1), LOGITS.swapaxes(1, 2)
    value, gradient = fit(loss, logits, LABELS, KEEP, sample_weight=WEIGHTS)
    expected = reference.softmax_integer(Z, LABELS)
    assert_mean((value, gradient.swapaxes(1, 2)), *expected, KEEP, WEIGHTS[:, None])


def test_a_class_mask_and_weights_join_those_of_keras():
    loss = Loss(integer, where=[[[True, True, True, False]]], weights=3.0)
    terms, slopes = reference.softmax_integer(Z[..., :3], LABELS % 3)
    found = fit(loss, LOGITS, LABELS % 3, KEEP, sample_weight=WEIGHTS)
    assert_mean(found, terms, np.pad(slopes, [(0, 0), (0, 0), (0, 1)]), KEEP, 3 * WEIGHTS[:, None])
    with pytest.raises(ValueError, match="ambiguous"):
        fit(Loss(integer, weights=WEIGHTS), LOGITS, LABELS, sample_weight=WEIGHTS)


def test_contrastive_losses_take_the_labels_as_the_second_embeddings():
    images, texts = Z[0], OTHER[0].astype(np.float64)
    scores = 2 * images @ texts.T
    clip, siglip = Loss(jaxloss.clip_loss, scale=2), Loss(jaxloss.siglip_loss, scale=2, bias=-1)
    both_ways = [reference.softmax_integer(s, np.arange(4))[0] for s in (scores, scores.T)]
    assert_close(fit(clip, images, texts)[0], np.mean(both_ways))
    pairs = reference.sigmoid(scores - 1, np.eye(4))[0]
    assert_close(fit(siglip, images, texts)[0], pairs.sum() / 4)
    with pytest.raises(ValueError, match="clip_loss takes no weights"):
        fit(clip, images, texts, sample_weight=WEIGHTS)


def test_a_fixed_last_layer():
    loss, indices = Loss(jaxloss.linear_sigmoid_cross_entropy, kernel=OTHER[0]), LABELS[..., None]
    terms, slopes = reference.sigmoid(Z @ OTHER[0], reference.dense(indices, 4))
    found = fit(loss, LOGITS, indices, KEEP, sample_weight=WEIGHTS)
    assert_mean(found, terms.sum(-1), slopes @ OTHER[0].T, KEEP, WEIGHTS[:, None])


def test_a_direct_call_takes_logits_and_labels_that_are_never_built():
    layer, indices = jaxloss.LinearLogits(LOGITS, OTHER[0]), LABELS[..., None]
    terms = reference.softmax_integer(Z @ OTHER[0], LABELS)[0]
    assert_close(Loss(integer)(LABELS, layer, WEIGHTS), (terms.T * WEIGHTS).mean())
    terms = reference.sigmoid(Z @ OTHER[0], reference.dense(indices, 4))[0]
    found = Loss(sigmoid)(jaxloss.Positives(indices), layer, WEIGHTS)
    assert_close(found, (terms.T * WEIGHTS).mean())


@pytest.mark.parametrize("loss", [functools.partial(sigmoid, pos_weight=2), np.add, "clip_loss"])
def test_refuses_a_function_that_cannot_be_saved(loss):
    with pytest.raises(TypeError, match="one of jaxloss's losses"):
        Loss(loss)


@pytest.mark.parametrize(
    ("loss", "option", "value"),
    [
        (integer, "reduction", "sum"),
        (integer, "normalizer", 2),
        (integer, "statistics", ("entropy",)),
        (integer, "axis_name", "model"),
        (sigmoid, "axis", -1),
        (integer, "class_weights", {0: 1.0}),
        (integer, "label_smoothing", keras.Variable(0.1)),
        (integer, "gamma", 2.0),
    ],
)
def test_refuses_an_option_by_name(loss, option, value):
    with pytest.raises(TypeError, match=option):
        Loss(loss, **{option: value})(LABELS, LOGITS)


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_only_this_module_imports_keras():
    assert run_python("import sys, jaxloss; print('keras' in sys.modules)").stdout == "False\n"


def test_refuses_another_backend():
    code = "import jaxloss.keras; jaxloss.keras.Loss(jaxloss.kl_divergence)"
    assert "needs KERAS_BACKEND=jax" in run_python(code, KERAS_BACKEND="numpy").stderr


# What users' files hold. Add to this, and never change it.
STORED = """{
    "module": "jaxloss.keras", "class_name": "Loss", "registered_name": "jaxloss>Loss",
    "config": {
        "name": "tags",
        "loss": "softmax_cross_entropy_with_integer_labels",
        "options": {"ignore_index": -100, "class_weights": [1.0, 2.0, 0.5, 4.0], "axis": [-1]}
    }
}"""
PADDED = np.where(KEEP, LABELS, -100)


def stored_loss(logits):
    return reference.softmax_integer(logits, LABELS, class_weights=CLASS_WEIGHTS)[0][KEEP].mean()


def test_reads_a_stored_config():
    loss = keras.saving.deserialize_keras_object(json.loads(STORED))
    assert loss.name == "tags"
    assert_close(loss(PADDED, LOGITS), stored_loss(Z))
    with pytest.raises(ValueError, match="has no loss 'hinge'"):
        Loss.from_config({"name": "tags", "loss": "hinge", "options": {}})


def test_survives_saving(tmp_path):
    options = {"ignore_index": np.int64(-100), "class_weights": jnp.asarray(CLASS_WEIGHTS)}
    model = keras.Sequential([keras.Input((4, 4)), layers.Dense(4)])
    model.compile("adam", Loss(integer, name="tags", axis=(-1,), **options))
    model.fit(LOGITS, PADDED, verbose=0)
    model.save(file := tmp_path / "model.keras")
    with zipfile.ZipFile(file) as archive:
        saved = json.loads(archive.read("config.json"))["compile_config"]["loss"]
    assert json.loads(STORED).items() <= saved.items()

    expected = stored_loss(np.asarray(model(LOGITS), np.float64))
    history = keras.saving.load_model(file).fit(LOGITS, PADDED, verbose=0).history
    assert_close(history["loss"], expected)
    np.savez(data := tmp_path / "data.npz", x=LOGITS, y=PADDED)
    code = (
        "import sys, jaxloss.keras, keras, numpy\n"
        "print(keras.saving.load_model(sys.argv[1]).evaluate(**numpy.load(sys.argv[2]), verbose=0))"
    )
    result = run_python(code, file, data)
    assert result.returncode == 0, result.stderr
    assert_close(float(result.stdout), expected)


def test_the_recipe():
    page, names = (Path(__file__).parent.parent / "docs" / "recipes.md").read_text(), {}
    (recipe,) = re.findall(r"```\{\.python\}\n(.*?)```", page, re.DOTALL)
    exec(recipe, names)
    model, words = names["tagger"](words=5, tags=4), KEEP * (1 + LABELS.T)
    keep = KEEP & (LABELS != 1)  # The others are real words without a tag.
    tags = np.where(KEEP, np.where(keep, LABELS, -100), 77)
    terms = reference.softmax_integer(np.asarray(model(words), np.float64), LABELS)[0]
    history = model.fit(words, tags, sample_weight=WEIGHTS, verbose=0).history
    assert_close(history["loss"], (WEIGHTS[:, None] * terms)[keep].mean())
