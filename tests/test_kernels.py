"""Awkward shapes: under XLA, in the kernels' interpreter or on a GPU, and lowered for CUDA."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from catalogue import BY_NAME, assert_close, assert_matches, value_and_gradient, wide
from scipy.special import log_softmax

import jaxloss

BF16, F32 = jnp.bfloat16, jnp.float32


@dataclasses.dataclass
class Case:
    loss: str
    shape: tuple
    dtype: type = F32
    # An option given as a tuple is the shape of a random array.
    options: dict = dataclasses.field(default_factory=dict)
    label_dtype: type | None = None
    # The interpreter cannot read another block's shared memory, and is slow on many blocks.
    gpu_only: bool = False

    def __str__(self):
        shape = "x".join(map(str, self.shape))
        return "-".join([self.loss, shape, self.dtype.dtype.name, *self.options])

    def draw(self):
        rng = np.random.default_rng(6)
        x, y = BY_NAME[self.loss].draw(self.shape, self.dtype)
        options = {"reduction": "mean"} | self.options
        for name, shape in options.items():
            if name == "where":
                options[name] = np.arange(np.prod(shape)).reshape(shape) % 3 != 1
            elif isinstance(shape, tuple) and name != "axis":
                options[name] = rng.uniform(0.5, 2, shape).astype(np.float32)
        return x, y if self.label_dtype is None else y.astype(self.label_dtype), options


CASES = [
    Case("sigmoid", ()),
    Case("sigmoid", (1,)),
    Case("sigmoid", (129, 3), options={"axis": -1, "pos_weight": (3,), "where": (129, 1)}),
    Case("sigmoid", (257,), BF16),
    Case("sigmoid", (1, 20011), BF16, label_dtype=jnp.int8),
    Case("sigmoid", (5, 1031), BF16, {"axis": -1, "pos_weight": (1031,), "weights": (5, 1)}),
    Case("sigmoid", (3, 2, 400), F32, {"axis": (1, 2), "where": (3, 1, 400), "weights": (1, 2, 1)}),
    Case("sigmoid", (3, 515), F32, {"axis": 0, "where": (3, 1)}),
    Case("bool_labels", (3, 4099), BF16, {"axis": -1, "where": (3, 4099), "weights": (3, 4099)}),
    Case("bool_labels", (2, 300), BF16, label_dtype=jnp.uint8),
    Case("bool_labels", (2, 320), F32, label_dtype=jnp.int16),
    Case("positives", (3, 9001), BF16, {"where": (3, 1)}),
    Case("focal_positives", (4, 10)),
    Case("focal_root", (2, 777), BF16),
    Case("integer", (3, 10)),
    Case("integer", (4, 1000), BF16, {"where": (4,), "weights": (4,)}),
    Case("integer_smooth_z", (3, 5003), BF16, {"class_weights": (5003,)}),
    Case("softmax", (3, 2049), F32, {"reduction": "none", "class_weights": (2049,)}),
    Case("softmax_smooth", (3, 1031), BF16, label_dtype=bool),
    Case("distillation", (3, 4111), BF16),
    Case("integer", (128, 1)),
    Case("integer", (515, 10), BF16, {"where": (515,), "weights": (515,)}),
    Case("integer_smooth_z", (3, 50, 21), F32, {"class_weights": (21,), "where": (3, 1)}),
    Case("softmax", (512, 32), F32, {"reduction": "none"}),
    Case("softmax_smooth", (131, 16), BF16, label_dtype=bool),
    Case("distillation", (259, 64), BF16, {"reduction": "none", "weights": (259,)}),
    Case("distillation", (130, 7), jnp.float16),
    Case("integer_smooth_z", (131, 171), BF16, {"where": (131,), "class_weights": (171,)}),
    Case("distillation", (129, 256), F32, {"reduction": "none"}),
    Case("sparse", (3, 5003), BF16, {"where": (3,)}),
    Case("sparse", (130, 9)),
    Case("js", (3, 2049), BF16),
    Case("softmax_focal", (3, 1000), BF16, {"class_weights": (1000,)}),
    Case("asymmetric", (2, 777), BF16),
    Case("integer", (100003, 365), BF16, {"where": (100003,)}, gpu_only=True),
    Case("js", (9, 151936), BF16, gpu_only=True),
    Case("sparse", (67, 50257), BF16, gpu_only=True),
    Case("integer", (100003, 150), BF16, {"where": (100003,)}, gpu_only=True),
    Case("distillation", (100003, 3), F32, gpu_only=True),
    Case("integer", (67, 21843), BF16, {"reduction": "none"}, gpu_only=True),
    Case("integer_smooth_z", (67, 50257), BF16, {"where": (67,)}, gpu_only=True),
    Case("integer", (9, 128256), F32, {"weights": (9,)}, gpu_only=True),
    Case("integer", (9, 262144), F32, gpu_only=True),
    Case("distillation", (67, 262147), F32, {"where": (67,)}, gpu_only=True),
    Case("softmax", (9, 50257), BF16, gpu_only=True),
    Case("distillation", (9, 151936), BF16, {"reduction": "none"}, gpu_only=True),
    Case("distillation", (9, 262144), BF16, gpu_only=True),
    Case("sigmoid", (131, 30011), BF16, {"axis": -1, "pos_weight": (30011,)}, gpu_only=True),
]

on_every_path = pytest.mark.parametrize(
    "path", ["xla", "interpreted", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


@on_every_path
@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.sampled
def test_awkward_shapes(case, path, implementation):
    if case.gpu_only and path != "gpu":
        pytest.skip("beyond the interpreter")
    x, y, options = case.draw()
    loss = BY_NAME[case.loss]
    of_formula = {name: options[name] for name in {"pos_weight", "class_weights"} & options.keys()}
    terms = loss.definition(wide(x), wide(y) if case.label_dtype is None else y * 1.0, **of_formula)
    expected = reference.reduced(
        *terms, **{k: v for k, v in options.items() if k not in of_formula}
    )
    assert_matches(loss.on(implementation), x, y, expected, **options)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.sampled
def test_lowers_for_cuda(case, pretend_gpu):
    x, y, options = case.draw()
    function = partial(BY_NAME[case.loss].on("mosaic_gpu"), **options)
    step = jax.jit(lambda x, y: value_and_gradient(function, x, y))
    assert "mosaic_gpu" in step.trace(x, y).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("slots", [0, 5, 40])
def test_positives_with_padding_repeats_and_both_ends(slots, implementation):
    rng = np.random.default_rng(7)
    x = rng.standard_normal((4, 2500)).astype(np.float32)
    indices = rng.integers(-1, 2500, (4, slots))
    indices[0], indices[1, :4] = -1, [2499, 0, 0, -1][:slots]
    expected = BY_NAME["positives"].expected(x, indices, "sum")
    assert_matches(BY_NAME["positives"].on(implementation), x, indices, expected, reduction="sum")


@pytest.mark.parametrize("slots", [0, 5, 40])
def test_sparse_labels_with_padding_repeats_and_both_ends(slots, implementation):
    rng = np.random.default_rng(7)
    x, values = np.float32(rng.standard_normal((4, 2500))), rng.random((4, slots), np.float32)
    indices = rng.integers(-1, 2500, (4, slots))
    indices[0], indices[1, :4] = -1, [2499, 0, 0, -1][:slots]
    terms, slopes = reference.softmax_dense(wide(x), reference.spread(indices, values, 2500))
    values[0] = np.nan

    def total(x, values):
        labels = jaxloss.SparseLabels(indices, values)
        return jaxloss.softmax_cross_entropy(
            x, labels, reduction="sum", implementation=implementation
        )

    value, gradients = jax.jit(jax.value_and_grad(total, (0, 1)))(x, values)
    assert_close(value, terms.sum())
    assert_close(gradients[0], slopes)
    surprises = -np.take_along_axis(log_softmax(wide(x), -1), indices, -1)
    assert_close(gradients[1], np.where(indices < 0, 0, surprises))


@on_every_path
@pytest.mark.parametrize("name", ["softmax_smooth", "integer", "distillation"])
@pytest.mark.sampled
def test_channels_first(name, path, implementation):
    loss = BY_NAME[name]
    x, y = loss.draw((3, 7, 11, 29), BF16)
    keep = np.random.default_rng(8).random((3, 1, 11)) < 0.7
    value, gradient = loss.expected(x, y, "none", where=keep)
    x, y = (np.moveaxis(array, -1, 1) if array.ndim == 4 else array for array in (x, y))
    expected = value, lambda cotangent: np.moveaxis(gradient(cotangent), -1, 1)
    assert_matches(loss.on(implementation), x, y, expected, axis=1, where=keep)


@pytest.mark.parametrize("name", ["softmax_smooth", "integer_smooth_z", "distillation"])
@pytest.mark.parametrize(("rows", "classes"), [(3, 290), (130, 5)])
def test_masked_classes_are_as_if_sliced_away(name, rows, classes, implementation):
    loss = BY_NAME[name]
    x, y = loss.draw((rows, classes))
    value, gradient = loss.expected(x, y, "mean", where=np.arange(rows) != 2)
    keep = (np.arange(classes + 11) < classes) & (np.arange(rows) != 2)[:, None]

    def pad(array, value):
        return np.pad(array, [(0, 0), (0, 11)], constant_values=value) if array.ndim == 2 else array

    found = value_and_gradient(
        loss.on(implementation), pad(x, np.nan), pad(y, np.nan), where=keep, reduction="mean"
    )
    assert_close(found[0], value)
    assert_close(found[1], pad(gradient(1), 0))


@on_every_path
@pytest.mark.parametrize("name", ["softmax", "integer"])
def test_each_of_many_short_rows_keeps_its_own_extremes(name, path, implementation):
    inf, nan, tail = np.inf, np.nan, np.exp(-40.0)
    examples = [  # logits, label, kept, loss, gradient
        ([40, 0, -inf], 0, True, tail, [-tail, tail, 0]),
        ([inf, 1, 2], 0, True, 0, [0, 0, 0]),
        ([inf, 1, 2], 1, True, inf, [1, -1, 0]),
        ([nan, 1, 2], 1, True, nan, [nan] * 3),
        ([nan, inf, 2], -1, False, 0, [0, 0, 0]),
        ([0, 1, 2], -1, True, nan, [nan] * 3),
    ]
    x, y, keep, values, gradients = map(np.array, zip(*examples * 23, strict=True))
    if name == "softmax":
        y = np.where(y[:, None] < 0, -1, np.eye(3)[y]).astype(np.float32)
    loss = BY_NAME[name].on(implementation)
    value, gradient = value_and_gradient(loss, x.astype(np.float32), y, where=keep)
    np.testing.assert_allclose(value, values, rtol=1e-5)
    np.testing.assert_allclose(gradient, gradients, rtol=1e-5)


@pytest.mark.parametrize("axis", [0, (0, 2), (2, 1)])
def test_any_class_axis(axis, implementation):
    x = np.random.default_rng(8).standard_normal((3, 2, 4)).astype(np.float32)
    moved = np.moveaxis(x, axis, range(-np.size(axis), 0))
    flat = moved.reshape(*moved.shape[: 3 - np.size(axis)], -1)
    labels = np.arange(flat[..., 0].size).reshape(flat.shape[:-1]) * 5 % flat.shape[-1]
    terms, slopes = reference.softmax_integer(wide(flat), labels)
    value, gradient = value_and_gradient(
        BY_NAME["integer"].on(implementation), x, labels, axis=axis
    )
    assert_close(value, terms)
    assert_close(gradient, np.moveaxis(slopes.reshape(moved.shape), range(-np.size(axis), 0), axis))


@pytest.mark.parametrize("shape", [(2, 300), (150, 4)], ids=str)
def test_distillation_reaches_teacher_and_temperature(shape, implementation):
    x, target = BY_NAME["distillation"].draw(shape)

    def expected(target, temperature):
        return reference.softmax_kl(wide(x), target, temperature)[0].sum()

    def total(target, temperature):
        options = {"temperature": temperature, "implementation": implementation}
        return jaxloss.softmax_kl_divergence(x, target, reduction="sum", **options)

    target_slope, temperature_slope = jax.jit(jax.grad(total, (0, 1)))(target, 2.0)
    steps = 1e-5 * np.eye(600).reshape(600, *shape)
    differences = [expected(target + step, 2) - expected(target - step, 2) for step in steps]
    assert_close(target_slope, np.reshape(differences, shape) / 2e-5)
    difference = expected(wide(target), 2 + 1e-5) - expected(wide(target), 2 - 1e-5)
    assert_close(temperature_slope, difference / 2e-5)
