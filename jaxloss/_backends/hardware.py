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
    is_assumed: bool = False

    @property
    def is_known(self) -> bool:
        return any(self.capability == gpu.capability for gpu in GENERATIONS.values())

    @property
    def resident_blocks(self) -> int:
        """So many surely run at once. An export may meet a MIG slice of 16 multiprocessors."""
        return 16 if self.is_assumed else self.multiprocessors

    @property
    def has_bulk_copies(self) -> bool:
        return self.capability >= HOPPER

    @property
    def max_cluster(self) -> int:
        """More than 8 blocks are not portable, and Mosaic aborts the process if they are refused.

        A cluster lies within one of Hopper's 8 groups of multiprocessors. With more than
        8 × 15 of those, some group has 16. An H20 or a MIG slice has fewer.
        """
        if self.capability < HOPPER:
            return 1
        return 16 if self.capability == HOPPER and self.multiprocessors > 8 * 15 else 8

    @property
    def has_wgmma(self) -> bool:
        """Older and newer tensor cores both take other instructions."""
        return self.capability == HOPPER


# A GPU of each compute capability on which the default takes kernels, with the shared memory
# that NVIDIA's guides give. All have 64K registers in a multiprocessor, and up to 255 for a thread.
# Another joins once the `gpu` tests and the sanitizers pass with its instructions and limits.
GENERATIONS = {
    "A100": Gpu(AMPERE, 108, 163 * 1024),
    "A10": Gpu((8, 6), 72, 99 * 1024),
    "L4": Gpu((8, 9), 58, 99 * 1024),
    "H100": Gpu(HOPPER, 132, 227 * 1024),
    "B200": Gpu((10, 0), 148, 227 * 1024),
    "RTX5090": Gpu((12, 0), 170, 99 * 1024),
}
# What a forced kernel is built for when the device is not known, as in an export.
ANY_HOPPER = Gpu(HOPPER, 114, 227 * 1024, is_assumed=True)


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
