"""Comparing a layer's own code with an adapter's.

Many projects copy a class and change it, so its name proves nothing.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from amgn_kernels.adapters.common import Forward, NotCovered, is_unhooked, own_forward
from amgn_kernels.adapters.settings import Family, own_code, read_names
from amgn_kernels.runtime.torch_private import map_tensors

FEW_NODES, MANY_NODES = 9, 40


def trials(large: float) -> list[tuple[int, float]]:
    """Each probe's number of nodes and scale of features. A cap on degrees or scores shows only in some."""
    return [(FEW_NODES, 1.0), (MANY_NODES, 1.0), (MANY_NODES, large)]


def features(*shape: int, scale: float, dtype: torch.dtype = torch.float64) -> Tensor:
    """(..., nodes, width), in which the last node is zeros, as padding is."""
    rows = torch.randn(shape, dtype=dtype) * scale
    rows[..., -1, :] = 0
    return rows


def edges_with_a_hub(nodes: int) -> Tensor:
    """A directed edge_index. Node 0 is linked both ways to all but the last node, which has no edge."""
    star = torch.stack([torch.arange(nodes - 1), torch.zeros(nodes - 1, dtype=torch.long)])
    return torch.cat([star, star.flip(0), torch.randint(nodes - 1, (2, 3 * nodes))], 1)


def awkward(*shape: int, largest: float) -> Tensor:
    """Zeros, and numbers of either sign from the least to `largest`, so that no threshold can hide."""
    sizes = torch.tensor([0, torch.finfo(torch.float32).tiny, 0.3, 1, 2, largest], dtype=torch.float64)
    values, count = torch.cat([sizes, -sizes[[1, 2, 3]]]), torch.Size(shape).numel()
    return values[torch.randperm(count) % len(values)].view(shape)


def _check_numbers(layer: nn.Module, family: Family) -> None:
    """A whole number in its code may be a size at which it changes course, which no probe would reach."""
    widths = {size for parameter in layer.parameters() for size in parameter.shape}
    numbers = [constant for code in own_code(layer) for constant in code.co_consts]
    numbers += [vars(layer).get(name) for name in read_names(layer).difference(family.reads)]
    for number in numbers:
        if type(number) is int and number >= MANY_NODES - 1 and number not in widths:
            raise NotCovered(
                f"its code uses the number {number}, and may change course on a graph that large"
            )


def _buffers(layer: nn.Module) -> list[Tensor]:
    """With the tensors that it holds as plain attributes."""
    return [*layer.buffers(), *(value for value in vars(layer).values() if isinstance(value, Tensor))]


@contextmanager
def probing(layer: nn.Module, dtype: torch.dtype, family: Family) -> Iterator[Any]:
    """A copy of `layer` on the CPU, in which every tensor is random. The random state is left as it was."""
    _check_numbers(layer, family)
    for name, part in layer.named_children():
        if name not in family.calls and not all(map(is_unhooked, part.modules())):
            raise NotCovered(f"its `{name}` has hooks, which the fused layer would not run")
    try:
        with (
            torch.random.fork_rng([]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            twin = copy.deepcopy(layer).to("cpu", dtype).requires_grad_()
            torch.default_generator.manual_seed(0)
            for parameter in twin.parameters():
                parameter.data.normal_(std=max(parameter.shape, default=1) ** -0.5)
            for tensor in _buffers(twin):
                if tensor.is_floating_point():
                    tensor.data.uniform_(0.5, 1.5)
            yield twin
    except (
        AssertionError,
        AttributeError,
        IndexError,
        KeyError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise NotCovered(f"it could not be checked against {family.title} ({error})") from error


def _attributes(layer: nn.Module) -> dict[str, list[Any]]:
    """What the layer, its parts and its class hold, down to the items of their lists and dicts."""
    found = {}
    for prefix, owner in (*layer.named_modules(), ("__class__", type(layer))):
        for name, value in vars(owner).items():
            items = (
                value.values()
                if isinstance(value, Mapping)
                else value
                if isinstance(value, list | set)
                else ()
            )
            if value is not None:
                found[f"{prefix}.{name}".lstrip(".")] = [value, *items]
    return found


def _outcome(layer: nn.Module, forward: Forward | None, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """The results, all gradients, which of them are None, and the buffers."""
    leaves: list[Tensor] = list(layer.parameters())

    def leaf(tensor: Tensor) -> Tensor:
        tensor = tensor.clone()
        if tensor.is_floating_point():
            leaves.append(tensor.requires_grad_())
        return tensor

    args, kwargs = map_tensors(leaf, (args, kwargs))
    before = _attributes(layer)
    torch.default_generator.manual_seed(1)
    out = forward(layer, "reference", *args, **kwargs) if forward else own_forward(layer)(*args, **kwargs)
    for name, held in _attributes(layer).items():
        if list(map(id, held)) != list(map(id, before.get(name, ()))):
            raise NotCovered(f"it stores `{name}` when it is called, which the fused layer would not")
    torch.default_generator.manual_seed(2)
    losses: list[Tensor] = []
    map_tensors(lambda t: losses.extend([(t * torch.randn(t.shape)).sum()] * t.requires_grad), out)
    grads = torch.autograd.grad(losses, leaves, allow_unused=True)
    given = torch.cat([grad.flatten() for grad in grads if grad is not None])
    return out, given, torch.tensor([grad is None for grad in grads]), _buffers(layer)


def agrees(layer: nn.Module, forward: Forward, *args: Any, **kwargs: Any) -> bool:
    """Whether `forward` gives the results, gradients and buffers of the layer's own code, in both modes."""
    return all(
        _close(
            *(_outcome(copy.deepcopy(layer).train(training), run, args, kwargs) for run in (None, forward))
        )
        for training in (False, True)
    )


def _close(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, Tensor) and isinstance(ours, Tensor):
        if theirs.shape != ours.shape:
            return False
        if not theirs.is_floating_point():
            return torch.equal(theirs, ours)
        return bool((theirs - ours).norm() <= torch.finfo(theirs.dtype).eps ** 0.5 * theirs.norm())
    if type(theirs) is not type(ours) or not isinstance(theirs, tuple | list) or len(theirs) != len(ours):
        return False
    return all(map(_close, theirs, ours))
