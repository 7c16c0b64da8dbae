"""Textbook definitions in NumPy float64. Each gives the terms and their slopes in `x`."""

import numpy as np
from scipy.special import expit, log_softmax, logsumexp, softmax, xlogy


def softplus(x):
    return np.logaddexp(0, x)


def dense(indices, classes):
    return (np.asarray(indices)[..., None] == np.arange(classes)).any(-2).astype(float)


def binary(p, y):
    with np.errstate(divide="ignore"):
        value = (y - 1) * np.maximum(np.log1p(-p), -100) - y * np.maximum(np.log(p), -100)
    return value, (p - y) / np.maximum(p * (1 - p), 1e-12)


def sigmoid(x, y, pos_weight=1.0, label_smoothing=0.0):
    y = y * (1 - label_smoothing) + label_smoothing / 2
    value = pos_weight * y * softplus(-x) + (1 - y) * softplus(x)
    return value, (1 - y) * expit(x) - pos_weight * y * expit(-x)


def log_d_trick(x, y):
    return (2 * y - 1) * softplus(-x), (1 - 2 * y) * expit(-x)


def unjoined(x, y):
    return (1 - y) * softplus(x) - y * x, (1 - y) * expit(x) - y


def focal(x, y, alpha=None, gamma=2.0):
    entropy, slope = sigmoid(x, y)
    miss = y * expit(-x) + (1 - y) * expit(x)
    log_slope = (1 - 2 * y) * expit(x) * expit(-x) / np.maximum(miss, 1e-300)
    factor = miss**gamma * (1 if alpha is None else alpha * y + (1 - alpha) * (1 - y))
    return factor * entropy, factor * (slope + gamma * log_slope * entropy)


def categorical(p, y):
    p = np.maximum(p, 1e-20)
    return -(y * np.log(p)).sum(-1), -y / p


def label(p, indices):
    return categorical(p, dense(indices[..., None], p.shape[-1]))


def kl(x, t):
    return (xlogy(t, t) - t * x).sum(-1), -t


def softmax_dense(x, y, class_weights=1.0, label_smoothing=0.0):
    y = class_weights * (y * (1 - label_smoothing) + label_smoothing / x.shape[-1])
    return -(y * log_softmax(x, -1)).sum(-1), y.sum(-1, keepdims=True) * softmax(x, -1) - y


def softmax_integer(x, indices, z_loss=0.0, **options):
    value, slope = softmax_dense(x, dense(indices[..., None], x.shape[-1]), **options)
    z = logsumexp(x, -1)
    return value + z_loss * z**2, slope + 2 * z_loss * z[..., None] * softmax(x, -1)


def softmax_kl(x, target, temperature=1.0):
    log_q, log_p = log_softmax(x / temperature, -1), log_softmax(target / temperature, -1)
    p = np.exp(log_p)
    return (p * (log_p - log_q)).sum(-1), (np.exp(log_q) - p) / temperature


def linear(features, kernel, indices, bias=0.0, scale=1.0, pos_weight=1.0, weights=1.0):
    """The weighted sum over examples, and its gradient in every argument."""
    products, y = features @ kernel, dense(indices, kernel.shape[1])
    logits = scale * products + bias
    terms, slopes = sigmoid(logits, y, pos_weight)
    weights = np.broadcast_to(weights, len(features))[:, None]
    slopes = weights * slopes
    return (weights * terms).sum(), {
        "features": scale * slopes @ kernel.T,
        "kernel": scale * features.T @ slopes,
        "bias": slopes.sum(0) if np.ndim(bias) else slopes.sum(),
        "scale": (slopes * products).sum(),
        "pos_weight": (weights * y * softplus(-logits)).sum(0),
        "weights": terms.sum(1),
    }


def reduced(terms, slopes, reduction, weights=1.0, where=True, normalizer=None, axis=None):
    """The reduced loss, and a function from its cotangent to the gradient."""
    keep = np.broadcast_to(where, terms.shape)
    if reduction == "none":
        axis = ()
    divisor = {
        "mean": np.maximum(keep.sum(axis, keepdims=True), 1),
        "batchmean": slopes.shape[0] if slopes.ndim else 1,
    }.get(reduction, 1 if normalizer is None else normalizer)
    factor = np.where(keep, weights, 0) / divisor
    kept = (factor * np.where(keep, terms, 0)).sum(axis, keepdims=True)

    def gradient(cotangent):
        spread = np.reshape(cotangent, kept.shape) * factor
        spread = spread.reshape(spread.shape + (1,) * (slopes.ndim - terms.ndim))
        return np.where(spread == 0, 0, spread * slopes)

    return kept.squeeze(axis), gradient
