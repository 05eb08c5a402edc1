"""Every use of torch's private functions and every branch on its release, so that only this file breaks."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

F = TypeVar("F", bound=Callable[..., Any])

COMPILER_TRACES = torch.__version__ >= "2.11"  # Each older compiler fails on some of this package's Python.


def entry_point(function: F) -> F:
    """Marks what users' code calls. An older torch.compile ends its graph there, and runs it eagerly."""
    return function if COMPILER_TRACES else torch.compiler.disable(function)


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asked outside the trace, within which torch 2.11 says yes under torch.compile too."""
    if hasattr(torch.compiler, "is_exporting"):
        return torch.compiler.is_exporting()
    return torch.compiler._is_compiling_flag  # Until torch had that function, only an export set this.


def is_traced(tensor: Tensor) -> bool:
    """Whether a compiler, a tracer or a transform needs to see the operator."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state() is not None
    )


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_storage(tensor: Tensor) -> bool:
    """False for a tensor that stands for a batch of gradients."""
    return torch._C._has_storage(tensor)


def version(tensor: Tensor) -> int | None:
    """A count of the tensor's changes in place, or None for an inference tensor, which keeps none."""
    return None if tensor.is_inference() else tensor._version


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    """A copy of nested tuples, lists and dicts, with `function` applied to each tensor."""
    return tree_map_only(Tensor, function, nested)


def assert_async(condition: Tensor, message: str) -> None:
    """Raise if a one-element tensor is false. A GPU does so later, so the host need not wait for it."""
    torch._assert_async(condition, message)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """`target.copy_(source)` for each pair. On a GPU, pairs of like dtypes and layouts share one launch."""
    torch._foreach_copy_(targets, sources)


def run_when_ready(tensor: Any) -> Tensor:
    """Have autograd run the op that made it as soon as it can. It would leave an early op until the end."""
    tensor.grad_fn._set_sequence_nr(2**63)
    return tensor
