"""Settings that follow the device unless a recipe gives them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amgn.nn.precision import has_bf16, packs
from amgn_train.recipe import Recipe

_ON_A_CPU = {"micro_batch_size": 8, "log_steps": 1, "pad_lengths": False, "prefetch": False}
_ON_A_GPU = {"log_steps": 50, "pad_lengths": True, "prefetch": True}  # The micro-batch follows its memory.
_BYTES_PER_WEIGHT = 16  # Beside the weight itself: its gradient, two moments, and the optimizer's copy.
_HEADROOM = 2  # For the backward pass's own tensors, CUDA graphs, fragmentation and dev scoring.


def for_device(recipe: Recipe, device: torch.device) -> Recipe:
    """The recipe with what it leaves open decided."""
    defaults: dict[str, Any] = _ON_A_GPU if device.type == "cuda" else _ON_A_CPU
    defaults = defaults | ({"pad_lengths": True} if recipe.frozen else {})
    changes = {key: value for key, value in defaults.items() if getattr(recipe, key) is None}
    if recipe.precision == "auto":
        changes["precision"] = "bf16" if has_bf16(device) else "fp32"
    return recipe.model_copy(update=changes)


def packs_frozen_layers(recipe: Recipe, device: torch.device) -> bool:
    """Whether the layers beneath adapters may keep their weights in oneDNN's layout."""
    return packs(recipe.precision, device) and not (recipe.wants_deepspeed or recipe.compile)


def free_bytes(device: torch.device) -> int:
    """A GPU's memory that this process could still use."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def largest_micro_batch(model: nn.Module, forward: Callable[[int], object], free: int) -> int:
    """How many examples fit in `free` bytes, and at least 1. `forward` runs so many of the longest."""
    one, two = (_saved_bytes(forward, count) for count in (1, 2))
    each = max(two - one, 1)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return max((free - (one - each) - _BYTES_PER_WEIGHT * trained) // (_HEADROOM * each), 1)


def _saved_bytes(forward: Callable[[int], object], count: int) -> int:
    """What a forward pass keeps for its backward pass."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward(count)
    return sum(sizes.values())
