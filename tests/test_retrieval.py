"""`exclude`, `class_ids`, `margin`, the rank and `top_k`, against NumPy float64."""

import contextlib
import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from catalogue import assert_close, wide
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
from scipy.special import logsumexp, softmax

import jaxloss
from jaxloss import LinearLogits

BF16 = jnp.bfloat16
integer = jaxloss.softmax_cross_entropy_with_integer_labels


@dataclasses.dataclass
class Batch:
    features: np.ndarray
    kernel: np.ndarray
    labels: np.ndarray
    exclude: np.ndarray
    class_ids: np.ndarray
    margin: np.ndarray

    @property
    def logits(self):
        return wide(self.features) @ wide(self.kernel)

    def hidden(self, names):
        classes, labels = np.arange(self.kernel.shape[1]), self.labels[:, None]
        hidden = np.zeros(self.logits.shape, bool)
        if "exclude" in names:
            hidden |= (self.exclude[..., None] == classes).any(1)
        if "class_ids" in names:
            hidden |= self.class_ids == self.class_ids[labels]
        return hidden & (classes != labels)

    def options(self, names):
        return {name: getattr(self, name) for name in names}


def draw(examples=8, depth=6, classes=200, slots=4, dtype=BF16):
    """Each example excludes its best class and its label, and the first one's label has twins."""
    rng = np.random.default_rng(23)
    features = (rng.standard_normal((examples, depth)) / depth**0.5).astype(dtype)
    kernel = (3 * rng.standard_normal((depth, classes))).astype(dtype)
    labels, class_ids = rng.integers(classes, size=examples), 3 * np.arange(classes) - 50
    twins = (labels[0] + np.array([1, 67, 130])) % classes
    kernel[:, twins], class_ids[twins[:2]] = kernel[:, labels[:1]], class_ids[labels[0]]
    exclude = rng.integers(-1, classes, (examples, slots))
    exclude[:, 0], exclude[:, 1] = (wide(features) @ wide(kernel)).argmax(1), labels
    exclude[::2, 2] = exclude[::2, 0]
    exclude[1::2, 2] = -1
    return Batch(
        features, kernel, labels, exclude, class_ids, np.float32(rng.uniform(-1, 4, examples))
    )


def definition(batch, names, smoothing=0.0):
    """The terms, and their slopes in the logits and in the margin."""
    hidden, is_label = (
        batch.hidden(names),
        np.arange(batch.kernel.shape[1]) == batch.labels[:, None],
    )
    logits = batch.logits - ("margin" in names) * wide(batch.margin)[:, None] * is_label
    target = (1 - smoothing) * is_label + smoothing * ~hidden / (~hidden).sum(1, keepdims=True)
    visible = np.where(hidden, -np.inf, logits)
    slopes = softmax(visible, 1) - target
    return logsumexp(visible, 1) - (target * logits).sum(1), slopes, -slopes[is_label]


def ranks(batch, names):
    own = np.take_along_axis(batch.logits, batch.labels[:, None], 1)
    return ((batch.logits >= own - 1e-12) & ~batch.hidden(names)).sum(1) - 1


def check_loss(batch, names, layer=LinearLogits, tolerance=6e-3, **options):
    weights = np.linspace(0.5, 2, len(batch.labels), dtype=np.float32)

    def total(features, kernel, margin):
        given = batch.options(names) | ({"margin": margin} if "margin" in names else {})
        terms = integer(layer(features, kernel), batch.labels, **given, **options)
        return terms @ weights, terms

    step = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))
    gradients, terms = step(batch.features, batch.kernel, batch.margin)
    right, slopes, of_margin = definition(batch, names, options.get("label_smoothing", 0))
    slopes = weights[:, None] * slopes
    assert_close(terms, right, 2e-5 if batch.kernel.dtype == BF16 else max(tolerance, 2e-5))
    exact = slopes @ wide(batch.kernel).T, wide(batch.features).T @ slopes
    for found, expected in zip(gradients, exact, strict=False):
        assert np.linalg.norm(wide(found) - expected) < tolerance * np.linalg.norm(expected)
    assert_close(gradients[2], ("margin" in names) * weights * of_margin, max(tolerance, 2e-5))


def as_array(features, kernel):
    return features.astype(np.float32) @ kernel.astype(np.float32)


ALL = ("exclude", "class_ids", "margin")


@pytest.mark.parametrize("names", [ALL, *((name,) for name in ALL)], ids="+".join)
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("layer", [as_array, LinearLogits], ids=["array", "layer"])
@pytest.mark.sampled
def test_loss_and_gradients(names, smoothing, layer, small_blocks):
    check_loss(draw(slots=20, dtype=np.float32), names, layer, 2e-5, label_smoothing=smoothing)


@pytest.mark.parametrize("depth", [6, 300], ids="depth-{}".format)
@pytest.mark.parametrize("dtype", [BF16, np.float32], ids=["bfloat16", "float32"])
def test_on_every_engine(depth, dtype, path, implementation, engine_on_a_gpu):
    batch = draw(*[(8, depth, 200), (700, depth, 5003, 64)][path.startswith("gpu")], dtype=dtype)
    with jax.default_matmul_precision("default"):
        check_loss(batch, ALL, implementation=implementation)
        _, found = integer(
            LinearLogits(batch.features, batch.kernel, scale=1.7, bias=0.3),
            batch.labels,
            statistics=("rank", "prediction"),
            implementation=implementation,
            **batch.options(ALL),
        )
    # Rounding may swap close scores.
    slack = 0 if path == "xla" else 3
    assert np.abs(found["rank"] - ranks(batch, ALL)).max() <= slack
    assert not batch.hidden(ALL)[np.arange(len(batch.labels)), found["prediction"]].any()


@pytest.mark.parametrize("depth", [6, 300], ids="depth-{}".format)
@pytest.mark.parametrize("dtype", [BF16, np.float32], ids=["bfloat16", "float32"])
def test_identical_columns_tie(depth, dtype, path, implementation):
    batch = draw(70, depth, 330, dtype=dtype)
    if path == "interpreted":  # Its matmul is NumPy's, which adds in an order for each column.
        batch.features, batch.kernel = np.round(32 * batch.features), np.round(batch.kernel)
        batch.features, batch.kernel = batch.features.astype(dtype), batch.kernel.astype(dtype)
    kernel, labels = np.tile(batch.kernel[:, :3], 110), batch.labels.copy()
    logits = LinearLogits(batch.features, kernel, scale=0.7, bias=np.tile([0.1, 0.2, 0.3], 110))
    labels[5] = -100
    options = {"statistics": ("rank",), "ignore_index": -100, "implementation": implementation}
    with jax.default_matmul_precision("default"):
        found = np.asarray(jax.jit(partial(integer, **options))(logits, labels)[1]["rank"])
    assert found.dtype == np.int32 and found[5] == 330
    assert set(np.delete(found, 5)) == {109, 219, 329}


def as_layer(logits):
    return LinearLogits(np.eye(len(logits), dtype=np.float32), np.float32(logits))


either_form = pytest.mark.parametrize("form", [np.float32, as_layer], ids=["array", "layer"])


@either_form
@pytest.mark.parametrize(
    ("logits", "options", "gap"),
    [
        ([0, -40, 500], {"exclude": [[2]]}, -40),
        ([0, -40, 500], {"class_ids": [2**40, 2**41, 2**40]}, -40),
        ([300, 0, -1e3], {"margin": 260}, -40),
        ([300, 0, -1e3], {"margin": 308.236}, 8.236),
        ([0, 150, -1e3], {"margin": -190}, -40),
    ],
)
@pytest.mark.sampled
def test_nothing_cancels(logits, options, gap, form, small_blocks):
    def term(logits, margin):
        return integer(logits, [0], **options | ({"margin": margin} if margin is not None else {}))[
            0
        ]

    margin = np.float32(options["margin"]) if "margin" in options else None
    value, (of_logits, of_margin) = jax.value_and_grad(term, (0, 1))(form([logits]), margin)
    slope = 1 / (1 + np.exp(-gap))
    np.testing.assert_allclose(value, np.logaddexp(0, gap), 1e-4)
    np.testing.assert_allclose(getattr(of_logits, "kernel", of_logits), [[-slope, slope, 0]], 1e-4)
    np.testing.assert_allclose(slope if margin is None else of_margin, slope, 1e-4)


@either_form
@pytest.mark.sampled(period=2)
def test_statistics_see_the_hidden_classes_but_not_the_margin(form, small_blocks):
    batch, names = draw(dtype=np.float32), ("log_prob", "entropy", "prediction", "rank")
    _, found = integer(form(batch.logits), batch.labels, statistics=names, **batch.options(ALL))
    values, _ = reference.statistics(np.where(batch.hidden(ALL), -1e4, batch.logits), batch.labels)
    for name in names[:3]:
        assert_close(found[name], values[name])
    np.testing.assert_array_equal(found["rank"], ranks(batch, ALL))


@either_form
def test_a_rank_is_never_a_false_hit(form):
    logits = np.float32([[3, 1, 2], [3, 1, 2], [3, 1, 2], [3, 1, 2], [0, 0, 0]])
    labels, exclude = np.array([0, -100, 3, 0, 0]), np.array([[-1], [-1], [-1], [7], [-1]])
    options = {"statistics": ("rank",), "ignore_index": -100}
    found = jax.jit(partial(integer, **options))(form(logits), labels, exclude=exclude)[1]
    assert found["rank"].tolist() == [0, 3, 3, 3, 2]
    assert integer(form([[3, np.nan, 2]]), [0], **options)[1]["rank"] == 3


def best(logits, k, hidden=False):
    order = np.lexsort((-logits, np.broadcast_to(hidden, logits.shape)))[:, :k]
    is_left = ~np.take_along_axis(np.broadcast_to(hidden, logits.shape), order, 1)
    values = np.where(is_left, np.take_along_axis(logits, order, 1), -np.inf)
    return values, np.where(is_left, order, -1)


@either_form
@pytest.mark.parametrize(("classes", "k"), [(40, 5), (700, 1), (9001, 2)])
def test_top_k_takes_the_first_of_equal_scores(classes, k, form, small_blocks):
    logits = np.random.default_rng(classes).integers(-200, 200, (6, classes)).astype(np.float32)
    logits[0, -1], logits[1] = 500, 0
    for found, expected in zip(jaxloss.top_k(form(logits), k), best(logits, k), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "path",
    [
        pytest.param("interpreted", marks=pytest.mark.slow),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
    indirect=True,
)
@pytest.mark.parametrize(("dtype", "k"), [(BF16, 3), (np.float32, 11)])
def test_top_k_on_the_tensor_cores(dtype, k, path, implementation):
    """Small integers make the scores exact, and many of them tie."""
    batch = draw(*[(8, 6, 500, 20), (700, 130, 50003, 64)][path == "gpu"], dtype=np.float32)
    batch.features, batch.kernel = np.round(8 * batch.features), np.round(batch.kernel)
    classes = np.arange(batch.kernel.shape[1])
    bias, where = np.where(classes % 7, classes % 3, -np.inf), (classes < 70) | (classes >= 200)
    batch.exclude[:, 3:9] = best(batch.logits + bias, 6)[1]
    batch.exclude[1], batch.features[1] = np.arange(batch.exclude.shape[1]), 0
    hidden = np.array([np.isin(classes, row) for row in batch.exclude]) | ~where
    logits = LinearLogits(batch.features.astype(dtype), batch.kernel.astype(dtype), bias=bias)
    options = {"exclude": batch.exclude, "where": where[None], "implementation": implementation}
    with jax.default_matmul_precision("default"):
        found = jaxloss.top_k(logits, k, **options)
    for result, expected in zip(found, best(batch.logits + bias, k, hidden), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("split", [("x", "y"), (None, "x")], ids=str)
@pytest.mark.slow
def test_a_large_top_k_takes_a_kernel_on_a_mesh_but_not_in_a_derivative(split, pretend_gpu):
    def values(features, kernel, exclude):
        return jaxloss.top_k(LinearLogits(features, kernel), 5, exclude=exclude)[0]

    def takes_a_kernel(function):
        lowered = jax.jit(function).trace(*types).lower(lowering_platforms=("cuda",))
        return "jaxloss_logits" in lowered.as_text()

    mesh, (rows, classes) = jax.make_mesh((4, 2), ("x", "y"), devices=jax.devices("cpu")), split
    types = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))
        for shape, dtype, spec in [
            ((4096, 128), BF16, P(rows)),
            ((128, 10**6), BF16, P(None, classes)),
            ((4096, 3), np.int32, P(rows)),
        ]
    ]
    with jax.set_mesh(mesh):
        assert takes_a_kernel(values)
        assert not takes_a_kernel(jax.value_and_grad(lambda *arrays: values(*arrays).sum()))


def test_top_k_has_empty_slots_where_no_class_is_left():
    logits = np.float32([[-np.inf, 2, -np.inf, 1], [4, 3, 2, 1], [np.nan] * 4])
    where = np.array([[0, 1, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0]])
    values, indices = jaxloss.top_k(logits, 5, exclude=[[3, -1], [0, 0], [-1, -1]], where=where)
    assert indices.tolist() == [[1, 2, -1, -1, -1], [1, 2, 3, -1, -1], [-1] * 5]
    np.testing.assert_array_equal(
        values, [[2] + [-np.inf] * 4, [3, 2, 1] + [-np.inf] * 2, [-np.inf] * 5]
    )


def test_top_values_have_gradients(path):
    batch = draw(dtype=np.float32)
    hidden = (batch.exclude[..., None] == np.arange(200)).any(1)

    def total(features):
        values, _ = jaxloss.top_k(LinearLogits(features, batch.kernel), 3, exclude=batch.exclude)
        return (values @ np.float32([1, 2, 3])).sum()

    columns = wide(batch.kernel).T[best(batch.logits.round(9), 3, hidden)[1]]
    assert_close(
        jax.jit(jax.grad(total))(batch.features), np.einsum("k,nkd->nd", [1, 2, 3], columns)
    )


@pytest.mark.parametrize("split", [("x", None), (None, "x"), ("x", "y")], ids=str)
@pytest.mark.parametrize("mode", ["explicit", "auto", "manual", "vmap"])
@pytest.mark.parametrize("layer", [as_array, LinearLogits], ids=["array", "layer"])
@pytest.mark.sampled
@pytest.mark.slow
def test_on_a_mesh(layer, mode, split, small_blocks):
    batch, (rows, classes) = draw(dtype=np.float32), split
    kind = AxisType.Auto if mode == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((4, 2), ("x", "y"), (kind, kind), devices=jax.devices("cpu"))
    specs = P(rows), P(None, classes), P(rows), P(rows), P(classes), P(rows)
    axis_name = classes if mode == "manual" else None

    def results(features, kernel, labels, exclude, class_ids, margin):
        logits, options = layer(features, kernel), {"exclude": exclude, "axis_name": axis_name}
        more = {"class_ids": class_ids, "margin": margin, "statistics": ("rank",)}
        terms, found = integer(logits, labels, **options, **more)
        return terms, found["rank"], *jaxloss.top_k(logits, 3, **options)

    function = results
    if mode == "manual":
        function = jax.shard_map(results, in_specs=specs, out_specs=P(rows))
    elif mode == "vmap":
        function = jax.vmap(results, (0, None, 0, 0, None, 0))
    arrays = dataclasses.astuple(batch)
    with contextlib.nullcontext() if mode == "vmap" else jax.set_mesh(mesh):
        if mode != "vmap":
            arrays = [
                jax.device_put(a, NamedSharding(mesh, s))
                for a, s in zip(arrays, specs, strict=True)
            ]
        terms, rank, values, indices = jax.jit(function)(*arrays)
        gradient = jax.jit(jax.grad(lambda *a: function(*a)[0].sum(), (1, 5)))(*arrays)
    right, slopes, of_margin = definition(batch, ALL)
    assert_close(terms, right)
    assert_close(gradient[0], wide(batch.features).T @ slopes)
    assert_close(gradient[1], of_margin)
    np.testing.assert_array_equal(rank, ranks(batch, ALL))
    expected = best(batch.logits.round(9), 3, (batch.exclude[..., None] == np.arange(200)).any(1))
    assert_close(values, expected[0])
    np.testing.assert_array_equal(indices, expected[1])


@pytest.mark.slow
def test_second_derivatives(x64):
    batch = draw(3, 2, 140, dtype=np.float64)

    def total(features, margin):
        options = batch.options(ALL) | {"margin": margin, "reduction": "sum"}
        return integer(LinearLogits(features, batch.kernel), batch.labels, **options)

    check_grads(jax.jit(total), (batch.features, wide(batch.margin)), order=2)


def test_ids_of_64_bits_stay_apart(x64):
    ids = jnp.array([2**32, 0, 2**32, 2**33], jnp.int64)
    assert_close(jax.jit(integer)(np.zeros(4, np.float32), 0, class_ids=ids), np.log(3))


Z = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("exclude must be class indices in .0, 3", lambda: integer(Z, [0, 1], exclude=[[3], [0]])),
        (r"exclude must be integers of shape \(2, K\)", lambda: integer(Z, [0, 1], exclude=[1, 2])),
        ("classes on the last axis", lambda: integer(Z, [0] * 3, axis=0, exclude=[[1], [1]])),
        ("class_ids must be integers", lambda: integer(Z, [0, 1], class_ids=[0.5, 1, 2])),
        ("class_ids must have one value for each", lambda: integer(Z, [0, 1], class_ids=[0, 1])),
        ("margin must be finite", lambda: integer(Z, [0, 1], margin=np.inf)),
        ("k must be at least 1", lambda: jaxloss.top_k(Z, 0)),
        ("k must be a static int", lambda: jax.jit(jaxloss.top_k)(Z, 2)),
        (
            "ids must have one value for each pair",
            lambda: jaxloss.clip_loss(Z, Z, scale=1, ids=[1]),
        ),
        ("where must be boolean", lambda: jaxloss.clip_loss(Z, Z, scale=1, where=[1, 0.5])),
    ],
)
def test_bad_input_names_its_cause(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def pairs_by_definition(name, images, texts, keep, ids):
    return reference.pairs(name, 3 * images @ texts.T - (name == "siglip"), keep, ids)


@pytest.mark.parametrize("name", ["clip", "siglip"])
@pytest.mark.parametrize(
    ("mode", "path"),
    [
        *((mode, "xla") for mode in ("one device", "one id", "manual", "explicit")),
        pytest.param("one device", "interpreted", marks=pytest.mark.slow),
        pytest.param("one device", "gpu", marks=pytest.mark.gpu),
    ],
    indirect=["path"],
)
@pytest.mark.sampled
def test_pairs_with_padding_and_duplicates(name, mode, implementation):
    rng, dtype = np.random.default_rng(5), np.float32 if implementation == "xla" else BF16
    images, texts, direction = (rng.standard_normal((3, 8, 4)) / 2).astype(dtype)
    keep, ids = np.arange(8) % 4 != 1, np.array([7, 7, -3, 9, 7, 0, -3, 2]) * (mode != "one id")
    junk = [np.where(keep[:, None], x, dtype(np.nan)) for x in (images, texts)]
    options = {"scale": 3.0, "implementation": implementation} | (
        {} if name == "clip" else {"bias": -1.0}
    )

    def loss(images, texts, where, ids):
        named = options | {"axis_name": "x" if mode == "manual" else None}
        return getattr(jaxloss, f"{name}_loss")(images, texts, where=where, ids=ids, **named)

    arrays, context = (*junk, keep, ids), contextlib.nullcontext()
    if mode in ("manual", "explicit"):
        mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu")[:4])
        arrays, context = jax.device_put(arrays, NamedSharding(mesh, P("x"))), jax.set_mesh(mesh)
    function = jax.shard_map(loss, in_specs=P("x"), out_specs=P()) if mode == "manual" else loss
    with context:
        value, gradients = jax.jit(jax.value_and_grad(function, (0, 1)))(*arrays)
    images, texts, direction = wide(images), wide(texts), 1e-6 * wide(direction)
    expected = partial(pairs_by_definition, name, keep=keep, ids=ids)
    np.testing.assert_allclose(value, expected(images, texts), 2e-5, 1e-7)
    for gradient, (a, b) in zip(gradients, [(direction, 0), (0, direction)], strict=True):
        change = (expected(images + a, texts + b) - expected(images - a, texts - b)) / 2
        np.testing.assert_array_equal(wide(gradient)[~keep], 0)
        tolerance = 1e-4 if dtype == np.float32 else 3e-2
        np.testing.assert_allclose((wide(gradient) * direction).sum(), change, tolerance, 1e-12)
