"""The temporaries of large steps on `LinearLogits`, which a CPU compiles but does not run."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss
from jaxloss import LinearLogits, Positives
from jaxloss import sigmoid_binary_cross_entropy as sigmoid
from jaxloss import softmax_cross_entropy_with_integer_labels as integer

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads a CPU's program")

MIB, SHAPE = 2**20, (8, 4096, 256, 131072)


def mean(h, w, y, _, **options):
    return integer(LinearLogits(h, w), y, reduction="mean", **options)


def class_mask(h, w, y, v):
    return mean(h, w, y, v, where=v * h[:, :1, :1] > 0)


def weighted_sigmoid(h, w, y, v, **options):
    return sigmoid(
        LinearLogits(h, w),
        Positives(y[..., None]),
        weights=v * h[:, :1, :1],
        reduction="mean",
        **options,
    )


def of_terms(h, w, y, _, **options):
    return jnp.exp(-integer(LinearLogits(h, w), y, **options)).mean()


def class_weighted(h, w, y, v, **options):
    return integer(
        LinearLogits(h, w), y, class_weights=v[0, 0], reduction="weighted_mean", **options
    )


def scaled_tokens(h, w, y, _):
    each = jax.vmap(lambda h, y: integer(LinearLogits(h, w, scale=h[0]), y))
    return each(h.reshape(-1, h.shape[-1]), y.ravel()).mean()


def positives(h, w, y, _):
    return jaxloss.linear_sigmoid_cross_entropy(h, w, Positives(y[..., None]))


def step(loss, moving=(0, 1)):
    return jax.value_and_grad(loss, moving)


def forward_mode(h, w, y, v):
    return jax.jvp(lambda h, w: mean(h, w, y, v), (h, w), (h, w))


def gradient_norm(*arrays):
    return sum((gradient**2).sum() for gradient in jax.grad(mean, (0, 1))(*arrays))


def eager_checks(h, w, y, v):
    """What an eager call compiles: the loss, and the search for invalid values."""
    from jaxloss._losses.sigmoid import SIGMOID
    from jaxloss._pipeline import arguments, loss

    named = {"logits": LinearLogits(h, w), "labels": Positives(y[..., None]), "pos_weight": v}
    return loss._jaxloss(
        *arguments.sort(SIGMOID, {"reduction": "mean"}, named | {"where": y[..., None] > 0})
    )


def case(name, function, shape=SHAPE, dtype=np.float32, limit=1280, bounds=1):
    return pytest.param(function, shape, dtype, limit * MIB, bounds, id=name)


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "limit", "bounds"),
    [
        case("class mask for each sequence", step(class_mask)),
        case("sigmoid with weights", step(weighted_sigmoid)),
        case("class_weights", step(class_weighted, (0, 1, 3))),
        case(
            "class_weights, smoothed", step(partial(class_weighted, label_smoothing=0.1), (0, 1, 3))
        ),
        case("eager checks", eager_checks),
        case("jvp", forward_mode),
        case("grad of grad", jax.grad(gradient_norm, (0, 1)), bounds=2),
        case("a scale for each token", step(scaled_tokens)),
        case("kept block", step(of_terms)),
        case("kept block, low limit", step(partial(of_terms, memory_limit=64 * MIB)), limit=64),
        case("kept block, bfloat16", step(of_terms), (1, 8192, 1024, 151936), jnp.bfloat16),
        case("a million classes", step(mean), (1, 8192, 1024, 1310720)),
        case("a million classes, bfloat16", step(mean), (1, 8192, 1024, 1310720), jnp.bfloat16),
        case("a million classes, frozen", step(mean, 0), (1, 8192, 1024, 1310720)),
        case("a chunk that is left over", step(positives), (1, 128, 768, 2812281)),
    ],
)
@pytest.mark.sampled
def test_within_the_bound(function, shape, dtype, limit, bounds, request):
    *examples, depth, classes = shape
    types = [
        ((*examples, depth), dtype),
        ((depth, classes), dtype),
        (examples, np.int32),
        ((1, 1, classes), dtype),
    ]
    compiled = jax.jit(function).lower(*(jax.ShapeDtypeStruct(*t) for t in types)).compile()
    kernel = 0 if "frozen" in request.node.name else classes
    bound = limit + 4 * depth * (kernel + 4 * np.prod(examples))
    assert compiled.memory_analysis().temp_size_in_bytes // MIB <= bounds * bound // MIB


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn, np.float32])
def test_a_frozen_kernel_is_neither_widened_nor_copied_for_an_adapter(dtype):
    def loss(h, a, b, w, s, y):
        logits = LinearLogits(h, w, scale=s) + LinearLogits(h @ a, b)
        return integer(logits, y, reduction="mean", memory_limit=128 * MIB)

    depth, classes = 4096, 131072
    shapes = (512, depth), (depth, 4), (4, classes), (depth, classes), (classes,), (512,)
    types = map(jax.ShapeDtypeStruct, shapes, [*[np.float32] * 3, dtype, np.float32, np.int32])
    compiled = jax.jit(step(loss, (0, 1, 2))).lower(*types).compile()
    assert compiled.memory_analysis().temp_size_in_bytes // MIB <= 128
