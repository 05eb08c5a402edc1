"""The optimizers, and the learning-rate schedule."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from amgn.errors import UserError
from amgn.nn.trainable import Trainable
from amgn_train.recipe import Recipe, Schedule

MOMENTS = ("exp_avg", "exp_avg_sq")
_BERT_EPSILON = 1e-6


class BertAdam(torch.optim.AdamW):
    """AdamW without bias correction.

    The correction vanishes as the step count grows, so a count that starts high removes it and
    keeps torch's fused kernel.
    """

    def __init__(self, groups: Any) -> None:
        super().__init__(groups, eps=_BERT_EPSILON, fused=True)

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and not self.state[parameter]:
                    self.state[parameter].update({key: torch.zeros_like(parameter) for key in MOMENTS})
                    self.state[parameter]["step"] = torch.tensor(1e6, device=parameter.device)
        return super().step(closure)


def optimizer_class(recipe: Recipe, device: torch.device) -> Callable[[Any], torch.optim.Optimizer]:
    if recipe.optimizer == "bertadam":
        return BertAdam
    if recipe.optimizer == "adamw":
        return partial(torch.optim.AdamW, fused=True)
    if recipe.optimizer == "sgd":
        return torch.optim.SGD
    try:
        from apex.optimizers import FusedAdam
    except ImportError as error:
        raise UserError(
            f"optimizer=apex needs NVIDIA's apex, built from github.com/NVIDIA/apex ({error}). "
            "The `apex` on PyPI is an unrelated package. optimizer=bertadam computes the same updates."
        ) from None
    if device.type != "cuda" or recipe.offload_optimizer:
        raise UserError("optimizer=apex runs only on a GPU, and without offload_optimizer")
    try:
        FusedAdam([nn.Parameter(torch.zeros(1))])
    except (RuntimeError, ImportError) as error:
        raise UserError(
            f"optimizer=apex needs apex built with its CUDA extensions ({error}). "
            "optimizer=bertadam computes the same updates."
        ) from None
    return partial(FusedAdam, bias_correction=False, eps=_BERT_EPSILON)


def build_optimizer(model: Trainable, recipe: Recipe, schedule: Schedule, device: torch.device) -> Any:
    """Biases and normalisation weights do not decay. New layers take the head rate."""
    pretrained = {parameter for module in model.pretrained() for parameter in module.parameters()}
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in (p for p in model.parameters() if p.requires_grad):
        head_rate = None if parameter in pretrained else schedule.head_learning_rate
        decay = recipe.weight_decay if parameter.ndim > 1 else 0.0
        groups.setdefault((head_rate or schedule.learning_rate, decay), []).append(parameter)
    return optimizer_class(recipe, device)(
        [
            {"params": group, "lr": lr, "peak_lr": lr, "weight_decay": decay}
            for (lr, decay), group in groups.items()
        ]
    )


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """Linear up, then linear down; never zero within the run."""
    rising = int(warmup * steps)
    return (step + 1) / rising if step < rising else (steps - step) / (steps - rising)


def step_count(optimizer: torch.optim.Optimizer) -> float:
    """The count behind Adam's bias correction, which leaves out the steps that loss scaling skipped."""
    return max((float(state["step"]) for state in optimizer.state.values() if "step" in state), default=0.0)


def set_step_count(optimizer: torch.optim.Optimizer, count: float) -> None:
    for state in optimizer.state.values():
        if "step" in state:
            state["step"].fill_(count)
