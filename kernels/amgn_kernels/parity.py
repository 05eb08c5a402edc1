"""Judging a backend against the float64 reference. The tests, the benchmarks and `amgn doctor` use this."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amgn_kernels import reference
from amgn_kernels.ops.hop_update import group_update
from amgn_kernels.ops.relation_attention import relation_attention
from amgn_kernels.options import Options

Op = Callable[..., Tensor]

# Where PyTorch happens to be exact, a few roundings at the size of the results are still allowed.
_ROUNDINGS = {torch.float32: 16, torch.float16: 2, torch.bfloat16: 2}


class Error(NamedTuple):
    """Root-mean-square error of one tensor, as a fraction of its size."""

    name: str
    error: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed  # False for NaN.


def results(op: Op, inputs: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
    """The output, then the gradient of each input."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = op(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out.dtype), materialize_grads=True)]


def _size(tensor: Tensor) -> float:
    return float(tensor.double().square().sum() / max(tensor.numel(), 1)) ** 0.5


class Judge:
    """An op may be twice as far from `oracle` in float64 as `oracle` itself is in the inputs' dtype."""

    def __init__(self, oracle: Op, inputs: dict[str, Tensor], upstream: Tensor) -> None:
        self._names, self._inputs, self._upstream = ("output", *inputs), list(inputs.values()), upstream
        self._exact = results(oracle, [tensor.double() for tensor in self._inputs], upstream)
        self._plain = results(oracle, self._inputs, upstream)

    def __call__(self, op: Op) -> list[Error]:
        rounding = _ROUNDINGS[self._upstream.dtype] * torch.finfo(self._upstream.dtype).eps
        # A softmax's gradient is a difference of terms this large, and may cancel to nothing.
        terms = _size(self._upstream) * _size(self._exact[0])
        ours = results(op, self._inputs, self._upstream)
        errors = []
        for name, want, plain, got in zip(self._names, self._exact, self._plain, ours, strict=True):
            if (got.shape, got.dtype) != (plain.shape, plain.dtype):
                raise AssertionError(
                    f"{name} is {got.dtype} {got.shape}, expected {plain.dtype} {plain.shape}"
                )
            size = (_size(want) if name == "output" else max(_size(want), terms)) or 1.0
            errors.append(
                Error(name, _size(got - want) / size, max(2 * _size(plain - want) / size, rounding))
            )
        return errors


def away_from_kinks(nodes: Tensor, edges: Tensor, score: Tensor, proj: Tensor, options: Options) -> Tensor:
    """(B, N, D) bool: the units whose ReLU, and whose receiver's LeakyReLUs, rounding cannot flip."""
    margin = _ROUNDINGS[nodes.dtype] * torch.finfo(nodes.dtype).eps * 4
    nodes, score, proj = nodes.double(), score.double(), proj.double()
    receiver, sender = reference.node_scores(nodes, score)
    weights = reference.attention_weights(receiver, sender, edges, options)[:, 0]
    projected = weights.sum(1) @ nodes @ proj.T
    raw = (receiver[..., None] + sender[..., None, :])[:, 0]
    near = (raw.abs() < 1e-5 * _size(raw)) & (weights > 0)  # Scores are float32 in every backend.
    hears = weights.sum((1, 3)) > 0
    clear = projected.abs() > margin * projected.square().mean(-1, keepdim=True).sqrt()
    return (clear & ~near.any(3).any(1)[..., None]) | ~hears[..., None]


def update_judge(
    nodes: Tensor, edges: Tensor, score: Tensor, proj: Tensor, relations: Sequence[int], slope: float = 0.2
) -> Judge:
    """Judges an `op(nodes, score_weight, proj_weight)` as a `group_update`, forward and backward."""
    options = Options(tuple(relations), slope)
    upstream = torch.randn_like(nodes) * away_from_kinks(nodes, edges, score, proj, options)
    oracle = bind_update(edges, relations, negative_slope=slope, backend="reference")
    return Judge(oracle, {"nodes": nodes, "score_weight": score, "proj_weight": proj}, upstream)


def bind_update(edges: Tensor, relations: Sequence[int], **options: Any) -> Op:
    return lambda nodes, score, proj: group_update(nodes, edges, score, proj, relations=relations, **options)


def compare_attention(
    backend: str, receiver: Tensor, sender: Tensor, values: Tensor, edges: Tensor, **options: Any
) -> list[Error]:
    """One backend of `relation_attention` against the reference, with the same dropout."""
    upstream = torch.randn(*values.shape[:2], *values.shape[-2:], dtype=values.dtype, device=values.device)

    def attend(backend: str, receiver: Tensor, sender: Tensor, values: Tensor) -> Tensor:
        with torch.random.fork_rng([values.device] if values.is_cuda else []):
            return relation_attention(receiver, sender, values, edges, backend=backend, **options)

    inputs = {"receiver_score": receiver, "sender_score": sender, "values": values}
    return Judge(partial(attend, "reference"), inputs, upstream)(partial(attend, backend))


def require(errors: Sequence[Error]) -> float:
    """The largest error. Raises AssertionError if any is over its allowance."""
    if failed := [error for error in errors if not error.ok]:
        raise AssertionError(f"differs from the reference: {failed}")
    return max(error.error for error in errors)
