"""The losses for Keras 3 on its JAX backend. No other module imports Keras."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import Array

import jaxloss

__all__ = ["Loss"]

_NOT_OF_TWO_ARRAYS = (
    "distillation_loss",
    "lazy_logits",
    "log_probs",
    "make_two_class",
    "token_loss",
    "top_k",
)
_LOSSES = {
    name: getattr(jaxloss, name)
    for name in jaxloss.__all__
    if name.islower() and name not in _NOT_OF_TWO_ARRAYS
}


@keras.saving.register_keras_serializable(package="jaxloss")
class Loss(keras.losses.Loss):
    """A `keras.losses.Loss` that computes `loss(y_pred, y_true, **options)`.

    Its value is the sum of the terms times `sample_weight` or `class_weight`, over the number
    of terms that are neither ignored nor masked. A weight of 0 still counts. Keras's weights
    and masks line up with the leading axes of the terms.

    To load a saved model, import `jaxloss.keras` first.

    Args:
        loss: One of jaxloss's losses, itself and not a wrapper.
        name: Keras's name for it, by default the function's.
        **options: That function's keyword arguments, as constants. The result is always one
            mean, so `reduction`, `normalizer`, `statistics`, `axis_name` and an elementwise
            loss's `axis` raise.
    """

    def __init__(self, loss: Callable[..., Any], *, name: str | None = None, **options: Any):
        if keras.config.backend() != "jax":
            raise RuntimeError(
                f"jaxloss needs KERAS_BACKEND=jax, but the backend is {keras.config.backend()!r}."
            )
        if loss not in _LOSSES.values():
            raise TypeError(
                f"loss must be one of jaxloss's losses of predictions and labels, since a saved "
                f"model holds only its name, but is {loss!r}. Pass options to Loss itself: "
                "Loss(jaxloss.sigmoid_focal_loss, gamma=1.0)."
            )
        super().__init__(name=name or loss.__name__)
        self._loss, self._parameters = loss, inspect.signature(loss).parameters
        axis = self._parameters.get("axis")
        self._is_elementwise = axis is not None and axis.default is None
        refused = {"reduction", "normalizer", "statistics", "axis_name"}
        if found := options.keys() & (refused | {"axis"} if self._is_elementwise else refused):
            raise TypeError(
                f"Loss takes no {min(found)}: it gives Keras one mean over all unmasked terms."
            )
        # Plain from the start, so that a loaded model computes what the saved one did.
        self._options = {key: _plain(key, value) for key, value in options.items()}

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Array:
        # The base class would cast class indices to floats, and mask NaN by multiplying it.
        mask = _MaskOf(name="mask_of")(y_pred) if isinstance(y_pred, jax.Array) else None
        options = dict(self._options)
        if "options" not in self._parameters and "weights" not in self._parameters:
            if sample_weight is not None or mask is not None:
                raise ValueError(f"{self._loss.__name__} takes no weights and no mask from Keras.")
            return self._loss(y_pred, y_true, **options)

        shape = np.shape(y_pred)
        for key, given in ("where", mask), ("weights", sample_weight):
            if given is not None:
                given = self._lined_up(jnp.asarray(given), len(shape))
                options[key] = self._with_option(key, given, len(shape))
        if self._loss is jaxloss.linear_sigmoid_cross_entropy:
            labels = y_true if isinstance(y_true, jaxloss.Positives) else jaxloss.Positives(y_true)
            return self._loss(y_pred, labels=labels, reduction="mean", **options)
        # Keras lets one output, [B, 1], meet labels of shape [B], and the reverse.
        theirs = np.shape(y_true) if self._is_elementwise else ()
        if theirs and (shape == (*theirs, 1) or theirs == (*shape, 1)):
            y_true = jnp.asarray(y_true).reshape(shape)
        return self._loss(y_pred, y_true, reduction="mean", **options)

    def _class_axes(self, rank: int) -> tuple[int, ...]:
        axis = () if self._is_elementwise else self._options.get("axis", -1)
        return tuple(range(rank) if axis is None else np.ravel(axis).tolist())

    def _lined_up(self, array: Array, rank: int) -> Array:
        """An array over the terms' leading axes, at the predictions' rank."""
        if array.shape[rank:] == (1,):
            return array[..., 0]
        if array.ndim >= rank:
            return array
        classes = self._class_axes(rank)
        per_term = jnp.expand_dims(array, range(array.ndim, rank - len(classes)))
        return jnp.expand_dims(per_term, classes)

    def _with_option(self, key: str, given: Array, rank: int) -> Array:
        """Keras's mask or weights, times the option of the same kind."""
        if self._options.get(key) is None:
            return given
        option = jnp.asarray(self._options[key], float)
        if 0 < option.ndim < rank - len(self._class_axes(rank)):
            return option  # Its rank is ambiguous, which the loss explains.
        return self._lined_up(option, rank) * given.astype(float)

    def get_config(self) -> dict[str, Any]:
        # Saved models hold this, so every later release must read it.
        return {"name": self.name, "loss": self._loss.__name__, "options": dict(self._options)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if config["loss"] not in _LOSSES:
            raise ValueError(f"jaxloss {jaxloss.__version__} has no loss {config['loss']!r}.")
        return cls(_LOSSES[config["loss"]], name=config["name"], **config["options"])


class _MaskOf(keras.layers.Layer):
    """Keras's only public way to read a tensor's mask is to have it passed to a layer."""

    def call(self, inputs: Array, mask: Array | None = None) -> Array | None:
        return mask

    def compute_mask(self, inputs: Array, previous_mask: Array | None) -> None:
        return None


def _plain(name: str, value: Any) -> Any:
    """`value` as JSON holds it."""
    if value is None or isinstance(value, str):
        return value
    # A variable would be read once, and then neither change nor learn.
    if isinstance(value, keras.Variable) or (array := np.asarray(value)).dtype.kind in "OSUc":
        raise TypeError(
            f"{name} must be a constant number, string or array, which a saved model can hold, "
            f"but is {value!r}."
        )
    return array.tolist()
