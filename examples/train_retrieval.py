"""Trains a Flax two-tower model to find a function of Python's standard library from its docstring.

A query is a docstring's first paragraph. An item is the function's name and code, without the
docstring. Both come from the interpreter that runs this, so nothing is downloaded.
"""

import argparse
import ast
import re
import sysconfig
import zlib
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import tqdm, trange

import jaxloss

BATCH, DEPTH, SCALE = 512, 64, 12.0
BUCKETS, QUERY_WORDS, ITEM_WORDS = 2**14, 16, 32
SKIPPED = {"site-packages", "test", "tests", "idlelib", "turtledemo"}


class Function(NamedTuple):
    name: str
    docstring: str
    code: str


def read_functions() -> list[Function]:
    root, found = Path(sysconfig.get_path("stdlib")), []
    paths = [p for p in sorted(root.rglob("*.py")) if not SKIPPED & set(p.relative_to(root).parts)]
    for path in tqdm(paths, desc="reading the standard library"):
        module = ".".join(path.relative_to(root).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                code = " ".join(map(ast.unparse, [node.args, *node.body[1:]]))
                summary = " ".join(docstring.split("\n\n")[0].split())
                found.append(Function(f"{module}.{node.name}", summary, code))
    return found


def encode(text: str, length: int) -> list[int]:
    """The first distinct words, hashed, and padded with 0. Their endings are cut off."""
    words = dict.fromkeys(word.lower()[:5] for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", text))
    buckets = [1 + zlib.crc32(word.encode()) % (BUCKETS - 1) for word in words]
    return (buckets + [0] * length)[:length]


class Tower(nn.Module):
    @nn.compact
    def __call__(self, vectors: Array, words: Array) -> Array:
        weights = self.param("by_place", nn.initializers.ones, (words.shape[1],))[None] * (
            words > 0
        )
        pooled = (weights[..., None] * vectors).sum(1)
        return pooled * jax.lax.rsqrt((pooled**2).sum(1, keepdims=True) + 1e-6)


class TwoTowers(nn.Module):
    @nn.compact
    def __call__(self, queries: Array, items: Array) -> jaxloss.LinearLogits:
        embed = nn.Embed(BUCKETS, DEPTH)
        asked, offered = Tower()(embed(queries), queries), Tower()(embed(items), items)
        return jaxloss.LinearLogits(asked, offered.T, scale=SCALE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps

    functions = read_functions()
    # Functions with the same name and code are one item, which several docstrings may describe.
    texts = [f"{function.name.rpartition('.')[2]} {function.code}" for function in functions]
    distinct, first, answers = np.unique(texts, return_index=True, return_inverse=True)
    items = jnp.array([encode(text, ITEM_WORDS) for text in distinct])
    queries = jnp.array([encode(function.docstring, QUERY_WORDS) for function in functions])
    is_held_out = np.array([zlib.crc32(f.docstring.encode()) % 10 == 0 for f in functions])
    held_out, training = np.flatnonzero(is_held_out), np.flatnonzero(~is_held_out)
    # An item is a negative as often as it is an answer, which the bias makes up for.
    share = np.bincount(answers[training], minlength=len(items)) / len(training)
    answers, log_q = jnp.asarray(answers), jnp.log(jnp.asarray(share))

    model, optimizer = TwoTowers(), optax.adam(optax.cosine_decay_schedule(2e-2, steps))
    params = model.init(jax.random.key(0), queries[:1], items[:1])
    state = optimizer.init(params)

    def loss(params: optax.Params, chosen: Array) -> Array:
        ids = answers[chosen]
        logits = model.apply(params, queries[chosen], items[ids]) - log_q[ids]
        return jaxloss.softmax_cross_entropy_with_integer_labels(
            logits, jnp.arange(BATCH), class_ids=ids, reduction="mean"
        )

    @jax.jit
    def step(params: optax.Params, state: optax.OptState, chosen: Array) -> tuple:
        value, gradients = jax.value_and_grad(loss)(params, chosen)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    @jax.jit
    def recall(params: optax.Params) -> Array:
        logits = model.apply(params, queries[held_out], items)
        _, found = jaxloss.softmax_cross_entropy_with_integer_labels(
            logits, answers[held_out], statistics=("rank",)
        )
        return (found["rank"] < 10).mean()

    print(f"{len(training)} training queries, {len(held_out)} held out, {len(items)} items")
    print(f"held-out recall at 10 before: {recall(params):.3f}")
    rng = np.random.default_rng(0)
    progress = trange(steps, desc=f"training on {jax.devices()[0].device_kind}")
    for index in progress:
        params, state, value = step(params, state, rng.choice(training, BATCH))
        if index % 20 == 0:
            progress.set_postfix(loss=f"{value:.3f}")
    print(f"held-out recall at 10 after: {recall(params):.3f}")

    shown = rng.choice(held_out)
    scores, best = jaxloss.top_k(model.apply(params, queries[shown][None], items)[0], 5)
    print(f"{functions[shown].docstring} (from {functions[shown].name})")
    for score, item in zip(scores.tolist(), best.tolist(), strict=True):
        print(f"  {score:5.2f}  {functions[first[item]].name}")


if __name__ == "__main__":
    main()
