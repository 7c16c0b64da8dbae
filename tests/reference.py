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
        "weighted_mean": np.where(keep, weights, 0).sum(axis, keepdims=True),
        "batchmean": slopes.shape[0] if slopes.ndim else 1,
    }.get(reduction, 1 if normalizer is None else normalizer)
    factor = np.where(keep, weights, 0) / np.where(divisor == 0, np.inf, divisor)
    kept = (factor * np.where(keep, terms, 0)).sum(axis, keepdims=True)

    def gradient(cotangent):
        spread = np.reshape(cotangent, kept.shape) * factor
        spread = spread.reshape(spread.shape + (1,) * (slopes.ndim - terms.ndim))
        return np.where(spread == 0, 0, spread * slopes)

    return kept.squeeze(axis), gradient


def layer_logits(features, kernel, bias=0.0, scale=1.0, softcap=None, outer=1.0):
    """The logits, and a function from their gradient to that of each argument."""
    products = features @ kernel
    logits = scale * products + bias
    capped = logits if softcap is None else softcap * np.tanh(logits / softcap)

    def gradients(of_logits):
        of_capped = outer * of_logits
        slopes = of_capped if softcap is None else of_capped * (1 - (capped / softcap) ** 2)
        rows, flat = features.reshape(-1, len(kernel)), slopes.reshape(-1, kernel.shape[1])
        return {
            "features": scale * slopes @ kernel.T,
            "kernel": scale * rows.T @ flat,
            "bias": flat.sum(0) if np.ndim(bias) else flat.sum(),
            "scale": (slopes * products).sum(),
        }

    return outer * capped, gradients


def statistics(x, indices):
    """Each statistic, and the slopes of those that have any."""
    log_p, p = log_softmax(x, -1), softmax(x, -1)
    one_hot, entropy = dense(indices[..., None], x.shape[-1]), -xlogy(p, p).sum(-1)
    values = {
        "log_prob": np.take_along_axis(log_p, indices[..., None], -1)[..., 0],
        "logsumexp": logsumexp(x, -1),
        "entropy": entropy,
        "prediction": x.argmax(-1),
    }
    of_entropy = -xlogy(p, p) - p * entropy[..., None]
    return values, {"log_prob": one_hot - p, "logsumexp": p, "entropy": of_entropy}


def softmax_kl_target(x, target, temperature=1.0):
    """The slopes in the target."""
    log_q, log_p = log_softmax(x / temperature, -1), log_softmax(target / temperature, -1)
    value = softmax_kl(x, target, temperature)[0][..., None]
    return np.exp(log_p) * (log_p - log_q - value) / temperature


def softmax_js(x, target, beta=0.5, temperature=1.0):
    log_q, log_p = log_softmax(x / temperature, -1), log_softmax(target / temperature, -1)
    log_m = np.logaddexp(np.log(beta) + log_p, np.log1p(-beta) + log_q)
    of_p, of_q = ((np.exp(log_x) * (log_x - log_m)).sum(-1) for log_x in (log_p, log_q))
    slope = (1 - beta) * np.exp(log_q) * (log_q - log_m - of_q[..., None]) / temperature
    return beta * of_p + (1 - beta) * of_q, slope


def softmax_focal(x, indices, gamma=2.0, class_weights=1.0):
    surprise, slope = softmax_integer(x, indices)
    one_hot = dense(indices[..., None], x.shape[-1])
    miss, weight = (softmax(x, -1) * (1 - one_hot)).sum(-1), (class_weights * one_hot).sum(-1)
    growth = 1 + gamma * np.exp(-surprise) * surprise / np.maximum(miss, 1e-300)
    return weight * miss**gamma * surprise, (weight * miss**gamma * growth)[..., None] * slope


def asymmetric(x, y, gamma_positive=0.0, gamma_negative=4.0, margin=0.05):
    p, q = expit(x), expit(-x)
    m = np.maximum(p - margin, 0)
    surprise = -np.log1p(-m) if margin else softplus(x)
    share = q / (1 - m) if margin else 1
    positive, negative = y * q**gamma_positive, (1 - y) * (p > margin) * m**gamma_negative
    of_negative = p * (share + gamma_negative * q * surprise / np.maximum(m, 1e-300))
    slope = negative * of_negative - positive * (q + gamma_positive * p * softplus(-x))
    return positive * softplus(-x) + negative * surprise, slope


def spread(indices, values, classes):
    """Sparse soft labels as an array."""
    return ((np.asarray(indices)[..., None] == np.arange(classes)) * values[..., None]).sum(-2)


def clip(images, texts, scale):
    """The loss, and its gradient in every argument."""
    products, pairs = images @ texts.T, np.arange(len(images))
    rows, columns = (
        softmax_integer(scale * products, pairs),
        softmax_integer(scale * products.T, pairs),
    )
    slopes = (rows[1] + columns[1].T) / (2 * len(images))
    gradients = scale * slopes @ texts, scale * slopes.T @ images, (slopes * products).sum()
    return (rows[0].mean() + columns[0].mean()) / 2, gradients


def pairs(name, logits, keep, ids):
    """CLIP's or SigLIP's loss, without the masked pairs and the entries within one id."""
    logits, ids, is_match = logits[np.ix_(keep, keep)], ids[keep], np.eye(keep.sum(), dtype=bool)
    logits = np.where((ids == ids[:, None]) & ~is_match, -np.inf, logits)
    if name == "siglip" or not keep.any():
        return softplus(np.where(is_match, -logits, logits)).sum() / max(keep.sum(), 1)
    return np.mean([logsumexp(logits, axis) - logits[is_match] for axis in (0, 1)])
