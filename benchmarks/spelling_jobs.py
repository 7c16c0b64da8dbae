"""The same losses as people write them, each beside Optax in the same spelling."""

from functools import partial

import jax.numpy as jnp
import optax
from jax import Array

import jaxloss
from benchmarks import jax_peers
from benchmarks.inputs import Input, binary, indices, logits
from benchmarks.job import Function, Job, mean_of, size

BF16, F32 = jnp.bfloat16, jnp.float32
_ours = jaxloss.softmax_cross_entropy_with_integer_labels
_mean = partial(_ours, reduction="mean")


def _masked_sum(terms: Array, mask: Array) -> Array:
    return (terms * mask).sum() / mask.sum()


# name: (a function of the loss and the inputs, any further input)
SPELLINGS: dict[str, tuple] = {
    "`.mean()`": (lambda loss, x, y: loss(x, y).mean(),),
    "a masked sum by hand": (lambda loss, x, y, m: _masked_sum(loss(x, y), m), "mask"),
    "cast to float32 first": (lambda loss, x, y: loss(x.astype(F32), y).mean(),),
    "a soft-cap by hand": (lambda loss, x, y: loss(30 * jnp.tanh(x.astype(F32) / 30), y).mean(),),
    "`logits[:, :-1]`": (lambda loss, x, y: loss(x[:, :-1], y[:, 1:]).mean(),),
}


def _spellings(shape: tuple[int, int, int]) -> list[Job]:
    x, y = logits(shape, BF16), indices(shape[:2], shape[2])
    extras = {"mask": Input("binary", shape[:2], F32, 0.8)}

    def both(name: str, spelling: Function, *arrays: Input, moving: int = 1) -> Job:
        return Job(
            f"{size(*shape)}, {name}",
            arrays,
            partial(spelling, _ours),
            partial(spelling, jax_peers.integer),
            moving=moving,
        )

    def reduced(name: str, factor: float, x: Input) -> Job:
        peer = mean_of(jax_peers.integer)
        return Job(
            f"{size(*shape)}, {name}",
            (x, y),
            lambda x, y: factor * _mean(x, y),
            lambda x, y: factor * peer(x, y),
        )

    return [
        reduced('`reduction="mean"`', 1, x),
        *(both(name, f, x, y, *map(extras.get, more)) for name, (f, *more) in SPELLINGS.items()),
        both(
            "a learned temperature",
            lambda loss, x, t, y: loss(x / t.astype(BF16), y).mean(),
            x,
            Input("uniform", (), F32),
            y,
            moving=2,
        ),
        reduced('float32 logits, `reduction="mean"`', 1, logits(shape, F32)),
        reduced("float16 with loss scaling", 1024, logits(shape, jnp.float16)),
    ]


def _classes(count: int) -> Job:
    shape = 2**28 // count, count
    return Job(
        size(*shape),
        (logits(shape, BF16), indices(shape[:1], count)),
        _mean,
        mean_of(jax_peers.integer),
    )


def _channels_first(shape: tuple[int, ...]) -> Job:
    def peer(x: Array, y: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(x.astype(F32), y, axis=1).mean()

    arrays = logits(shape, BF16), indices((shape[0], *shape[2:]), shape[1])
    return Job(f"{size(*shape)}, channels first", arrays, partial(_mean, axis=1), peer)


def _elementwise() -> list[Job]:
    focal = partial(jaxloss.sigmoid_focal_loss, alpha=0.25)
    sigmoid, wide = jaxloss.sigmoid_binary_cross_entropy, (8192, 32768)

    def job(name: str, shape: tuple[int, ...], ours: Function, peer: Function) -> Job:
        return Job(
            name.format(size(*shape)),
            (logits(shape, BF16), binary(shape, BF16)),
            ours,
            mean_of(peer),
        )

    return [
        *(
            job("focal {}", shape, partial(focal, reduction="mean"), jax_peers.focal)
            for shape in [(8, 120087, 264), (16, 76725, 91), (32, 49104, 80)]
        ),
        job(
            "focal {}, cast first, `.mean()`",
            wide,
            lambda x, y: focal(x.astype(F32), y).mean(),
            jax_peers.focal,
        ),
        job("sigmoid {}, `.mean()`", wide, mean_of(sigmoid), jax_peers.sigmoid),
        job(
            "sigmoid {}, cast first, `.mean()`",
            wide,
            lambda x, y: sigmoid(x.astype(F32), y).mean(),
            jax_peers.sigmoid,
        ),
    ]


def gpu_jobs() -> list[Job]:
    images = [(8, 19, 1024, 1024), (8, 21, 1025, 1025), (16, 59, 480, 480), (8, 150, 512, 512)]
    return [
        *_spellings((8, 1024, 65536)),
        *_spellings((6, 1500, 32003)),
        *map(_classes, (161, 200, 256, 365, 512, 767)),
        *map(_channels_first, images),
        *_elementwise(),
    ]
