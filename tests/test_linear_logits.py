"""`LinearLogits` against the dense loss in NumPy float64."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from catalogue import BY_NAME, assert_close, wide

import jaxloss
from jaxloss import LinearLogits

BF16 = jnp.bfloat16
integer = jaxloss.softmax_cross_entropy_with_integer_labels
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads a CPU's program")
STATISTICS = ("log_prob", "logsumexp", "entropy", "prediction")


@dataclasses.dataclass
class Case:
    loss: str
    # Examples, depth and classes.
    shape: tuple
    # Among the layer's parts, "weights", "where", "padded" and the formula's options.
    extras: tuple = ()
    reduction: str = "mean"
    gpu_only: bool = False

    def __str__(self):
        return "-".join([self.loss, "x".join(map(str, self.shape)), *self.extras, self.reduction])

    def draw(self):
        rng, loss = np.random.default_rng(9), BY_NAME[self.loss]
        examples, depth, classes = self.shape
        terms = (examples,) if loss.per_example else (examples, 1)
        every = {
            "features": (rng.standard_normal((examples, depth)) / depth**0.5).astype(BF16),
            "kernel": (2 * rng.standard_normal((depth, classes))).astype(BF16),
            "bias": rng.normal(-2, 1, classes).astype(np.float32),
            "scalar_bias": np.float32(-1),
            "scale": np.float32(1.5),
        }
        chosen = ("features", "kernel", *self.extras)
        layer = {k.removeprefix("scalar_"): v for k, v in every.items() if k in chosen}
        options = {
            "weights": rng.uniform(0.5, 2, terms).astype(np.float32),
            "where": rng.random(terms) < 0.6,
            "class_weights": rng.uniform(0.5, 2, classes).astype(np.float32),
            "pos_weight": rng.uniform(0.5, 2, classes).astype(np.float32),
        }
        labels = loss.draw((examples, classes))[1]
        if labels.dtype.kind == "i":
            labels.reshape(examples, -1)[[0, -1], 0] = classes - 1, 0
        return layer, labels, {name: value for name, value in options.items() if name in chosen}

    def step(self, implementation):
        fixed = {"softcap": 3.0} if "softcap" in self.extras else {}
        function = BY_NAME[self.loss].on(implementation)

        def both(layer, labels, options, cotangent):
            def loss(layer):
                logits = LinearLogits(**layer, **fixed)
                return function(logits, labels, reduction=self.reduction, **options)

            value, pull_back = jax.vjp(loss, layer)
            return value, *pull_back(cotangent)

        return jax.jit(both)

    def expected(self, layer, labels, options):
        cap = 3.0 if "softcap" in self.extras else None
        logits, chain = reference.layer_logits(**jax.tree.map(wide, layer), softcap=cap)
        own = {k: wide(v) for k, v in options.items() if k in ("class_weights", "pos_weight")}
        shared = {name: value for name, value in options.items() if name not in own}
        terms = BY_NAME[self.loss].definition(logits, wide(labels), **own)
        value, gradient = reference.reduced(*terms, self.reduction, **shared)
        cotangent = np.random.default_rng(2).uniform(0.5, 2, value.shape).astype(np.float32)
        return value, cotangent, chain(gradient(cotangent))


CASES = [
    Case("integer", (1, 3, 7)),
    Case("integer", (70, 100, 333), ("bias", "scale", "softcap", "where")),
    Case("integer_smooth_z", (70, 200, 130), ("scalar_bias", "class_weights"), "none"),
    Case("integer", (70, 450, 333), ("bias", "scale", "softcap", "weights")),
    Case("integer_smooth_z", (40, 300, 200), ("where", "scale"), "none"),
    Case("integer", (9, 384, 320), ("bias",)),
    Case("positives", (70, 100, 333), ("bias", "scale", "weights", "pos_weight"), "sum"),
    Case("focal_positives", (40, 450, 200), ("scalar_bias", "softcap", "where")),
    Case("softmax_smooth", (5, 9, 301), ("bias", "softcap", "class_weights", "where")),
    Case("integer", (3001, 128, 50257), ("where",), gpu_only=True),
    Case("integer_smooth_z", (1100, 256, 9001), ("bias", "weights"), gpu_only=True),
    Case("integer", (3001, 768, 20011), ("where", "bias"), gpu_only=True),
    Case("integer", (500, 1024, 34048), ("where",), "none", gpu_only=True),
    Case("integer", (2048, 640, 8192), (), "none", gpu_only=True),
    Case("integer_smooth_z", (1100, 1024, 9001), ("softcap",), gpu_only=True),
    Case("positives", (777, 128, 5003), ("bias", "pos_weight"), gpu_only=True),
    Case("positives", (4000, 768, 9001), ("scale", "scalar_bias", "where"), gpu_only=True),
]


def assert_gradients_close(found, expected, layer):
    for name, gradient in found.items():
        assert gradient.dtype == layer[name].dtype
        error = np.linalg.norm(wide(gradient) - expected[name])
        # The gradient of the logits is rounded to bfloat16 on its way into the matmuls.
        assert error <= (6e-3 if gradient.ndim else 2e-2) * np.linalg.norm(expected[name]), name


@pytest.mark.parametrize("case", CASES, ids=str)
def test_value_and_gradients(case, path, implementation):
    if case.gpu_only and not path.startswith("gpu"):
        pytest.skip("sized for a GPU")
    layer, labels, options = case.draw()
    value, cotangent, gradients = case.expected(layer, labels, options)
    found = case.step(implementation)(layer, labels, options, cotangent)
    assert_close(found[0], value)
    assert_gradients_close(found[1], gradients, layer)


@pytest.mark.parametrize("case", [CASES[1], CASES[4], CASES[7]], ids=str)
@pytest.mark.sampled
def test_lowers_for_cuda(case, pretend_gpu):
    arguments = case.draw()
    traced = case.step("mosaic_gpu").trace(*arguments, case.expected(*arguments)[1])
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    "case",
    [
        Case("integer", (600, 8, 20), ("where", "bias", "weights")),
        Case("integer", (600, 400, 20), ("scale",), "none"),
        Case("integer", (20, 2, 1100), ("bias",)),
        Case("integer_smooth_z", (300, 9, 70), ("scalar_bias", "class_weights", "where", "scale")),
        Case("softmax_focal", (300, 9, 70), ("softcap", "weights")),
        Case("softmax", (300, 9, 70), ("where",)),
        Case("positives", (6, 8, 1100), ("bias", "pos_weight", "scale")),
        Case("positives", (6, 400, 600), ("where",)),
    ],
    ids=str,
)
@pytest.mark.sampled(period=3)
def test_many_blocks_count_each_logit_once(case, implementation, small_blocks):
    layer, labels, options = case.draw()
    value, cotangent, gradients = case.expected(layer, labels, options)
    found = case.step(implementation)(layer, labels, options, cotangent)
    assert_close(found[0], value)
    assert_gradients_close(found[1], gradients, layer)


H = np.float32([[1, 2], [-1, 0.5], [0.5, -2]])
W = np.float32([[1, 0, -1], [0.5, -0.5, 2]])
Y = np.array([0, 2, 1])


@pytest.fixture(params=[2, 450], ids="depth-{}".format)
def head(request, implementation):
    """Makes a layer from small matrices: as they are, or padded to reach the other kernel."""
    if implementation == "xla" and request.param > 2:  # XLA's other way depends on the size.
        request.getfixturevalue("small_blocks")

    def make(features, kernel, **parts):
        spare = request.param - len(kernel)
        features = jnp.pad(jnp.asarray(features, BF16), [(0, 0), (0, spare)])
        return LinearLogits(
            features, jnp.pad(jnp.asarray(kernel, BF16), [(0, spare), (0, 0)]), **parts
        )

    return make


def test_scale_then_bias_then_cap(head, implementation):
    def mean(bias):
        logits = head(H, W, scale=2, bias=bias, softcap=3)
        return integer(logits, Y, reduction="mean", implementation=implementation)

    value, gradient = jax.jit(jax.value_and_grad(mean))(np.float32([0.5, 0, -1]))
    assert_close(value, 0.3143649)
    assert_close(gradient, [0.009932589, -0.003184851, 0.01009991], 1e-2)


def test_a_cotangent_for_each_log_probability(head, implementation):
    def total(kernel):
        options = {"statistics": ("log_prob",), "implementation": implementation}
        return integer(head(H, kernel), Y, **options)[1]["log_prob"] @ np.float32([0, -2, 0.5])

    expected = [[-0.1547958, -0.1339863, 0.2887821], [0.2364887, -0.09501149, -0.1414772]]
    assert_close(jax.jit(jax.grad(total))(W), expected, 1e-2)


def test_z_loss_skips_ignored_examples(head, implementation):
    options = {"z_loss": 0.01, "ignore_index": -100, "implementation": implementation}
    assert_close(integer(head(H, W), [0, -100, 1], reduction="mean", **options), 0.828243)


def test_small_gradients_add_up(head, path, implementation):
    classes = 300 if path == "interpreted" else 32768
    kernel = np.where(np.arange(classes) == 0, 9, -1)[None]
    rest = (classes - 1) * np.exp(-10.0)
    step = jax.value_and_grad(
        lambda h: integer(head(h, kernel), [0], implementation=implementation)[0]
    )
    value, gradient = jax.jit(step)(np.ones((1, 1), np.float32))
    assert_close(value, np.log1p(rest))
    assert_close(gradient, [[-10 * rest / (1 + rest)]], 5e-3)


@pytest.mark.parametrize(
    ("kernel", "bias", "loss", "slopes"),
    [
        ([0, 300], [0, 0], 300, [-1, 1]),
        ([60, 0], [0, 0], np.exp(-60), [-np.exp(-60), np.exp(-60)]),
        ([0, 0], [-np.inf, 0], np.inf, [-1, 1]),
        ([0, 0], [0, np.inf], np.inf, [-1, 1]),
        ([0, 0], [np.inf, 0], 0, [0, 0]),
    ],
    ids=["far behind", "confident", "impossible", "outweighed", "certain"],
)
def test_extreme_logits(kernel, bias, loss, slopes, head, implementation):
    def term(kernel, bias):
        return integer(head([[1]], kernel, bias=bias), [0], implementation=implementation)[0]

    value, gradient = jax.jit(jax.value_and_grad(term))(np.float32([kernel]), np.float32(bias))
    np.testing.assert_allclose(value, loss, rtol=1e-5)
    np.testing.assert_allclose(gradient, [slopes], rtol=1e-2)


def test_a_padded_vocabulary_and_masked_examples_may_hold_anything(head, implementation):
    features = np.vstack([H, np.full((1, 2), np.nan, np.float32)])[None]
    kernel = np.hstack([W, np.full((2, 2), np.nan, np.float32)])

    def mean(features, kernel, bias):
        logits = head(features[0], kernel, bias=bias)
        logits = dataclasses.replace(logits, features=logits.features[None])
        options = {"ignore_index": -100, "label_smoothing": 0.1, "implementation": implementation}
        real = (np.arange(5) < 3)[None, None, :]
        return integer(logits, [[*Y, -100]], where=real, reduction="mean", **options)

    bias = np.float32([0, 0, 0, np.nan, np.inf])
    value, gradients = jax.jit(jax.value_and_grad(mean, (0, 1, 2)))(features, kernel, bias)
    terms, slopes = reference.softmax_integer(wide(H @ W), Y, label_smoothing=0.1)
    assert_close(value, terms.mean())
    assert_close(gradients[0][0], np.vstack([slopes @ W.T / 3, [0, 0]]), 2e-2)
    assert_close(gradients[1], np.pad(H.T @ slopes / 3, [(0, 0), (0, 2)]), 2e-2)
    assert_close(gradients[2], np.pad(slopes.mean(0), (0, 2)), 2e-2)


@pytest.mark.parametrize("name", ["softmax", "sigmoid"])
def test_a_lone_masked_example_may_hold_anything(name, head, implementation):
    def total(features, kernel):
        junk = np.full((1, 1), np.nan, np.float32)
        logits = head(features, kernel, scale=junk, softcap=2.0, outer=junk)
        options = {"reduction": "sum", "implementation": implementation}
        if name == "softmax":
            return integer(logits, [-100], ignore_index=-100, **options)
        labels, nowhere = jaxloss.Positives([[0]]), np.zeros((1, 3), bool)
        return jaxloss.sigmoid_binary_cross_entropy(logits, labels, where=nowhere, **options)

    found = jax.jit(jax.value_and_grad(total, (0, 1)))(np.full((1, 2), np.nan, np.float32), W)
    for result in jax.tree.leaves(found):
        np.testing.assert_array_equal(result, 0)


def test_a_weight_of_zero_silences_an_infinite_term(head, implementation):
    def total(kernel):
        logits = head(H[:2], kernel, bias=np.float32([0, 0, -np.inf]))
        options = {"weights": np.float32([[1], [0]]), "implementation": implementation}
        labels = jaxloss.Positives([[0], [2]])
        return jaxloss.sigmoid_binary_cross_entropy(logits, labels, reduction="sum", **options)

    value, gradient = jax.jit(jax.value_and_grad(total))(W)
    terms, slopes = reference.sigmoid(wide(H @ W)[0, :2], np.array([1, 0]))
    assert_close(value, terms.sum())
    assert_close(gradient, np.outer(H[0], [*slopes, 0]), 1e-2)


@pytest.mark.parametrize("depth", [None, 40, 450], ids="depth-{}".format)
@pytest.mark.sampled(period=3)
def test_statistics_and_their_gradients(depth, implementation, request):
    if implementation == "xla" and depth == 450:
        request.getfixturevalue("small_blocks")
    layer, labels, options = Case("integer", (9, depth or 40, 290), ("where", "weights")).draw()
    layer["kernel"][:, 200] = layer["kernel"][:, 70]  # Ties go to the first class.
    logits, chain = reference.layer_logits(**jax.tree.map(wide, layer))
    values, slopes = reference.statistics(logits, labels)
    keep, shares = options["where"], {"log_prob": 2.0, "logsumexp": -0.5, "entropy": 3.0}

    def total(layer):
        given = LinearLogits(**layer) if depth else layer
        more = {"statistics": STATISTICS, "z_loss": 0.1, "implementation": implementation}
        _, found = integer(given, labels, reduction="mean", **options, **more)
        return sum(share * found[name].sum() for name, share in shares.items()), found

    gradients, found = jax.jit(jax.grad(total, has_aux=True))(
        layer if depth else np.float32(logits)
    )
    assert found["prediction"].dtype == np.int32
    for name in STATISTICS:
        assert_close(found[name], np.where(keep, values[name], 0))
    expected = keep[:, None] * sum(share * slopes[name] for name, share in shares.items())
    if depth:
        assert_gradients_close(gradients, chain(expected), layer)
    else:
        assert_close(gradients, expected)


@pytest.mark.parametrize(
    "linear", [("logits",), ("target_logits",), ("logits", "target_logits")], ids="+".join
)
def test_distillation_takes_a_layer_on_either_side(linear, implementation):
    names = {"logits": 8, "target_logits": 12}
    layers = {
        name: Case("integer", (6, depth, 301), ("bias",)).draw()[0] for name, depth in names.items()
    }
    dense = {k: reference.layer_logits(**jax.tree.map(wide, v)) for k, v in layers.items()}

    def mean(layers):
        sides = {
            k: LinearLogits(**layers[k]) if k in linear else np.float32(dense[k][0]) for k in names
        }
        options = {"temperature": 2.0, "reduction": "mean", "implementation": implementation}
        return jaxloss.softmax_kl_divergence(**sides, **options)

    value, gradients = jax.jit(jax.value_and_grad(mean))(layers)
    student, teacher = (dense[name][0] for name in names)
    terms, slopes = reference.softmax_kl(student, teacher, 2.0)
    slopes = {"logits": slopes, "target_logits": reference.softmax_kl_target(student, teacher, 2.0)}
    assert_close(value, terms.mean())
    for name in linear:
        assert_gradients_close(gradients[name], dense[name][1](slopes[name] / 6), layers[name])


@dataclasses.dataclass
class Distillation:
    # Examples, the two depths, and classes.
    shape: tuple
    moving: str
    # Among the layers' parts, "where", "padded", "small_blocks", and the distortions in `draw`.
    extras: tuple = ()
    temperature: float = 1.0
    gpu_only: bool = False

    def __str__(self):
        return "-".join(["x".join(map(str, self.shape)), self.moving, *self.extras])

    def draw(self):
        examples, *depths, classes = self.shape
        student, teacher = (
            Case("integer", (examples, depth, classes), self.extras).draw()[0] for depth in depths
        )
        if "close" in self.extras:
            teacher["bias"] = student["bias"] + np.float32(4e-3 * np.cos(np.arange(classes)))
        if "far" in self.extras:  # The student's probabilities underflow.
            student["bias"][::3] -= 200
        if "shorter" in self.extras:  # Whole groups of classes are the student's alone.
            teacher["bias"][100:] = -np.inf
        return {"logits": student, "target_logits": teacher}


@pytest.mark.parametrize(
    "case",
    [
        Distillation((1, 3, 5, 7), "logits"),
        Distillation((70, 100, 130, 333), "logits", ("bias", "scale", "softcap", "where"), 2.0),
        Distillation((600, 8, 9, 130), "logits", ("where", "small_blocks")),
        Distillation((9, 64, 20, 333), "target_logits", ("bias", "softcap", "padded"), 0.5),
        Distillation((9, 64, 64, 384), "logits", ("bias", "close")),
        Distillation((9, 20, 30, 300), "logits", ("bias", "far", "shorter")),
        Distillation((9, 20, 30, 300), "target_logits", ("bias", "far", "shorter")),
        Distillation((3001, 768, 1100, 20011), "logits", ("where",), 2.0, gpu_only=True),
        Distillation((2048, 128, 512, 8192), "target_logits", gpu_only=True),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_distillation_into_one_of_two_layers(case, path, implementation, request):
    if case.gpu_only and not path.startswith("gpu"):
        pytest.skip("sized for a GPU")
    if "small_blocks" in case.extras:
        request.getfixturevalue("small_blocks")
    layers, (examples, *_, classes) = case.draw(), case.shape
    cap = 3.0 if "softcap" in case.extras else None
    kept = np.arange(examples) % 3 != 1 if "where" in case.extras else np.ones(examples, bool)
    real = np.arange(classes) < (120 if "padded" in case.extras else classes)
    where = real[None] if "padded" in case.extras else kept if "where" in case.extras else None
    weights = np.linspace(0.5, 2, examples, dtype=np.float32)

    def total(matrices, weights):
        chosen = layers | {case.moving: layers[case.moving] | matrices}
        sides = {name: LinearLogits(**layer, softcap=cap) for name, layer in chosen.items()}
        options = {"temperature": case.temperature, "where": where, "weights": weights}
        return jaxloss.softmax_kl_divergence(
            **sides, **options, reduction="sum", implementation=implementation
        )

    matrices = {name: layers[case.moving][name] for name in ("features", "kernel")}
    value, (gradients, of_weights) = jax.jit(jax.value_and_grad(total, (0, 1)))(matrices, weights)

    dense = {
        name: reference.layer_logits(**jax.tree.map(wide, layer), softcap=cap)
        for name, layer in layers.items()
    }
    finite = (np.where(real & np.isfinite(logits), logits, -1e4) for logits, _ in dense.values())
    arguments = *finite, case.temperature
    terms, slopes = reference.softmax_kl(*arguments)
    slopes = slopes if case.moving == "logits" else reference.softmax_kl_target(*arguments)
    tolerance = 2e-2 if "close" in case.extras else 2e-5  # Those terms are near 4e-6.
    assert_close(of_weights, kept * terms, tolerance)
    assert_close(value, (kept * weights) @ terms, tolerance)
    expected = dense[case.moving][1]((kept * weights)[:, None] * slopes)
    assert_gradients_close(gradients, expected, matrices)


@pytest.mark.parametrize(
    ("student", "teacher", "term", "slope"),
    [
        pytest.param({0: np.inf, 1: np.inf, 200: np.inf}, {0: np.inf}, np.log(3), 1 / 3, id="inf"),
        pytest.param({200: -np.inf}, {200: 1e3}, np.inf, -1, id="missed"),
        pytest.param({200: -1e30}, {200: -1e30}, 0, 0, id="padded"),
        pytest.param({}, {200: np.nan}, np.nan, np.nan, id="nan"),
    ],
)
def test_extreme_distillation_under_vmap(student, teacher, term, slope, path, implementation):
    """`slope` is that of class 200. The second example is masked, and holds NaN."""
    if path == "interpreted" and np.isnan(term):
        pytest.skip("a CPU's maximum over a large tile drops NaN, unlike a GPU's")
    features, kernel = np.array([[0], [np.nan]], BF16), (np.arange(256) == 200)[None].astype(BF16)
    biases = [np.float32([side.get(i, 0) for i in range(256)]) for side in (student, teacher)]

    def total(moving, temperature):
        sides = map(lambda h, bias: LinearLogits(h, kernel, bias=bias), (moving, features), biases)
        options = {"where": np.array([True, False]), "implementation": implementation}
        return jaxloss.softmax_kl_divergence(*sides, temperature=temperature, **options).sum()

    step = jax.vmap(jax.value_and_grad(total), (None, 0))
    values, gradients = jax.jit(step)(features, np.float32([1, 2]))
    np.testing.assert_allclose(values, [term, term], 1e-5, 1e-6)
    np.testing.assert_allclose(wide(gradients)[..., 0], [[slope, 0], [slope / 2, 0]], 1e-2, 1e-6)


def compiled(function, tokens, depth=16, classes=4096):
    types = (
        jax.ShapeDtypeStruct((tokens, depth), np.float32),
        jax.ShapeDtypeStruct((depth, classes), np.float32),
    )
    return jax.jit(function).lower(*types, jax.ShapeDtypeStruct((tokens,), np.int32)).compile()


def mean(features, kernel, labels, **options):
    return integer(LinearLogits(features, kernel), labels, reduction="mean", **options)


@on_cpu
@pytest.mark.parametrize(
    ("function", "matmuls"),
    [
        pytest.param(mean, 1, id="value"),
        pytest.param(jax.value_and_grad(mean), 2, id="frozen"),
        pytest.param(jax.value_and_grad(mean, (0, 1)), 3, id="both"),
        pytest.param(
            jax.grad(partial(mean, statistics=STATISTICS), (0, 1), has_aux=True), 3, id="logged"
        ),
    ],
)
def test_only_the_matmuls_that_are_needed_run(function, matmuls):
    assert compiled(function, 64, classes=300).as_text().count(" dot(") == matmuls


@on_cpu
@pytest.mark.parametrize("spelling", ["batch", "vmap"])
@pytest.mark.slow
def test_memory_does_not_grow_with_the_tokens(spelling):
    def per_token(features, kernel, labels):
        return jax.vmap(mean, (0, None, 0))(features, kernel, labels).mean()

    step = jax.value_and_grad(mean if spelling == "batch" else per_token, (0, 1))
    small, large = (compiled(step, n).memory_analysis().temp_size_in_bytes for n in (2**15, 2**17))
    assert large < 1.2 * small


def test_a_layer_for_each_element_of_a_vmap(implementation):
    layer, labels, _ = Case("integer", (6, 8, 40)).draw()
    kernels = np.stack([layer["kernel"], -layer["kernel"], layer["kernel"][::-1]])
    step = jax.value_and_grad(partial(mean, layer["features"], implementation=implementation))
    values, gradients = jax.jit(jax.vmap(step, (0, None)))(kernels, labels)
    for kernel, value, gradient in zip(kernels, values, gradients, strict=True):
        logits, chain = reference.layer_logits(wide(layer["features"]), wide(kernel))
        terms, slopes = reference.softmax_integer(logits, labels)
        assert_close(value, terms.mean())
        assert_gradients_close({"kernel": gradient}, chain(slopes / 6), layer)


@pytest.mark.parametrize("path", ["interpreted"], indirect=True)
@pytest.mark.parametrize(
    ("depth", "name", "capability"),
    [
        (64, "log_prob", (9, 0)),
        pytest.param(384, "entropy", (9, 0), marks=pytest.mark.slow),
        (40, "entropy", (8, 0)),
    ],
)
def test_each_tensor_core_engine_in_the_interpreter(
    depth, name, capability, implementation, pretend_gpu
):
    """The slow tests take them through all their cases."""
    pretend_gpu(multiprocessors=2, capability=capability)
    layer, labels, _ = Case("integer", (9, depth, 320), ("scale",)).draw()

    def total(matrices):
        options = {"statistics": (name,), "reduction": "sum", "implementation": implementation}
        logits = LinearLogits(**layer | matrices)
        return jaxloss.token_loss(lambda stats: 2 * stats[name], logits, labels, **options)[0]

    matrices = {name: layer[name] for name in ("features", "kernel")}
    value, gradients = jax.jit(jax.value_and_grad(total))(matrices)
    logits, chain = reference.layer_logits(**jax.tree.map(wide, layer))
    values, slopes = reference.statistics(logits, labels)
    assert_close(value, 2 * values[name].sum())
    assert_gradients_close(gradients, chain(2 * slopes[name]), layer)
