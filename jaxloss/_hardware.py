"""Whether this process can run Mosaic GPU kernels at all."""

import jax

HOPPER = (9, 0)
_OLDEST_JAX = (0, 11)


def compute_capability() -> tuple[int, ...] | None:
    """The lowest CUDA compute capability among the devices, or None if they are not CUDA's."""
    devices = jax.local_devices()
    if "cuda" not in devices[0].client.platform_version.lower():
        return None
    return min(tuple(map(int, device.compute_capability.split("."))) for device in devices)


def multiprocessors() -> int:
    """An H100's count stands in when compiling for a GPU that is not here."""
    return getattr(jax.local_devices()[0], "core_count", 132)


def obstacle(forced: bool) -> str | None:
    """Lowering succeeds for GPUs that cannot run a kernel, so this asks at trace time."""
    capability = compute_capability()
    if capability is None:
        return f"the kernels need an NVIDIA GPU, and JAX is running on {jax.default_backend()}"
    if capability < HOPPER:
        found = ".".join(map(str, capability))
        return f"the kernels need compute capability 9.0 or more, and this GPU has {found}"
    if jax.__version_info__ < _OLDEST_JAX:
        return f"the kernels need JAX 0.11 or newer, and this is {jax.__version__}"
    if capability != HOPPER and not forced:
        return "the kernels have been measured on Hopper alone"
    return None
