"""GPT-2 in Flax, without dropout, and a loader for its Hugging Face checkpoints."""

import json
from collections.abc import Callable
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import path_aware_map
from huggingface_hub import snapshot_download
from jax import Array
from jax.typing import DTypeLike
from safetensors import safe_open
from tokenizers import Tokenizer

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
Encode = Callable[[str], list[int]]


class Block(nn.Module):
    """Attention, then a perceptron. The layers carry the checkpoint's names."""

    heads: int
    epsilon: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        y = nn.LayerNorm(self.epsilon, name="ln_1")(x)
        y = nn.Dense(3 * width, dtype=self.dtype, name="attn.c_attn")(y)
        query, key, value = jnp.unstack(y.reshape(*x.shape[:-1], 3, self.heads, -1), axis=-3)
        y = jax.nn.dot_product_attention(query, key, value, is_causal=True).reshape(x.shape)
        x += nn.Dense(width, dtype=self.dtype, name="attn.c_proj")(y)

        y = nn.LayerNorm(self.epsilon, name="ln_2")(x)
        y = nn.gelu(nn.Dense(4 * width, dtype=self.dtype, name="mlp.c_fc")(y))
        return x + nn.Dense(width, dtype=self.dtype, name="mlp.c_proj")(y)


class GPT2(nn.Module):
    """Returns the final features and the tied embedding unmultiplied, for the loss to fuse.

    `dtype` is that of the matrix products. The weights and the residual stream stay float32.
    """

    vocabulary: int
    positions: int
    width: int
    layers: int
    heads: int
    epsilon: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, tokens: Array) -> tuple[Array, Array]:
        words = nn.Embed(self.vocabulary, self.width, name="wte")
        places = nn.Embed(self.positions, self.width, name="wpe")
        x = words(tokens) + places(jnp.arange(tokens.shape[-1])[None])
        for layer in range(self.layers):
            x = Block(self.heads, self.epsilon, self.dtype, name=f"h.{layer}")(x)
        hidden = nn.LayerNorm(self.epsilon, name="ln_f")(x)
        return hidden.astype(self.dtype), words.embedding.astype(self.dtype)


def find(source: str) -> Path:
    """The checkpoint's folder: `source` itself, or a download of the hub's model of that name."""
    folder = Path(source)
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(source, allow_patterns=FILES))
        except Exception as error:  # The hub's errors share no narrower base.
            problem = f"{source} is not a folder, and the Hugging Face hub did not supply it"
            raise FileNotFoundError(f"{problem}:\n{error}") from error
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise FileNotFoundError(f"{source} lacks {', '.join(missing)}")
    return folder


def read_params(file: Path, model: GPT2) -> dict:
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), jnp.int32))
    with safe_open(file, "numpy") as tensors:
        stored = {name.removeprefix("transformer."): name for name in tensors.offset_keys()}

        def read(path: tuple[str, ...], _: jax.ShapeDtypeStruct) -> Array:
            # GPT-2 stores its kernels as [in, out], as Flax does, so only the names differ.
            name = ".".join(path[1:-1]) + (".bias" if path[-1] == "bias" else ".weight")
            return jnp.asarray(tensors.get_tensor(stored[name]), jnp.float32)

        return path_aware_map(read, shapes)


def read_tokenizer(file: Path) -> Encode:
    tokenizer = Tokenizer.from_file(str(file))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on, only a compiled one encodes.
        tokenizer = tokenizer.compile()
    return lambda text: tokenizer.encode(text).ids


def load(source: str, dtype: DTypeLike = jnp.float32) -> tuple[GPT2, dict, Encode]:
    """The model, its weights and its tokenizer, from a folder or by name from the hub."""
    folder = find(source)
    config = json.loads((folder / "config.json").read_text())
    if config.get("model_type") != "gpt2":
        raise ValueError(f"{source} has model_type {config.get('model_type')!r}, not 'gpt2'")
    model = GPT2(
        vocabulary=config["vocab_size"],
        positions=config["n_positions"],
        width=config["n_embd"],
        layers=config["n_layer"],
        heads=config["n_head"],
        epsilon=config["layer_norm_epsilon"],
        dtype=dtype,
    )
    params = read_params(folder / "model.safetensors", model)
    return model, params, read_tokenizer(folder / "tokenizer.json")
