"""The same jobs in PyTorch: `torch.compile`, Liger Kernel and Cut Cross-Entropy."""

import importlib.util
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import inputs
from benchmarks.inputs import BONUS, CAP, MARGIN, QUERIES_AT_ONCE, SEQUENCE, SMOOTHING, TOP
from benchmarks.job import Job, Result


def sigmoid(x: Tensor, y: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(x.float(), y.float())


def positives(x: Tensor, indices: Tensor) -> Tensor:
    return sigmoid(x, torch.zeros_like(x, dtype=torch.bool).scatter_(1, indices, True))


def focal(x: Tensor, y: Tensor) -> Tensor:
    x, y = x.float(), y.float()
    entropy = functional.binary_cross_entropy_with_logits(x, y, reduction="none")
    miss = torch.lerp(x.sigmoid(), 1 - x.sigmoid(), y)
    return ((0.75 - 0.5 * y) * miss**2 * entropy).mean()


def distillation(x: Tensor, teacher: Tensor, temperature: float = 2) -> Tensor:
    log_q, log_p = (functional.log_softmax(z.float() / temperature, -1) for z in (x, teacher))
    return functional.kl_div(log_q, log_p, log_target=True, reduction="batchmean")


def siglip(images: Tensor, texts: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    logits = scale * (images @ texts.T).float() + bias
    return len(images) * sigmoid(logits, torch.eye(len(images), device=images.device))


def clip(images: Tensor, texts: Tensor, scale: Tensor) -> Tensor:
    logits, own = (
        scale * (images @ texts.T).float(),
        torch.arange(len(images), device=images.device),
    )
    return (functional.cross_entropy(logits, own) + functional.cross_entropy(logits.T, own)) / 2


def softmax_js(x: Tensor, teacher: Tensor) -> Tensor:
    logs = [functional.log_softmax(logits.float(), -1) for logits in (x, teacher)]
    log_m = torch.logaddexp(*logs) - math.log(2)
    return sum((log_x.exp() * (log_x - log_m)).sum(-1) for log_x in logs).mean() / 2


def softmax_focal(x: Tensor, indices: Tensor) -> Tensor:
    surprise = functional.cross_entropy(x.float(), indices, reduction="none")
    return ((1 - (-surprise).exp()) ** 2 * surprise).mean()


def asymmetric(x: Tensor, y: Tensor) -> Tensor:
    x, y = x.float(), y.float()
    m = (x.sigmoid() - 0.05).clamp(min=0)
    return (-y * functional.logsigmoid(x) - (1 - y) * m**4 * torch.log1p(-m)).mean()


def sparse(x: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    listed = x.gather(-1, indices).float()
    return (values * (x.float().logsumexp(-1, keepdim=True) - listed)).sum(-1).mean()


def _advantages(labels: Tensor) -> Tensor:
    return 0.5 + (torch.arange(len(labels), device=labels.device) // SEQUENCE).sin()


def policy(h: Tensor, w: Tensor, labels: Tensor, bonus: float = 0) -> Tensor:
    log_p, advantage = (h @ w.T).float().log_softmax(-1), _advantages(labels)
    own = log_p.gather(-1, labels.clamp(min=0)[:, None])[:, 0]
    ratio = (own - own.detach()).exp()
    terms = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    if bonus:
        terms = terms + bonus * (log_p.exp() * log_p).sum(-1)
    return torch.where(labels >= 0, terms, 0).sum() / (labels >= 0).sum()


def smoothed_head(h: Tensor, w: Tensor, labels: Tensor) -> Tensor:
    logits = CAP * ((h @ w.T).float() / CAP).tanh()
    return functional.cross_entropy(logits, labels, label_smoothing=SMOOTHING)


def top_k_head(h: Tensor, w: Tensor, labels: Tensor) -> Tensor:
    indices = (labels[:, None] + 97 * torch.arange(TOP, device=labels.device)) % len(w)
    return sparse(h @ w.T, indices, h.new_full((), 1 / TOP))


def filtered_head(h: Tensor, w: Tensor, labels: Tensor, seen: Tensor, ids: Tensor) -> Tensor:
    logits = h @ w.T
    own = logits.gather(-1, labels[:, None]).float() - MARGIN
    others = logits.scatter(-1, seen, -math.inf).masked_fill(ids == ids[labels][:, None], -math.inf)
    return (torch.logaddexp(others.float().logsumexp(-1, keepdim=True), own) - own).mean()


def top(k: int, h: Tensor, w: Tensor, _: Tensor) -> Tensor:
    return torch.cat([(block @ w.T).topk(k).values for block in h.split(QUERIES_AT_ONCE)])


# These take a layer's weight as PyTorch keeps it: [C, D].
HEADS: dict[str, Callable[..., Tensor]] = {
    "head": lambda h, w, labels: functional.cross_entropy((h @ w.T).float(), labels),
    "policy": policy,
    "policy_and_entropy": partial(policy, bonus=BONUS),
    "smoothed_head": smoothed_head,
    "top_k_head": top_k_head,
    "filtered_head": filtered_head,
    "top_10": partial(top, 10),
    "top_100": partial(top, 100),
}
MEANS: dict[str, Callable[..., Tensor]] = {
    "sigmoid": sigmoid,
    "positives": positives,
    "focal": focal,
    "binary": functional.binary_cross_entropy,
    "kl": partial(functional.kl_div, reduction="batchmean"),
    "integer": lambda x, indices: functional.cross_entropy(x.float(), indices),
    "distillation": distillation,
    "two_heads": lambda h, w, g, v: distillation(h @ w, g @ v, temperature=1),
    "linear": lambda features, w, indices: w.shape[1] * positives(features @ w, indices),
    "siglip": siglip,
    "clip": clip,
    "softmax_js": softmax_js,
    "softmax_focal": softmax_focal,
    "asymmetric": asymmetric,
    "sparse": sparse,
    **HEADS,
}


def _contenders(name: str, tensors: list[Tensor]) -> list[tuple[str, Callable[..., Tensor]]]:
    """A name that comes several times keeps its best time."""
    if not tensors[0].is_cuda:
        return [("PyTorch eager", MEANS[name])]
    torch.compiler.reset()
    torch.set_float32_matmul_precision("high")  # TensorFloat-32, which is JAX's default.
    found = [("torch.compile", torch.compile(MEANS[name], dynamic=False))]
    if tensors[0].dtype == torch.float32 and name == "head":  # The others take half precision.
        return found
    if name == "head" and importlib.util.find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        found.append(("Cut Cross-Entropy", partial(linear_cross_entropy, filter_eps=None)))
    if not importlib.util.find_spec("liger_kernel"):
        return found
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction
    from liger_kernel.transformers.cross_entropy import LigerCrossEntropyLoss
    from liger_kernel.transformers.jsd import LigerJSD

    def in_chunks(count: int, h: Tensor, w: Tensor, labels: Tensor) -> Tensor:
        defaults = (
            None,
            None,
            -100,
            0.0,
            0.0,
            "mean",
            None,
            False,
            None,
            False,
            False,
            False,
            None,
            None,
        )
        chunk_mem_const = math.ceil(len(w) / (count * w.shape[1]))
        return LigerFusedLinearCrossEntropyFunction.apply(h, w, labels, *defaults, chunk_mem_const)[
            0
        ]

    def js(*logits: Tensor) -> Tensor:
        return LigerJSD()(*(functional.log_softmax(x.float(), -1) for x in logits))

    def grpo(h: Tensor, w: Tensor, labels: Tensor) -> Tensor:
        tokens, advantages = labels.view(-1, SEQUENCE), _advantages(labels)[::SEQUENCE]
        options = {"use_ref_model": False, "chunk_size": len(tokens), "loss_type": "bnpo"}
        loss = LigerFusedLinearGRPOLoss(beta=0.0, **options)
        return loss(h.view(*tokens.shape, -1), w, tokens, torch.ones_like(tokens), advantages)[0]

    # Last, because Liger's cross-entropy overwrites the logits.
    liger = {"integer": [LigerCrossEntropyLoss()], "softmax_js": [js], "policy": [grpo]}
    liger["head"] = [partial(in_chunks, count) for count in (1, 2, 4, 8)]
    return found + [("Liger", function) for function in liger.get(name, [])]


def measure(job: Job) -> dict[str, Result]:
    if job.torch is None:
        return {}
    tensors = [torch.from_dlpack(array).clone() for array in inputs.draw(job.inputs)]
    tensors = [t.long() if t.dtype == torch.int32 else t for t in tensors]
    if job.torch in HEADS:
        tensors[1] = tensors[1].T.contiguous()
    moving = [t.requires_grad_() for t in tensors[: job.moving]]
    on_gpu = tensors[0].is_cuda

    def step(mean: Callable[..., Tensor]) -> list[Tensor]:
        loss = mean(*tensors)
        return [loss.detach(), *(torch.autograd.grad(loss, moving) if moving else ())]

    def wait(_: Any) -> None:
        if on_gpu:
            torch.cuda.synchronize()

    results: dict[str, Result] = {}
    for name, mean in _contenders(job.torch, tensors):
        call = partial(step, mean)
        checks = [float(torch.linalg.vector_norm(t, dtype=torch.float64)) for t in call()[:2]]
        time = job.microseconds({name: call}, wait)[name]
        if name not in results or time < results[name].microseconds:
            results[name] = Result(time, _temporary_bytes(call) if on_gpu else None, checks)
    if on_gpu:
        torch.cuda.empty_cache()
    return results


def _temporary_bytes(call: Callable[[], list[Tensor]]) -> int:
    torch.cuda.reset_peak_memory_stats()
    _outputs = call()  # Held, so that they do not count.
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
