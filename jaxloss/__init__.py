"""Cross-entropy and KL losses for JAX: accurate in the tails, at the memory limit."""

from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.options import (
    Axis,
    AxisName,
    Implementation,
    Input,
    Options,
    Reduction,
    Statistic,
)
from jaxloss._core.sparse_labels import Positives, SparseLabels
from jaxloss._lazy import lazy_logits
from jaxloss._losses.contrastive import clip_loss, siglip_loss
from jaxloss._losses.distillation import distillation_loss
from jaxloss._losses.divergence import kl_divergence, softmax_js_divergence, softmax_kl_divergence
from jaxloss._losses.linear import linear_sigmoid_cross_entropy
from jaxloss._losses.one_label import softmax_cross_entropy_with_integer_labels, softmax_focal_loss
from jaxloss._losses.per_token import log_probs, token_loss
from jaxloss._losses.probabilities import (
    binary_cross_entropy,
    categorical_cross_entropy,
    label_cross_entropy,
    make_two_class,
)
from jaxloss._losses.ranking import top_k
from jaxloss._losses.sigmoid import (
    asymmetric_loss,
    sigmoid_binary_cross_entropy,
    sigmoid_focal_loss,
)
from jaxloss._losses.softmax import softmax_cross_entropy

__version__ = "0.3.0"

__all__ = [
    "Axis",
    "AxisName",
    "Implementation",
    "Input",
    "LinearLogits",
    "Options",
    "Positives",
    "Reduction",
    "SparseLabels",
    "Statistic",
    "asymmetric_loss",
    "binary_cross_entropy",
    "categorical_cross_entropy",
    "clip_loss",
    "distillation_loss",
    "kl_divergence",
    "label_cross_entropy",
    "lazy_logits",
    "linear_sigmoid_cross_entropy",
    "log_probs",
    "make_two_class",
    "siglip_loss",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "softmax_focal_loss",
    "softmax_js_divergence",
    "softmax_kl_divergence",
    "token_loss",
    "top_k",
]
