"""Runs a job as plain `jax.numpy`, which XLA fuses on any device."""
