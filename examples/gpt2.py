"""GPT-2 in Flax, without dropout, and a loader for its Hugging Face checkpoints."""

import functools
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
type Encode = Callable[[str], list[int]]

ACTIVATIONS = {
    "gelu_new": nn.gelu,
    "gelu_fast": nn.gelu,
    "gelu_pytorch_tanh": nn.gelu,
    "gelu": functools.partial(nn.gelu, approximate=False),
    "relu": nn.relu,
    "silu": nn.silu,
    "swish": nn.silu,
}
# Fields of config.json that the model follows only at these values.
FIXED = {
    "add_cross_attention": False,
    "is_causal": True,
    "pruned_heads": {},
    "quantization_config": None,
    "auto_map": None,
}
# Transformers takes either spelling.
ALIASES = {
    "max_position_embeddings": "n_positions",
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
}


class Block(nn.Module):
    """Attention, then a perceptron. The layers carry the checkpoint's names."""

    heads: int
    scale: float
    inner: int
    activation: str
    epsilon: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        y = nn.LayerNorm(self.epsilon, name="ln_1")(x)
        y = nn.Dense(3 * width, dtype=self.dtype, name="attn.c_attn")(y)
        query, key, value = jnp.unstack(y.reshape(*x.shape[:-1], 3, self.heads, -1), axis=-3)
        y = jax.nn.dot_product_attention(query, key, value, scale=self.scale, is_causal=True)
        x += nn.Dense(width, dtype=self.dtype, name="attn.c_proj")(y.reshape(x.shape))

        y = nn.LayerNorm(self.epsilon, name="ln_2")(x)
        y = ACTIVATIONS[self.activation](nn.Dense(self.inner, dtype=self.dtype, name="mlp.c_fc")(y))
        return x + nn.Dense(width, dtype=self.dtype, name="mlp.c_proj")(y)


class GPT2(nn.Module):
    """Gives float32 logits.

    `dtype` is that of the matrix products. The weights and the residual stream stay float32.
    """

    vocabulary: int
    positions: int
    width: int
    layers: int
    heads: int
    epsilon: float
    dtype: DTypeLike
    inner: int | None = None
    activation: str = "gelu_new"
    scales_by_width: bool = True
    scales_by_layer: bool = False
    is_tied: bool = True

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        words = nn.Embed(self.vocabulary, self.width, name="wte")
        places = nn.Embed(self.positions, self.width, name="wpe")
        x = words(tokens) + places(jnp.arange(tokens.shape[-1])[None])
        first_scale = (self.width // self.heads) ** -0.5 if self.scales_by_width else 1.0
        shared = self.inner or 4 * self.width, self.activation, self.epsilon, self.dtype
        for layer in range(self.layers):
            scale = first_scale / (layer + 1) if self.scales_by_layer else first_scale
            x = Block(self.heads, scale, *shared, name=f"h.{layer}")(x)
        hidden = nn.LayerNorm(self.epsilon, name="ln_f")(x)
        head = words if self.is_tied else nn.Embed(self.vocabulary, self.width, name="lm_head")
        factors = hidden.astype(self.dtype), head.embedding.astype(self.dtype).T
        return jnp.matmul(*factors, preferred_element_type=jnp.float32)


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

        def read(path: tuple[str, ...], wanted: jax.ShapeDtypeStruct) -> Array:
            # GPT-2 stores its kernels as [in, out], as Flax does, so only the names differ.
            name = ".".join(path[1:-1]) + (".bias" if path[-1] == "bias" else ".weight")
            tensor = tensors.get_tensor(stored[name]) if name in stored else None
            if tensor is None or tensor.shape != wanted.shape:
                raise ValueError(f"{file} has no {name} of config.json's shape {wanted.shape}")
            return jnp.asarray(tensor, jnp.float32)

        return path_aware_map(read, shapes)


def read_tokenizer(file: Path) -> Encode:
    # A saved tokenizer remembers these two, and would cut or pad the text.
    saved = json.loads(file.read_bytes()) | {"truncation": None, "padding": None}
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on, only a compiled one encodes.
        tokenizer = tokenizer.compile()
    return lambda text: tokenizer.encode(text).ids


def read_config(file: Path, dtype: DTypeLike) -> GPT2:
    """The model that `file` describes. A field that is absent has Transformers' default.

    `reorder_and_upcast_attn` has no effect, since JAX's attention scores are always float32.
    """
    config = json.loads(file.read_bytes())
    config |= {name: config[alias] for alias, name in ALIASES.items() if alias in config}
    for name, value in ({"model_type": "gpt2"} | FIXED).items():
        if (found := config.get(name, FIXED.get(name))) != value:
            raise ValueError(f"{file} has {name} {found!r}, not {value!r}")
    if (activation := config.get("activation_function", "gelu_new")) not in ACTIVATIONS:
        raise ValueError(f"{file} has activation_function {activation!r}, not in {[*ACTIVATIONS]}")
    return GPT2(
        vocabulary=config.get("vocab_size", 50257),
        positions=config.get("n_positions", 1024),
        width=config.get("n_embd", 768),
        layers=config.get("n_layer", 12),
        heads=config.get("n_head", 12),
        epsilon=config.get("layer_norm_epsilon", 1e-5),
        dtype=dtype,
        inner=config.get("n_inner"),
        activation=activation,
        scales_by_width=config.get("scale_attn_weights", True),
        scales_by_layer=config.get("scale_attn_by_inverse_layer_idx", False),
        is_tied=config.get("tie_word_embeddings", True),
    )


def load(source: str, dtype: DTypeLike = jnp.float32) -> tuple[GPT2, dict, Encode]:
    """The model, its weights and its tokenizer, from a folder or by name from the hub."""
    folder = find(source)
    model = read_config(folder / "config.json", dtype)
    params = read_params(folder / "model.safetensors", model)
    return model, params, read_tokenizer(folder / "tokenizer.json")
