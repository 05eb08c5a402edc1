"""The DeepSpeed ZeRO engine. No other module imports DeepSpeed."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import deepspeed
import torch
from deepspeed import utils
from deepspeed.runtime.config import DeepSpeedConfig
from torch import Tensor, nn
from torch.nn import functional as F

from amgn.errors import UserError
from amgn.utils.json_text import load_object
from amgn_train.engines.base import DTYPES, FP16_HOPELESS, INITIAL_LOSS_SCALE, LOSS_SCALE_WINDOW
from amgn_train.engines.blocks import Blocks
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe, flatten, merge

_DEFAULT_STAGE = 2
_OWNED = ("optimizer", "scheduler")
_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")

utils.logger.setLevel(logging.WARNING)
# This op serves only inference. On a CPU it would take a minute to compile, and leave shared memory behind.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    """Files written for Hugging Face's Trainer say "auto" where the trainer decides."""
    return {k: _without_auto(v) if isinstance(v, dict) else v for k, v in settings.items() if v != "auto"}


def _users_config(recipe: Recipe) -> dict[str, Any]:
    path = recipe.deepspeed_config
    if path is None:
        return {}
    config = _without_auto(load_object(path))
    if clashes := [key for key in (*_OWNED, *_BATCH) if key in config]:
        raise UserError(
            f"{path} sets {', '.join(clashes)}, which the recipe decides. Remove them, and use --set."
        )
    theirs = flatten(config)
    for precision in ("fp16", "bf16"):
        if theirs.get(f"{precision}.enabled") not in (None, precision == recipe.precision):
            raise UserError(f"{path} disagrees with precision={recipe.precision} about {precision}")
    for setting, key, wanted in (
        ("zero_stage", "zero_optimization.stage", recipe.zero_stage),
        ("max_grad_norm", "gradient_clipping", recipe.max_grad_norm),
        (
            "offload_optimizer",
            "zero_optimization.offload_optimizer.device",
            recipe.offload_optimizer and "cpu",
        ),
    ):
        if wanted and setting in recipe.model_fields_set and theirs.get(key) not in (None, wanted):
            raise UserError(f"{path} disagrees with {setting}={getattr(recipe, setting)}")
    return config


def deepspeed_config(recipe: Recipe, parts: int) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": recipe.zero_stage or _DEFAULT_STAGE,
        # The default buckets of 5e8 elements would hold a whole RoBERTa-large.
        "reduce_bucket_size": 50_000_000,
        "allgather_bucket_size": 50_000_000,
        "overlap_comm": torch.cuda.is_available(),  # Gradients travel while the backward pass goes on.
    }
    if recipe.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    ours: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": recipe.micro_batch_size or 1,
        "gradient_accumulation_steps": parts,
        "gradient_clipping": recipe.max_grad_norm,
        "zero_optimization": zero,
        "timers": {"throughput": {"enabled": False}},  # It waits for the device twice in each pass.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": recipe.precision == "bf16"},
        "fp16": {
            "enabled": recipe.precision == "fp16",
            "initial_scale_power": INITIAL_LOSS_SCALE.bit_length() - 1,
            "loss_scale_window": LOSS_SCALE_WINDOW,
            "hysteresis": 1,
        },
    }
    if parts > 1:  # A sum of passes in 16 bits would lose the small ones.
        ours["data_types"] = {"grad_accum_dtype": "fp32"}
    return merge(ours, _users_config(recipe))


def zero_stage(recipe: Recipe) -> int:
    """The stage that will run, which the user's own file may give."""
    return deepspeed_config(recipe, 1)["zero_optimization"]["stage"]


def check_settings(recipe: Recipe) -> None:
    """Refuse what DeepSpeed would fail on only after the downloads."""
    accelerator = deepspeed.get_accelerator()
    if recipe.precision != "fp32" and not getattr(accelerator, f"is_{recipe.precision}_supported")():
        raise UserError(f"DeepSpeed does not run {recipe.precision} on this {accelerator.device_name()}")
    try:
        parsed = DeepSpeedConfig(deepspeed_config(recipe, 1))
    except UserError:
        raise
    except (ValueError, AssertionError, AttributeError, TypeError) as error:
        raise UserError(f"DeepSpeed refuses {recipe.deepspeed_config}: {error}") from None
    if parsed.zero_optimization_stage == 0:
        raise UserError(f"{recipe.deepspeed_config} must use ZeRO stage 1, 2 or 3")


class ZeroEngine:
    def __init__(self, model: nn.Module, optimizer: Any, recipe: Recipe, ranks: Ranks, parts: int) -> None:
        self._ranks, self._parts, self._fp16 = ranks, parts, recipe.precision == "fp16"
        # Stage 3 frees each layer's weights after its pass, which views of a block would keep alive.
        self._blocks = None if zero_stage(recipe) == 3 else Blocks(model, optimizer)
        self._held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # DeepSpeed makes its float32 weights from the rounded 16-bit ones, so the exact ones go back in.
        rounded = [] if recipe.precision == "fp32" else self._held
        exact = [parameter.detach().to("cpu", copy=True) for parameter in rounded]
        for layer in (module for module in model.modules() if isinstance(module, nn.Linear)):
            for bias in layer.buffers():  # DeepSpeed rounds only parameters, and these must match them.
                bias.data = bias.data.to(DTYPES[recipe.precision])
        config = deepspeed_config(recipe, parts)
        ranks.wait()  # DeepSpeed's own process groups give up on a slow rank long before ours does.
        self._engine = deepspeed.initialize(model=self._blocks or model, optimizer=optimizer, config=config)[
            0
        ]
        for parameter, value in zip(rounded, exact, strict=True):
            self._set(parameter, None, value)
        if self._blocks:
            self._blocks.point_model_at_blocks()

    def accumulate(self, batch: Any, loss: Callable[[Any], Tensor]) -> None:
        with self._blocks.in_place() if self._blocks else nullcontext():
            # DeepSpeed averages over ranks and passes, and this loss is already its share of the mean.
            self._engine.backward(loss(self._engine(batch)) * (self._ranks.world_size * self._parts))
        if not self._engine.is_gradient_accumulation_boundary():
            self._engine.step()  # This only counts the pass.

    def update(self) -> Tensor:
        engine = self._engine
        try:
            engine.step()
        except Exception as error:  # DeepSpeed gives this failure no class of its own.
            if "loss scale already at minimum" not in str(error):
                raise
            raise UserError(FP16_HOPELESS) from None
        if not engine.was_step_applied():
            return torch.full((), math.nan, device=self._ranks.device)
        if engine.global_steps == 1 and engine.zero_optimization_stage() < 3:
            # DeepSpeed 0.20 links moments to parameters when only the first group of them has any.
            engine.optimizer._relink_hp_params_optimizer_state()
        norm = torch.as_tensor(engine.get_global_grad_norm()).to(self._ranks.device, torch.float32)
        return norm.masked_fill(norm < 0, math.nan)  # Where it was told not to check, -1 marks that.

    def read(self, moment: str | None) -> Iterator[tuple[nn.Parameter, Tensor]]:
        for held in self._held:
            if moment is None:
                whole = utils.safe_get_full_fp32_param(held)
            else:
                whole = utils.safe_get_full_optimizer_state(held, moment)
            yield from self._blocks.split(held, whole) if self._blocks else [(held, whole)]

    def write(self, moment: str, value: Callable[[nn.Parameter], Tensor]) -> None:
        for held in self._held:
            self._set(held, moment, self._blocks.join(held, value) if self._blocks else value(held))

    def _set(self, parameter: nn.Parameter, moment: str | None, value: Tensor) -> None:
        if self._engine.zero_optimization_stage() == 3:
            # Its own whole-tensor setter fails where the ranks do not divide a tensor evenly.
            size = -(-value.numel() // self._ranks.world_size)
            value = F.pad(value.flatten(), (0, size * self._ranks.world_size - value.numel())).split(size)[
                self._ranks.rank
            ]
            utils.safe_set_local_optimizer_state(parameter, value, moment)
        else:
            utils.safe_set_full_optimizer_state(parameter, value, moment)

    def scaler_state(self) -> dict[str, float]:
        optimizer = self._engine.optimizer
        if not self._fp16 or not optimizer.dynamic_loss_scale:
            return {}
        scaler = optimizer.loss_scaler
        clean_steps = scaler.cur_iter - scaler.last_overflow_iter - 1
        return {"scale": scaler.cur_scale, "clean_steps": clean_steps}

    def load_scaler_state(self, state: dict[str, float]) -> None:
        scaler = self._engine.optimizer.loss_scaler
        scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = (
            state["scale"],
            int(state["clean_steps"]),
            -1,
        )

    def close(self) -> None:
        self._engine.destroy()
