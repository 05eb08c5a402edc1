"""What the references do in place of the attention kernels: higher derivatives and transforms."""

import logging
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from amgn_kernels.runtime.arguments import no_autocast
from amgn_kernels.runtime.torch_private import has_storage

log = logging.getLogger("amgn_kernels")


@cache
def _warn(message: str) -> None:
    log.warning(message)


@torch.compiler.assume_constant_result
def warn_once(message: str) -> None:
    """Log a warning the first time. torch.compile does so while it traces."""
    _warn(message)


def needs_reference(*upstream: Tensor | None) -> bool:
    """Whether a backward pass will itself be differentiated, or runs on a batch of gradients."""
    return torch.is_grad_enabled() or any(grad is not None and not has_storage(grad) for grad in upstream)


def reference_gradients(
    name: str,
    reference: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
    upstream: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradients of the `wanted` inputs of `reference(*inputs)`, given those of its results."""
    warn_once(f"{name} runs its slow reference for second derivatives and for batches of gradients")
    create_graph = torch.is_grad_enabled()
    given = [grad for grad in upstream if grad is not None]
    with torch.enable_grad(), no_autocast(given[0].device):
        # With a view for each, an input gets no gradient through another that was computed from it.
        views = [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        results = [out for out, grad in zip(reference(*views), upstream, strict=True) if grad is not None]
        leaves = [view for view, want in zip(views, wanted, strict=True) if want and view is not None]
        grads = iter(
            torch.autograd.grad(results, leaves, given, create_graph=create_graph, allow_unused=True)
        )
    return [next(grads) if want else None for want in wanted]
