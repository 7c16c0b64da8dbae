"""The same jobs in PyTorch: eager, `torch.compile`, and Liger Kernel where it has one."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import inputs, timing
from benchmarks.jobs import Job, Result


def sigmoid(x: Tensor, y: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(x.float(), y.float())


def positives(x: Tensor, indices: Tensor) -> Tensor:
    return sigmoid(x, torch.zeros_like(x, dtype=torch.bool).scatter_(1, indices, True))


def focal(x: Tensor, y: Tensor) -> Tensor:
    x, y = x.float(), y.float()
    entropy = functional.binary_cross_entropy_with_logits(x, y, reduction="none")
    miss = torch.lerp(x.sigmoid(), 1 - x.sigmoid(), y)
    return ((0.75 - 0.5 * y) * miss**2 * entropy).mean()


def distillation(x: Tensor, teacher: Tensor) -> Tensor:
    log_q, log_p = (functional.log_softmax(logits.float() / 2, -1) for logits in (x, teacher))
    return functional.kl_div(log_q, log_p, log_target=True, reduction="batchmean")


def siglip(images: Tensor, texts: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    logits = scale * (images @ texts.T).float() + bias
    return len(images) * sigmoid(logits, torch.eye(len(images), device=images.device))


MEANS: dict[str, Callable[..., Tensor]] = {
    "sigmoid": sigmoid,
    "positives": positives,
    "focal": focal,
    "binary": functional.binary_cross_entropy,
    "kl": partial(functional.kl_div, reduction="batchmean"),
    "integer": lambda x, indices: functional.cross_entropy(x.float(), indices),
    "distillation": distillation,
    "linear": lambda features, w, indices: w.shape[1] * positives(features @ w, indices),
    "siglip": siglip,
}


def measure(job: Job) -> dict[str, Result]:
    if job.torch is None:
        return {}
    tensors = [torch.from_dlpack(array) for array in inputs.draw(job.inputs)]
    tensors = [t.long() if t.dtype == torch.int32 else t for t in tensors]
    moving = [t.requires_grad_() for t in tensors[: job.moving]]
    on_gpu = tensors[0].is_cuda

    torch.compiler.reset()
    contenders = {"PyTorch eager": MEANS[job.torch]}
    if on_gpu:
        contenders["torch.compile"] = torch.compile(MEANS[job.torch], dynamic=False)
    if on_gpu and job.torch == "integer" and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers.cross_entropy import LigerCrossEntropyLoss

        contenders["Liger"] = LigerCrossEntropyLoss()  # Last: it overwrites the logits.

    def step(mean: Callable[..., Tensor]) -> list[Tensor]:
        loss = mean(*tensors)
        return [loss.detach(), *(torch.autograd.grad(loss, moving) if moving else ())]

    def wait(_: Any) -> None:
        if on_gpu:
            torch.cuda.synchronize()

    results = {}
    for name, mean in contenders.items():
        call = partial(step, mean)
        checks = [float(torch.linalg.vector_norm(t, dtype=torch.float64)) for t in call()[:2]]
        time = timing.microseconds({name: call}, wait)[name]
        results[name] = Result(time, _temporary_bytes(call) if on_gpu else None, checks)
    if on_gpu:
        torch.cuda.empty_cache()
    return results


def _temporary_bytes(call: Callable[[], list[Tensor]]) -> int:
    torch.cuda.reset_peak_memory_stats()
    _outputs = call()  # Held, so that they do not count.
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
