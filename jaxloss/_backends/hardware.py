"""What the backends need to know about the GPU that a program is compiled for."""

import dataclasses

from jaxloss._core.backend import Target

AMPERE, HOPPER = (8, 0), (9, 0)


@dataclasses.dataclass(frozen=True)
class Gpu:
    capability: tuple[int, ...]
    multiprocessors: int
    # The most bytes that one block may have.
    shared_memory: int

    @property
    def max_cluster(self) -> int:
        """More than 8 blocks are not portable, and Mosaic aborts the process if they are refused.

        A cluster lies within one of Hopper's 8 groups of multiprocessors. With more than
        8 × 15 of those, some group has 16. An H20 or a MIG slice has fewer.
        """
        return 16 if self.capability == HOPPER and self.multiprocessors > 8 * 15 else 8


# What a forced kernel is built for when the device is not known, as in an export.
ANY_HOPPER = Gpu(HOPPER, 114, 227 * 1024)


def gpu_of(target: Target) -> Gpu | None:
    """The least of the target's GPUs, if it knows them and they are NVIDIA's."""
    devices = [device for device in target.hardware if device.platform == "gpu"]
    # AMD's have a name for a capability, such as "gfx942".
    if not devices or not all(device.compute_capability[:1].isdigit() for device in devices):
        return None
    return Gpu(
        min(tuple(map(int, device.compute_capability.split("."))) for device in devices),
        min(device.core_count for device in devices),
        min(device.shared_memory_per_block_optin for device in devices),
    )
