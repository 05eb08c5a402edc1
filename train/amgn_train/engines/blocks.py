"""A model's many weights as a few flat blocks. ZeRO's work on the host is for each tensor that it holds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from amgn_kernels.runtime.torch_private import run_when_ready

_MATRICES = 24  # In a block: four of BERT's layers, whose gradients travel while the next four are computed.


def _runs(group: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """Neighbours in the model, which get their gradients at about the same time."""
    run, matrices = list[nn.Parameter](), 0
    for parameter in group:
        if matrices == _MATRICES:
            yield run
            run, matrices = [], 0
        run.append(parameter)
        matrices += parameter.ndim > 1
    yield run


def _alignment(tensor: Tensor) -> int:
    """The largest power of two that divides its size. Laid out by it, each tensor starts at a multiple."""
    return tensor.numel() & -tensor.numel()


class Blocks(nn.Module):
    """Stands in for a model and takes over its optimizer, which then updates the blocks.

    The model's own parameters share their memory, and get no gradients.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        self.model, self.blocks = model, nn.ParameterList()
        self.members: dict[nn.Parameter, list[nn.Parameter]] = {}
        for group in optimizer.param_groups:
            blocks = map(self._add, _runs(group["params"]))
            group["params"] = sorted(blocks, key=_alignment, reverse=True)
        self._places: dict[Tensor, list[tuple[Any, str]]] = {
            p: [] for run in self.members.values() for p in run
        }
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                if parameter in self._places:
                    self._places[parameter].append((module._parameters, name))
        self._sizes = {block: [p.numel() for p in run] for block, run in self.members.items()}
        self.point_model_at_blocks()

    def _add(self, run: list[nn.Parameter]) -> nn.Parameter:
        run.sort(key=_alignment, reverse=True)
        block = nn.Parameter(torch.cat([parameter.detach().flatten() for parameter in run]))
        self.blocks.append(block)
        self.members[block] = run
        return block

    def join(self, block: nn.Parameter, value: Callable[[nn.Parameter], Tensor]) -> Tensor:
        """A tensor like the block, of the `value` of each of its parameters."""
        return torch.cat([value(parameter).flatten() for parameter in self.members[block]])

    def split(self, block: nn.Parameter, flat: Tensor) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """Each of a block's parameters with its part of `flat`, a tensor like that block."""
        for parameter, part in zip(self.members[block], flat.split(self._sizes[block]), strict=True):
            yield parameter, part.view(parameter.shape)

    def point_model_at_blocks(self) -> None:
        """Call this again whenever the blocks have been moved or cast."""
        for block in self.members:
            for parameter, part in self.split(block, block.detach()):
                parameter.data = part

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """For one pass and its backward pass, the model computes with views of the blocks."""
        try:
            for block in self.members:
                parts = block.split(self._sizes[block])
                run_when_ready(parts[0])
                for parameter, part in zip(self.members[block], parts, strict=True):
                    view = part if parameter.ndim == 1 else run_when_ready(part.view(parameter.shape))
                    for parameters, name in self._places[parameter]:
                        parameters[name] = view
            yield
        finally:
            for own, places in self._places.items():
                for parameters, name in places:
                    parameters[name] = own

    def forward(self, batch: Any) -> Any:
        return self.model(batch)
