"""Fine-tunes a pretrained GPT-2 on Python's language reference, with its head in the loss.

The text ships with Python. The first tokens of each passage are a prompt, which the model reads
but is not scored on. The fused head saves memory only on large batches: with a few hundred
tokens, the logits are smaller than the embedding.
"""

import argparse
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

import jaxloss

LENGTH, PROMPT, HELD_OUT, PHRASE, IGNORED = 64, 16, 32, 10, -100
type Scored = tuple[Array, dict[str, Array]]
type Loss = Callable[[gpt2.GPT2, dict, Array, Array], Scored]


def fused_loss(model: gpt2.GPT2, params: dict, inputs: Array, labels: Array) -> Scored:
    return jaxloss.softmax_cross_entropy_with_integer_labels(
        jaxloss.lazy_logits(model.apply)(params, inputs),
        labels,
        ignore_index=IGNORED,
        reduction="mean",
        statistics=("log_prob", "prediction"),
    )


def dense_loss(model: gpt2.GPT2, params: dict, inputs: Array, labels: Array) -> Scored:
    logits, scored = model.apply(params, inputs), labels >= 0
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(scored, labels, 0))
    return losses.mean(where=scored), {"log_prob": -losses, "prediction": logits.argmax(-1)}


LOSSES = {"jaxloss": fused_loss, "optax": dense_loss}


def phrases(passage: np.ndarray) -> set[bytes]:
    return {run.tobytes() for run in np.lib.stride_tricks.sliding_window_view(passage, PHRASE)}


def read_passages(encode: gpt2.Encode) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled rows of tokens to train on, and rows held out. The two share no phrase."""
    # Only unwrapped prose, or the model would gain most by learning the layout.
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    prose = dict.fromkeys(paragraph for paragraph in paragraphs if paragraph.endswith("."))
    tokens = np.array(encode("\n".join(prose)), np.int32)
    passages = np.lib.stride_tricks.sliding_window_view(tokens, LENGTH + 1)[:: LENGTH + 1]
    held_out, rest = np.split(np.random.default_rng(0).permutation(passages), [HELD_OUT])
    # The reference repeats whole sentences, so different passages can still overlap.
    reserved = set().union(*map(phrases, held_out))
    return np.stack([row for row in rest if reserved.isdisjoint(phrases(row))]), held_out


def inputs_and_labels(passages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    labels = np.where(np.arange(LENGTH + 1) < PROMPT, IGNORED, passages.astype(np.int32))
    return passages[:, :-1], labels[:, 1:]


def evaluate(model: gpt2.GPT2, loss: Loss, params: dict, passages: np.ndarray) -> str:
    inputs, labels = inputs_and_labels(passages)
    _, statistics = jax.device_get(jax.jit(loss, static_argnums=0)(model, params, inputs, labels))
    scored = labels >= 0
    perplexity = np.exp(-statistics["log_prob"][scored].mean())
    accuracy = (statistics["prediction"] == labels)[scored].mean()
    return f"held-out perplexity {perplexity:.2f}, next-token accuracy {accuracy:.1%}"


def train(
    model: gpt2.GPT2, loss: Loss, params: dict, passages: np.ndarray, options: argparse.Namespace
) -> dict:
    optimizer = optax.adam(optax.cosine_decay_schedule(options.learning_rate, options.steps))
    state = optimizer.init(params)

    def step(params: dict, state: optax.OptState, inputs: Array, labels: Array) -> tuple:
        differentiated = jax.value_and_grad(loss, argnums=1, has_aux=True)
        (value, _), gradients = differentiated(model, params, inputs, labels)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    rows = np.arange(options.steps * options.batch).reshape(options.steps, -1) % len(passages)
    batches = [inputs_and_labels(passages[indices]) for indices in rows]
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, *batches[0]).compile()
    seconds = []
    for batch in (progress := tqdm(batches, desc=options.loss)):
        start = time.perf_counter()
        params, state, value = jax.block_until_ready(compiled(params, state, *batch))
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)
    memory = compiled.memory_analysis().temp_size_in_bytes / 2**20
    print(f"step:   {1e3 * np.median(seconds):.1f} ms, {memory:.0f} MiB of temporary memory")
    return params


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("model", nargs="?", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--loss", choices=LOSSES, default="jaxloss", help="optax builds the dense logits")
    add("--dtype", choices=("float32", "bfloat16"), default="float32", help="bfloat16 suits a GPU")
    add("--steps", type=int, default=15, help="updates of the weights")
    add("--batch", type=int, default=32, help=f"passages of {LENGTH} tokens in a step")
    add("--learning-rate", type=float, default=2e-4, help="Adam's, at the first step")
    options = parser.parse_args()
    if min(options.steps, options.batch) < 1:
        parser.error("--steps and --batch must be at least 1")
    try:
        model, params, encode = gpt2.load(options.model, options.dtype)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if model.positions < LENGTH:
        parser.error(f"n_positions is {model.positions}, but a passage has {LENGTH} tokens")

    loss = LOSSES[options.loss]
    training, held_out = read_passages(encode)
    print("before:", evaluate(model, loss, params, held_out))
    params = train(model, loss, params, training, options)
    print("after: ", evaluate(model, loss, params, held_out))


if __name__ == "__main__":
    main()
