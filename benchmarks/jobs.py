"""The jobs of the headline table."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

import jaxloss
from benchmarks import jax_peers
from benchmarks.inputs import Input, binary, indices, layer, logits, pairs

BF16, F32 = jnp.bfloat16, jnp.float32
Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    inputs: tuple[Input, ...]
    # Both give a scalar. Ours also takes `implementation`, if it has a kernel.
    ours: Function
    optax: Function | None
    torch: str | None = None
    # How many leading inputs get a gradient. 0 is the value alone.
    moving: int = 1
    paths: tuple[str, ...] = ("mosaic_gpu", "xla")
    memory_bound: bool = True
    others: dict[str, Function] = dataclasses.field(default_factory=dict)

    @property
    def bytes_moved(self) -> int:
        """Each input read once and each gradient written once."""
        return sum(spec.nbytes for spec in self.inputs + self.inputs[: self.moving])


@dataclasses.dataclass(frozen=True)
class Result:
    microseconds: float
    temporary_bytes: int | None
    # The size of the loss and of its first gradient, on which all libraries must agree.
    checks: list[float]


def with_positives(x: Array, indices: Array, **options: Any) -> Array:
    return jaxloss.sigmoid_binary_cross_entropy(x, jaxloss.Positives(indices), **options)


def linear(features: Array, kernel: Array, indices: Array, **options: Any) -> Array:
    labels = jaxloss.Positives(indices)
    return jaxloss.linear_sigmoid_cross_entropy(features, kernel, labels, **options)


def siglip(images: Array, texts: Array, scale: Array, bias: Array, **options: Any) -> Array:
    return jaxloss.siglip_loss(images, texts, scale=scale, bias=bias, **options)


def _ours(function: Function, *extra: str, **fixed: Any) -> Function:
    """The mean, with inputs after the second passed under the names in `extra`."""

    def mean(*arrays: Array, **options: Any) -> Array:
        split = len(arrays) - len(extra)
        named = dict(zip(extra, arrays[split:], strict=True))
        loss = function(*arrays[:split], **named, **fixed, **options, reduction="mean")
        return loss.mean() if loss.ndim else loss

    return mean


def _mean(terms: Function) -> Function:
    return lambda *arrays: terms(*arrays).mean()


_sigmoid = partial(_ours, jaxloss.sigmoid_binary_cross_entropy)
_integer = partial(_ours, jaxloss.softmax_cross_entropy_with_integer_labels)


def _size(*shape: int) -> str:
    return "×".join(map(str, shape))


def _sigmoid_job(shape: tuple[int, int], dtype: Any, labels: Any = None, **traits: Any) -> Job:
    name = f"sigmoid {_size(*shape)} {jnp.dtype(dtype)}"
    name += f", {jnp.dtype(labels)} labels" if labels else ""
    arrays = logits(shape, dtype), binary(shape, labels or dtype)
    return Job(name, arrays, _sigmoid(), _mean(jax_peers.sigmoid), **{"torch": "sigmoid"} | traits)


def _softmax_job(shape: tuple[int, int], dtype: Any = BF16, **traits: Any) -> Job:
    arrays = logits(shape, dtype), indices(shape[:1], shape[1])
    name = f"softmax {_size(*shape)} {jnp.dtype(dtype)}"
    return Job(name, arrays, _integer(), _mean(jax_peers.integer), **{"torch": "integer"} | traits)


def _variant(job: Job, note: str, ours: Function, optax: Function | None, *extra: Input) -> Job:
    return Job(
        f"{job.name}, {note}", job.inputs + extra, ours, optax and _mean(optax), paths=job.paths
    )


def _value_only(job: Job) -> Job:
    return dataclasses.replace(job, name=f"{job.name}, value only", moving=0, torch=None)


def _small_jobs() -> list[Job]:
    traits: dict[str, Any] = {"torch": None, "paths": (), "memory_bound": False}
    shapes = [(32, 10), (128, 1000), (1024, 1024)]
    return [make(shape, F32, **traits) for make in (_sigmoid_job, _softmax_job) for shape in shapes]


def _sigmoid_variants(base: Job) -> list[Job]:
    shape = rows, classes = base.inputs[0].shape
    mean, peer = _sigmoid(), jax_peers.sigmoid
    uniform = partial(Input, "uniform", dtype=F32)
    odd = _sigmoid_job((8191, 30011), BF16, torch=None)
    return [
        _variant(base, "log-D trick", _sigmoid(log_d_trick=True), jax_peers.log_d_trick),
        _variant(base, "unjoined", _sigmoid(unjoined_lr_loss=True), jax_peers.unjoined),
        _variant(
            base,
            "smoothing",
            _sigmoid(label_smoothing=0.1),
            lambda x, y: peer(x, y.astype(F32) * 0.9 + 0.05),
        ),
        _variant(
            base,
            "pos_weight",
            _sigmoid("pos_weight"),
            jax_peers.weighted_sigmoid,
            uniform((classes,)),
        ),
        _variant(
            base,
            "weights",
            _sigmoid("weights"),
            lambda x, y, w: w * peer(x, y),
            Input("uniform", shape, BF16),
        ),
        _variant(
            base,
            "mask",
            _sigmoid("where"),
            lambda x, y, keep: peer(x, y).mean(where=keep),
            Input("binary", shape, bool, 0.9),
        ),
        _variant(base, "row means", _sigmoid(axis=-1), peer),
        odd,
        _variant(odd, "row means", _sigmoid(axis=-1), peer),
        _variant(_sigmoid_job((8192, 30011), BF16), "row means", _sigmoid(axis=-1), peer),
        _sigmoid_job((2**24, 10), BF16, torch=None),
        _variant(
            base,
            "times a traced scalar",
            lambda x, y, s, **o: s * mean(x, y, **o),
            lambda x, y, s: s * peer(x, y).mean(),
            uniform(()),
        ),
        Job(
            f"{base.name}, behind a matmul of depth 256",
            (*layer(rows, 256, classes, BF16)[:2], base.inputs[1]),
            lambda h, w, y, **options: mean(h @ w, y, **options),
            lambda h, w, y: peer(h @ w, y).mean(),
            moving=2,
            memory_bound=False,
        ),
    ]


def _softmax_variants(base: Job) -> list[Job]:
    rows, classes = base.inputs[0].shape
    base = dataclasses.replace(base, paths=())
    return [
        *(
            _softmax_job(shape, torch=None)
            for shape in [(16384, 32771), (8192, 50257), (8192, 128257)]
        ),
        _variant(base, "smoothing", _integer(label_smoothing=0.1), None),
        _variant(base, "weights", _integer("weights"), None, Input("uniform", (rows,), F32)),
        _variant(
            base,
            "class weights",
            _integer("class_weights"),
            None,
            Input("uniform", (classes,), F32),
        ),
        _variant(base, "z_loss", _integer(z_loss=1e-4), None),
    ]


def _layer_jobs() -> list[Job]:
    traits: dict[str, Any] = {"paths": ("xla",), "memory_bound": False}
    matmuls = {"three matmuls": jax_peers.three_matmuls}
    scan = {"Optax in a scan": _mean(jax_peers.linear_by_scan)}
    shapes = {
        (8192, 128, 262144): scan,
        (4096, 768, 131072): scan | matmuls,
        (256, 768, 670091): {},
        (128, 768, 2812281): {},
    }
    return [
        Job(
            f"linear {_size(*shape)}",
            layer(*shape, BF16),
            linear,
            _mean(jax_peers.linear),
            "linear",
            2,
            others=others,
            **traits,
        )
        for shape, others in shapes.items()
    ] + [
        Job(
            f"SigLIP {count} pairs × 768",
            pairs(count, 768, BF16),
            siglip,
            _mean(jax_peers.siglip),
            "siglip",
            4,
            others=matmuls,
            **traits,
        )
        for count in (16384, 32768)
    ]


def gpu_jobs() -> list[Job]:
    shape, wide = (8192, 32768), (4096, 131072)
    size = _size(*shape)
    sigmoid, softmaxes = (
        _sigmoid_job(shape, BF16),
        [_softmax_job(s) for s in [(16384, 32768), (8192, 131072)]],
    )
    focal = Job(
        f"focal {size} bfloat16",
        sigmoid.inputs,
        _ours(jaxloss.sigmoid_focal_loss, alpha=0.25),
        _mean(jax_peers.focal),
        "focal",
    )
    distillation = Job(
        f"distillation {_size(*wide)} bfloat16",
        (logits(wide, BF16),) * 2,
        _ours(jaxloss.softmax_kl_divergence, temperature=2.0),
        _mean(jax_peers.distillation),
        "distillation",
    )
    probabilities = Input("uniform", shape, F32), binary(shape, F32)
    distributions = Input("log_distribution", shape, F32), Input("distribution", shape, F32)
    softmax_variants = _softmax_variants(softmaxes[1])
    return [
        _sigmoid_job(shape, F32),
        sigmoid,
        _sigmoid_job(shape, BF16, jnp.int8),
        _sigmoid_job(shape, BF16, bool),
        Job(
            f"Positives {size} bfloat16",
            (logits(shape, BF16), indices((8192, 8), 32768)),
            _ours(with_positives),
            _mean(jax_peers.positives),
            "positives",
        ),
        focal,
        Job(
            f"BCE {size} float32",
            probabilities,
            _ours(jaxloss.binary_cross_entropy),
            _mean(jax_peers.binary),
            "binary",
            paths=(),
        ),
        Job(
            f"KL {size} float32",
            distributions,
            _ours(jaxloss.kl_divergence),
            _mean(jax_peers.kl),
            "kl",
            paths=(),
        ),
        *softmaxes,
        _softmax_job((2**23, 21)),
        distillation,
        *_sigmoid_variants(sigmoid),
        *softmax_variants,
        *map(_value_only, [focal, *softmaxes, distillation, *softmax_variants[2:4]]),
        *_small_jobs(),
        *_layer_jobs(),
    ]


def cpu_jobs() -> list[Job]:
    traits: dict[str, Any] = {"paths": (), "memory_bound": False}
    shape = (512, 64, 32768)
    return [
        _sigmoid_job((2048, 2048), F32, **traits),
        _softmax_job((2048, 2048), F32, **traits),
        *_small_jobs(),
        Job(
            f"linear {_size(*shape)} float32",
            layer(*shape, F32),
            linear,
            _mean(jax_peers.linear),
            "linear",
            2,
            **traits,
        ),
    ]
