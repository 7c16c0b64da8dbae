"""Names for the types in the public signatures."""

from collections.abc import Sequence
from typing import Any, Literal

from jax.typing import ArrayLike

Input = ArrayLike | Sequence[Any]
Reduction = Literal["none", "sum", "mean", "batchmean"]
Implementation = Literal["xla", "mosaic_gpu"] | None
AxisName = str | tuple[str, ...] | None
