"""Cross-entropy and KL losses for JAX: accurate in the tails, at the memory limit."""

from jaxloss._losses.divergence import kl_divergence, softmax_kl_divergence
from jaxloss._losses.linear import linear_sigmoid_cross_entropy, siglip_loss
from jaxloss._losses.probabilities import (
    binary_cross_entropy,
    categorical_cross_entropy,
    label_cross_entropy,
    make_two_class,
)
from jaxloss._losses.sigmoid import sigmoid_binary_cross_entropy, sigmoid_focal_loss
from jaxloss._losses.softmax import (
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
)
from jaxloss._positives import Positives

__version__ = "0.1.0"

__all__ = [
    "Positives",
    "binary_cross_entropy",
    "categorical_cross_entropy",
    "kl_divergence",
    "label_cross_entropy",
    "linear_sigmoid_cross_entropy",
    "make_two_class",
    "siglip_loss",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "softmax_kl_divergence",
]
