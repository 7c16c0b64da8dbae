"""`token_loss`, `log_probs` and the block that is kept, row by row against NumPy float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from catalogue import assert_close, wide
from scipy.special import log_softmax, softmax

import jaxloss
from jaxloss import LinearLogits, SparseLabels
from jaxloss import softmax_cross_entropy_with_integer_labels as integer
from jaxloss._backends.head import plan

BF16, FLOATS = jnp.bfloat16, ("log_prob", "logsumexp", "entropy")
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads a CPU's program")


def draw(examples, depth, classes, **parts):
    rng = np.random.default_rng(4)
    layer = {
        "features": (rng.standard_normal((examples, depth)) / depth**0.5).astype(BF16),
        "kernel": (2 * rng.standard_normal((depth, classes))).astype(BF16),
    }
    labels = rng.integers(classes, size=examples)
    return layer | parts, np.where(np.arange(examples) % 4 == 1, -100, labels)


def assert_rows_close(found, expected, tolerance=1.5e-2):
    """Each row on its own, so that a large one cannot hide a small one."""
    errors = np.linalg.norm(wide(found) - expected, axis=-1)
    assert (errors <= tolerance * np.linalg.norm(expected, axis=-1)).all(), errors


def assert_layer_close(found, expected):
    assert_rows_close(found["features"], expected["features"])
    assert_rows_close(found["kernel"].T, expected["kernel"].T, 3e-2)


@pytest.fixture
def keeps_blocks(small_blocks, monkeypatch):
    """Two blocks and a bit on the tensor cores, and more on XLA."""
    monkeypatch.setattr(plan, "NARROW_DEPTH", 0)
    monkeypatch.setattr(plan, "share", lambda problem, fraction: int(2**17 * fraction))


@pytest.mark.parametrize(
    ("reduction", "cap"), [("mean", None), ("none", None), ("none", 3.0)], ids=str
)
@pytest.mark.sampled
def test_an_objective_with_a_learnt_bonus(reduction, cap, implementation, keeps_blocks):
    layer, labels = draw(530, 200, 150)
    keep, rng = labels >= 0, np.random.default_rng(5)
    old, advantage = np.where(
        keep, np.float32(rng.normal([[-5], [0]], 1, (2, 530))), np.float32("nan")
    )

    def total(layer, old, bonus):
        def objective(stats, old, advantage):
            gain = advantage * jnp.tanh(stats["log_prob"] - old)
            return bonus[0] * stats["logsumexp"] ** 2 - gain - bonus[1] * stats["entropy"]

        options = {"statistics": FLOATS, "reduction": reduction, "implementation": implementation}
        logits = LinearLogits(**layer, softcap=cap)
        loss, stats = jaxloss.token_loss(
            objective, logits, labels, old, advantage, ignore_index=-100, **options
        )
        return loss.sum() / (float(keep.sum()) if reduction == "none" else 1), stats

    bonus = np.float32([0.01, 0.5])
    step = jax.jit(jax.value_and_grad(total, (0, 1, 2), has_aux=True))
    (value, stats), (of_layer, of_old, of_bonus) = step(layer, old, bonus)

    logits, chain = reference.layer_logits(**jax.tree.map(wide, layer), softcap=cap)
    exact, slopes = reference.statistics(logits, labels.clip(0))
    old, advantage, share = np.nan_to_num(old), np.nan_to_num(advantage), keep / keep.sum()
    gain, squares = np.tanh(exact["log_prob"] - old), exact["logsumexp"] ** 2
    of_gain = advantage * (1 - gain**2)
    assert_close(value, share @ (0.01 * squares - advantage * gain - 0.5 * exact["entropy"]))
    for name in FLOATS:
        assert_close(stats[name], keep * exact[name])
    assert_close(of_old, share * of_gain, 1e-4)
    assert_close(of_bonus, [share @ squares, -share @ exact["entropy"]])
    factors = {"log_prob": -of_gain, "logsumexp": 0.02 * exact["logsumexp"], "entropy": -0.5}
    assert_layer_close(
        of_layer, chain(sum((share * factors[k])[:, None] * slopes[k] for k in FLOATS))
    )


def test_an_objective_on_arrays_takes_integers_weights_and_a_mask():
    logits, labels = np.float32([[[2, 0, -1], [0, 1, 3], [np.nan] * 3]]), [[0, 1, 2]]

    def objective(stats, label, is_hard):
        return jnp.where(is_hard & (stats["prediction"] != label), -stats["log_prob"], 0.25)

    options = {"statistics": ("log_prob", "prediction"), "where": [[1, 1, 0]], "weights": [[2]]}
    loss, stats = jaxloss.token_loss(objective, logits, labels, labels, True, **options)
    assert_close(loss, [[0.5, -2 * log_softmax([0, 1, 3])[1], 0]])
    assert stats["prediction"].tolist() == [[0, 2, 0]]


def test_a_repeated_eager_call_compiles_nothing(caplog):
    table = jnp.arange(3.0)

    def objective(stats, kind):
        return table[kind] * stats["log_prob"]

    jaxloss.token_loss(objective, np.zeros((2, 4)), [0, 1], [1, 2])
    with jax.log_compiles():
        loss, _ = jaxloss.token_loss(objective, np.ones((2, 4)), [0, 1], [2, 0])
    assert "Compiling" not in caplog.text
    assert_close(loss, [-2 * np.log(4), 0])


@pytest.mark.parametrize("cap", [None, 60.0])
@pytest.mark.sampled(period=2)
def test_confident_tokens_keep_their_small_gradients(cap, implementation, keeps_blocks):
    """The first token is sure of its label, the next two of another class. Under the cap, the
    last class's exponential underflows."""
    logits = np.float32(
        [[12.25, 0, -1, -96], [12.25, 0, -1, -96], [0, -1, 44, -96], [1, 0, 2, -96]]
    )
    labels, kernel = np.array([0, 1, 1, 2]), logits.astype(BF16)
    capped, chain = reference.layer_logits(np.eye(4), wide(logits), softcap=cap)
    slopes = reference.statistics(capped, labels)[1]
    slopes["smoothed"] = reference.softmax_integer(capped, labels, label_smoothing=0.1)[1]

    def total(kernel, name):
        layer = LinearLogits(jnp.eye(4, dtype=BF16), kernel, softcap=cap)
        options = {"label_smoothing": 0.1} if name == "smoothed" else {"statistics": (name,)}
        found = integer(layer, labels, **options, implementation=implementation)
        return (found if name == "smoothed" else found[1][name]).sum()

    for name in ("log_prob", "entropy", "smoothed"):
        found = jax.jit(jax.grad(partial(total, name=name)))(kernel)
        np.testing.assert_allclose(
            wide(found), chain(slopes[name])["kernel"], 2e-2, 1e-30, err_msg=name
        )


def test_a_far_label_leaves_a_confident_one_exact(implementation, keeps_blocks):
    """The far one sends its block through a second sweep."""
    layer, _ = draw(9, 200, 150, bias=np.float32(np.eye(150)[7] * 40 - np.eye(150)[8] * 40))
    labels = np.array([7] * 8 + [8])
    logits = reference.layer_logits(**jax.tree.map(wide, layer))[0]
    gaps = np.delete(logits, 7, 1) - logits[:, 7:8]
    terms = integer(LinearLogits(**layer), labels, implementation=implementation)
    np.testing.assert_allclose(terms[:8], np.exp(gaps[:8]).sum(1), 1e-4)
    assert_close(terms[8], logits[8, 7] - logits[8, 8])


INDICES = np.array([[3, 149, 3, -1], [-1, -1, -1, -1], [0, 7, 148, 60]] * 3)


@pytest.mark.parametrize("is_layer", [False, True])
def test_log_probs(is_layer, implementation, keeps_blocks):
    layer, _ = draw(9, 200, 150, bias=np.float32(30 * (np.arange(150) == 7)))
    logits, chain = reference.layer_logits(**jax.tree.map(wide, layer))
    where = np.arange(150)[None] != 60
    cotangent = np.float32(np.random.default_rng(6).standard_normal(INDICES.shape))
    cotangent[2] = 0, 1, 0, np.nan  # All on a confident class, and junk on a masked one.

    @jax.jit
    def both(given):
        def found(given):
            options = {"where": where, "implementation": implementation if is_layer else "xla"}
            return jaxloss.log_probs(
                LinearLogits(**given) if is_layer else given, INDICES, **options
            )

        values, pull_back = jax.vjp(found, given)
        return values, *pull_back(cotangent)

    values, gradients = both(layer if is_layer else np.float32(logits))
    logits = np.where(where, logits, -np.inf)
    p, counted = softmax(logits, -1), np.where((INDICES >= 0) & (INDICES != 60), wide(cotangent), 0)
    expected = np.take_along_axis(log_softmax(logits, -1), INDICES, -1)
    assert_close(values, np.where(INDICES >= 0, expected, 0))
    slopes = reference.spread(INDICES, counted, 150) - counted.sum(-1, keepdims=True) * p
    slopes[2, 7] = np.delete(p[2], 7).sum()
    np.testing.assert_allclose(values[2, 1], -slopes[2, 7], 1e-4)
    if is_layer:
        assert_layer_close(gradients, chain(slopes))
    else:
        assert_rows_close(gradients, slopes, 1e-4)


@pytest.mark.parametrize("cap", [None, 3.0])
def test_sparse_labels_with_smoothing_and_class_weights(cap, implementation, small_blocks):
    layer, _ = draw(9, 200, 150, scale=np.float32(1.5))
    rng = np.random.default_rng(7)
    values, weights = (np.float32(rng.uniform(0.1, 1, shape)) for shape in (INDICES.shape, 150))
    options = {"class_weights": weights, "label_smoothing": 0.2}

    def total(layer, values):
        logits, labels = LinearLogits(**layer, softcap=cap), SparseLabels(INDICES, values)
        more = {"reduction": "sum", "implementation": implementation}
        return jaxloss.softmax_cross_entropy(logits, labels, **options, **more)

    value, (of_layer, of_values) = jax.jit(jax.value_and_grad(total, (0, 1)))(layer, values)
    logits, chain = reference.layer_logits(**jax.tree.map(wide, layer), softcap=cap)
    terms, slopes = reference.softmax_dense(
        logits, reference.spread(INDICES, values, 150), **options
    )
    assert_close(value, terms.sum())
    assert_layer_close(of_layer, chain(slopes))
    assert_close(of_layer["scale"], chain(slopes)["scale"], 1e-2)
    each = np.take_along_axis(-0.8 * weights * log_softmax(logits, -1), INDICES, -1)
    assert_close(of_values, (INDICES >= 0) * each)


@pytest.mark.parametrize("around", ["eager", "scan", "checkpoint", "jacrev", "vmap", "hessian"])
@pytest.mark.sampled
def test_a_kept_block_under_other_transformations(around, keeps_blocks):
    layer, labels = draw(200, 3, 250)
    features, kernel = map(np.float32, layer.values())

    def squares(kernel):
        return (integer(LinearLogits(features, kernel), labels, ignore_index=-100) ** 2).sum()

    def exact(kernel):
        terms, slopes = reference.softmax_integer(wide(features) @ kernel, labels.clip(0))
        return features.T @ ((2 * terms * (labels >= 0))[:, None] * slopes)

    slope, expected = jax.grad(squares), exact(wide(kernel))
    if around == "hessian":
        expected = (exact(wide(kernel) * (1 + 1e-6)) - exact(wide(kernel) * (1 - 1e-6))) / 2e-6
    function = {
        "eager": slope,
        "scan": jax.grad(lambda k: jax.lax.map(squares, jnp.stack([k, k])).mean()),
        "checkpoint": jax.grad(jax.checkpoint(squares)),
        "jacrev": lambda k: jax.jacrev(lambda k: squares(k) * jnp.arange(2.0))(k)[1],
        "vmap": lambda k: jax.vmap(slope)(jnp.stack([-k, k]))[1],
        "hessian": lambda k: jax.jvp(slope, (k,), (k,))[1],
    }[around]
    assert_close((function if around == "eager" else jax.jit(function))(kernel), expected, 1e-4)


def entropy_bonus(stats):
    return stats["log_prob"] + stats["logsumexp"] + stats["entropy"]


def of_statistics(layer, labels, **options):
    loss, stats = integer(layer, labels, statistics=FLOATS, **options)
    return jnp.sin(loss + entropy_bonus(stats)).sum()


def of_an_objective(layer, labels):
    return jaxloss.token_loss(entropy_bonus, layer, labels, statistics=FLOATS, reduction="mean")[0]


@on_cpu
@pytest.mark.parametrize(
    ("loss", "moving", "matmuls"),
    [
        pytest.param(of_an_objective, (0, 1), 3, id="token_loss"),
        pytest.param(of_statistics, (0, 1), 3, id="kept"),
        pytest.param(of_statistics, 0, 2, id="kept-frozen"),
        pytest.param(partial(of_statistics, reduction="mean"), (0, 1), 4, id="scalar"),
        pytest.param(partial(of_statistics, reduction="mean"), 0, 3, id="scalar-frozen"),
    ],
)
def test_all_statistics_share_one_backward_pass(loss, moving, matmuls):
    step = jax.value_and_grad(lambda h, w, y: loss(LinearLogits(h, w), y), moving)
    shapes = [((512, 16), np.float32), ((16, 8192), np.float32), ((512,), np.int32)]
    text = jax.jit(step).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).as_text()
    # A sweep is written twice, and its second run has work only if a label is very unlikely.
    assert text.count("stablehlo.dot_general") - text.count("stablehlo.case") == matmuls


def test_log_probs_of_no_classes():
    assert jaxloss.log_probs(np.zeros((2, 3)), np.zeros((2, 0), int)).shape == (2, 0)


def test_log_probs_with_split_examples_and_classes(small_blocks):
    layer, _ = draw(9, 8, 152)
    features, kernel = np.float32(layer["features"][:8]), np.float32(layer["kernel"])
    mesh = jax.make_mesh((2, 4), ("data", "model"), devices=jax.devices("cpu"))

    def total(features, kernel):
        return (jaxloss.log_probs(LinearLogits(features, kernel), INDICES[:8]) ** 2).sum()

    with jax.set_mesh(mesh):
        split = jax.device_put((features, kernel), (jax.P("data"), jax.P(None, "model")))
        value, gradient = jax.jit(jax.value_and_grad(total, 1))(*split)
    log_p = log_softmax(wide(features) @ kernel, -1)
    listed = (INDICES[:8] >= 0) * np.take_along_axis(log_p, INDICES[:8], -1)
    slopes = reference.spread(INDICES[:8], listed, 152) - listed.sum(1)[:, None] * np.exp(log_p)
    assert_close(value, (listed**2).sum())
    assert_close(gradient, 2 * features.T @ slopes, 1e-4)


@pytest.mark.parametrize("mode", ["auto", "explicit", "manual", "manual, varying"])
@pytest.mark.sampled
def test_an_objective_on_a_mesh_closes_over_a_learnt_table(mode):
    layer, labels = draw(8, 4, 12)
    features, kernel = map(np.float32, layer.values())
    kind = jax.sharding.AxisType.Auto if mode == "auto" else jax.sharding.AxisType.Explicit
    mesh = jax.make_mesh((2, 4), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))

    def total(table, features, labels):
        table = jax.lax.pcast(table, "data", to="varying") if "varying" in mode else table

        def objective(stats, label):
            return jax.nn.softplus(table[label % 2] * stats["log_prob"])

        logits, options = LinearLogits(features, kernel), {"ignore_index": -100, "reduction": "sum"}
        loss, _ = jaxloss.token_loss(objective, logits, labels, labels, **options)
        return jax.lax.psum(loss, "data") if "manual" in mode else loss

    specs, table = (jax.P(), jax.P("data"), jax.P("data")), np.float32([0.5, -1])
    loss = jax.shard_map(total, in_specs=specs, out_specs=jax.P()) if "manual" in mode else total
    with jax.set_mesh(mesh):
        arrays = jax.device_put((table, features, labels), specs)
        value, (of_table, of_features) = jax.jit(jax.value_and_grad(loss, (0, 1)))(*arrays)
    nll, slopes = reference.softmax_integer(wide(features) @ kernel, labels.clip(0))
    factor, keep = table[labels % 2], labels >= 0
    slope = keep / (1 + np.exp(factor * nll))
    assert_close(value, keep @ np.logaddexp(0, -factor * nll))
    assert_close(of_table, np.bincount(labels % 2, -slope * nll))
    assert_close(of_features, -(slope * factor)[:, None] * slopes @ kernel.T)
