"""The ways to run a job. Only they know about devices."""

from jaxloss._backends import head, mosaic_gpu, xla
from jaxloss._core.backend import Backend

# The first that supports a job and prefers it gets it.
BACKENDS: list[Backend] = [mosaic_gpu, head, xla]
