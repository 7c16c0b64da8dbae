"""A softmax as a few numbers for each example, and the gradient that follows from them.

Let t = z - shift be the logits less a shift, E = exp(t), and p = E / ΣE. A loss with class
indices reads only these summaries, and each has a simple slope in the logit of class c:

    log p[k], for each listed class k         [c = k] - p[c]
    logsumexp                                 p[c]
    entropy                                   p[c] (drop[c] - mean drop), with drop = max t - t
    the mean of -w log p over the classes     p[c] (mean w) - w[c] / count

So whatever the loss, and however many of the summaries are differentiated, their `Slopes` add
up to one `LogitGrad`:

    dz = E (alpha + beta (drop - mean drop)) - gamma w + scatter(listed classes, their slopes)

Nothing near 1 is subtracted from 1. The likeliest listed class is left out of ΣE, and the peak
out of the entropy's sums, so a confident example keeps its small loss and gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxloss._core.numerics import at_least, exp, finite, log1p, times


class Entropy(NamedTuple):
    """The entropy's sums, with the exponential of `peak` as their unit."""

    peak: Array | float  # The highest t, or nearly.
    excess: Array  # ΣE - 1
    drop: Array  # Σ E (peak - t)

    @property
    def mean_drop(self) -> Array:
        return self.drop / (1.0 + self.excess)

    @property
    def value(self) -> Array:
        return at_least(log1p(self.excess) + self.mean_drop, 0.0)


class Uniform(NamedTuple):
    """Means over the unmasked classes, for label smoothing."""

    gap: Array  # Of -w t.
    weight: Array  # Of w.
    share: Array  # 1 / count


class Softmax(NamedTuple):
    """The summaries. `listed` and `weights` have a value for each listed class."""

    shift: Array
    listed: Array  # t
    weights: Array  # w
    own: Array  # The highest E of a listed class.
    rest: Array  # ΣE over all other classes.
    entropy: Entropy | None
    uniform: Uniform | None
    prediction: Array | None
    rivals: Array | None = None  # How many other classes score at least as high as the label.

    @property
    def total(self) -> Array:
        return 1.0 + self._excess

    @property
    def log_total(self) -> Array:
        return log1p(self._excess)

    @property
    def log_probs(self) -> Array:
        return self.listed - self.log_total

    @property
    def missing(self) -> Array:
        """1 - p of the listed classes. A row of -inf has lost all."""
        listed = exp(self.listed)
        return jnp.where(listed == 0, 1.0, (self.rest + (self.own - listed)) / self.total)

    @property
    def logsumexp(self) -> Array:
        return jnp.where(self.own + self.rest == 0, -jnp.inf, self.shift + self.log_total)

    @property
    def _excess(self) -> Array:
        return at_least(self.rest + (self.own - 1.0), 0.0)

    def statistic(self, name: str) -> Array:
        if name == "rank":
            return required(self.rivals)
        if name == "entropy":
            return required(self.entropy).value
        return required(getattr(self, "log_probs" if name == "log_prob" else name))


class Slopes(NamedTuple):
    """Of a loss in the summaries. None spares the backward pass some work."""

    log_probs: Array | float = 0.0
    logsumexp: Array | float = 0.0
    entropy: Array | None = None
    uniform: Array | None = None

    def pulled_back(
        self,
        cotangent: Array,
        log_prob: Array | None = None,
        log_probs: Array | None = None,
        logsumexp: Array | None = None,
        entropy: Array | None = None,
    ) -> Self:
        """Times the term's `cotangent`, plus the cotangents of the statistics."""
        others = log_probs if log_prob is None else log_prob, logsumexp, entropy, None
        own = (None if slope is None else cotangent * slope for slope in self)
        pairs = zip(own, others, strict=True)
        sums: list[Any] = [b if a is None else a if b is None else a + b for a, b in pairs]
        return type(self)(*sums)


# Takes a `Softmax` and a formula's options by name.
type Objective = Callable[..., tuple[Array, Slopes]]


class LogitGrad(NamedTuple):
    """The coefficients of dz, for each example."""

    alpha: Array
    beta: Array | None
    gamma: Array | None
    peak: Array | float
    mean_drop: Array | float

    @classmethod
    def of(cls, softmax: Softmax, slopes: Slopes, listed: Array | float) -> Self:
        """`listed` is the sum of the listed classes' slopes."""
        along_p, gamma = slopes.logsumexp - listed, None
        if slopes.uniform is not None:
            uniform = required(softmax.uniform)
            along_p += times(slopes.uniform, uniform.weight)
            gamma = slopes.uniform * uniform.share
        inverse = 1.0 / softmax.total
        if slopes.entropy is None:
            return cls(along_p * inverse, None, gamma, 0.0, 0.0)
        entropy = required(softmax.entropy)
        beta = slopes.entropy * inverse
        return cls(along_p * inverse, beta, gamma, entropy.peak, entropy.mean_drop)

    def along(self, exponentials: Array, t: Array) -> Array:
        """The first term of dz."""
        if self.beta is None:
            return self.alpha * exponentials
        deviation = (self.peak - finite(t)) - self.mean_drop
        return self.alpha * exponentials + (self.beta * exponentials) * deviation


def at_listed(softmax: Softmax, slopes: Slopes, others: Array | float = 0.0) -> Array:
    """dz at the listed classes, less its gamma term. `others` sums the other classes' slopes.

    A class's own slope meets 1 - p, which must not come from a subtraction.
    """
    along = LogitGrad.of(softmax, slopes, others).along(exp(softmax.listed), softmax.listed)
    return along + slopes.log_probs * softmax.missing


def required[T](value: T | None) -> T:
    """An optional field that the job must have asked for."""
    if value is None:
        raise AssertionError("jaxloss needs a value that it did not compute. Please report this.")
    return value
