"""A training step of any model, with `lazy_logits` and as it is."""

from functools import partial

import jax
import numpy as np
import optax

import jaxloss


def step(model, loss, parameters, *inputs):
    """The loss, the model's other results, and the gradients."""

    def total(parameters):
        result = model(parameters, *inputs)
        logits, *others = result if isinstance(result, tuple) else (result,)
        labels = np.random.default_rng(0).integers(0, logits.shape[-1], logits.shape[:-1])
        return loss(logits, labels).mean(), others

    return jax.value_and_grad(total, has_aux=True)(parameters)


def lazy_step(model, **options):
    loss = partial(jaxloss.softmax_cross_entropy_with_integer_labels, **options)
    return jax.jit(partial(step, jaxloss.lazy_logits(model), loss))


def assert_trees_close(found, expected):
    """Relative to the largest entry of all, since some gradients are 0 but for rounding."""
    largest = max(np.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(expected))
    jax.tree.map(
        partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-6 * largest), found, expected
    )


def assert_trains_alike(model, *arguments):
    plain = jax.jit(partial(step, model, optax.softmax_cross_entropy_with_integer_labels))
    for found, expected in zip(lazy_step(model)(*arguments), plain(*arguments), strict=True):
        assert_trees_close(found, expected)


def temporaries_of_training(model, *arguments):
    """In bytes, within a limit of 16 MiB."""
    compiled = lazy_step(model, memory_limit=2**24).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes
