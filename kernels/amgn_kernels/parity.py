"""Judging a backend against the float64 reference. The tests, the benchmarks and the doctor use this."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amgn_kernels import reference
from amgn_kernels.ops.hop.op import group_update, hop_update
from amgn_kernels.ops.relation_attention.arguments import Options
from amgn_kernels.ops.relation_attention.op import relation_attention

Op = Callable[..., Tensor]
Groups = Sequence[Sequence[int]]

# Where PyTorch happens to be exact, a few roundings at the size of the results are still allowed.
_ROUNDINGS = {torch.float32: 16, torch.float16: 2, torch.bfloat16: 2}


def _rounding(dtype: torch.dtype) -> float:
    return _ROUNDINGS[dtype] * torch.finfo(dtype).eps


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


class ParityCheck:
    """An op may be twice as far from `oracle` in float64 as `oracle` itself is in the inputs' dtype."""

    def __init__(self, oracle: Op, inputs: dict[str, Tensor], upstream: Tensor) -> None:
        self._names, self._inputs, self._upstream = (
            ("output", *inputs),
            [tensor.detach() for tensor in inputs.values()],
            upstream,
        )
        self._exact = results(oracle, [tensor.double() for tensor in self._inputs], upstream)
        self._plain = results(oracle, self._inputs, upstream)

    def __call__(self, op: Op, *, backward: bool = True) -> list[Error]:
        """The error of the output, and with `backward` of each gradient."""
        rounding = _rounding(self._upstream.dtype)
        # A softmax's gradient is a difference of terms this large, and may cancel to nothing.
        terms = _size(self._upstream) * _size(self._exact[0])
        with torch.set_grad_enabled(backward):
            ours = results(op, self._inputs, self._upstream) if backward else [op(*self._inputs)]
        errors = []
        for name, want, plain, got in zip(self._names, self._exact, self._plain, ours, strict=backward):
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
    margin = 4 * _rounding(nodes.dtype)
    nodes, score, proj = nodes.double(), score.double(), proj.double()
    receiver, sender = reference.node_scores(nodes, score)
    weights = reference.attention_weights(receiver, sender, edges, options)[:, 0]
    projected = weights.sum(1) @ nodes @ proj.T
    raw = (receiver[..., None] + sender[..., None, :])[:, 0]
    near = (raw.abs() < 1e-5 * _size(raw)) & (weights > 0)  # Scores are float32 in every backend.
    receives = weights.sum((1, 3)) > 0
    clear = projected.abs() > margin * projected.square().mean(-1, keepdim=True).sqrt()
    return (clear & ~near.any(3).any(1)[..., None]) | ~receives[..., None]


def update_check(
    nodes: Tensor, edges: Tensor, score: Tensor, proj: Tensor, relations: Sequence[int], slope: float = 0.2
) -> ParityCheck:
    """Checks an `op(nodes, score_weight, proj_weight)` as a `group_update`, forward and backward."""
    options = Options(tuple(relations), slope)
    upstream = torch.randn_like(nodes) * away_from_kinks(nodes, edges, score, proj, options)
    oracle = bind_update(edges, relations, negative_slope=slope, backend="reference")
    return ParityCheck(oracle, {"nodes": nodes, "score_weight": score, "proj_weight": proj}, upstream)


def bind_update(edges: Tensor, relations: Sequence[int], **options: Any) -> Op:
    return lambda nodes, score, proj: group_update(nodes, edges, score, proj, relations=relations, **options)


def bind_hop(edges: Tensor, groups: Groups, **options: Any) -> Op:
    """`op(nodes, *weights)`, where the weights are a score weight and a projection for each group."""
    return lambda nodes, *weights: hop_update(
        nodes, edges, weights[::2], weights[1::2], groups=groups, **options
    )


class HopParityCheck:
    """Checks a `make(edges, groups)` that gives ops like `bind_hop`'s.

    Rounding in one update can flip a ReLU in the next, so no upstream gradient avoids all the kinks of a hop.
    Each update's gradients are therefore held to float64 alone, and a fused hop's to those updates in turn.
    """

    def __init__(self, edges: Tensor, groups: Groups, inputs: Sequence[Tensor]) -> None:
        self._edges, self._groups, self._inputs = edges, groups, [tensor.detach() for tensor in inputs]
        nodes, *weights = self._inputs
        self._updates = [
            update_check(nodes, edges, weights[2 * u], weights[2 * u + 1], group)
            for u, group in enumerate(groups)
        ]
        self._upstream = torch.randn_like(nodes)
        named = {f"input {index}": tensor for index, tensor in enumerate(self._inputs)}
        self._whole = ParityCheck(bind_hop(edges, groups, backend="reference"), named, self._upstream)

    def __call__(
        self, make: Callable[[Tensor, Groups], Op], *, backward: bool = True, fused: bool = True
    ) -> list[Error]:
        """Without `fused`, the hop is its updates in turn by construction, and is not compared with them."""
        whole, updates = (
            make(self._edges, self._groups),
            [make(self._edges, [group]) for group in self._groups],
        )
        errors = self._whole(whole, backward=False)
        for check, update in zip(self._updates, updates, strict=True):
            errors += check(update, backward=backward)
        if backward and fused:
            expected = results(partial(in_turn, updates), self._inputs, self._upstream)
            found = results(whole, self._inputs, self._upstream)
            for index, (got, want) in enumerate(zip(found, expected, strict=True)):
                error = _size(got - want) / (_size(want) or 1.0)
                errors.append(Error(f"result {index} of the whole hop", error, _rounding(want.dtype)))
        return errors


def in_turn(updates: Sequence[Op], nodes: Tensor, *weights: Tensor) -> Tensor:
    """Apply each `update(nodes, score_weight, proj_weight)`, with the next two weights."""
    for u, update in enumerate(updates):
        nodes = update(nodes, *weights[2 * u : 2 * u + 2])
    return nodes


def compare_attention(
    backend: str, receiver: Tensor, sender: Tensor, values: Tensor, edges: Tensor, **options: Any
) -> list[Error]:
    """One backend of `relation_attention` against the reference, with the same dropout."""
    upstream = torch.randn(*values.shape[:2], *values.shape[-2:], dtype=values.dtype, device=values.device)

    def attend(backend: str, receiver: Tensor, sender: Tensor, values: Tensor) -> Tensor:
        with torch.random.fork_rng([values.device] if values.is_cuda else []):
            return relation_attention(receiver, sender, values, edges, backend=backend, **options)

    inputs = {"receiver_score": receiver, "sender_score": sender, "values": values}
    return ParityCheck(partial(attend, "reference"), inputs, upstream)(partial(attend, backend))


def require(errors: Sequence[Error]) -> float:
    """The largest error. Raises AssertionError if any is over its allowance."""
    if failed := [error for error in errors if not error.ok]:
        raise AssertionError(f"differs from the reference: {failed}")
    return max(error.error for error in errors)
