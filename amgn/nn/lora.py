"""Low-rank adapters on a frozen encoder, whose own weights are then fetched by name and never saved."""

import hashlib
from collections import deque
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from amgn.config import EncoderConfig
from amgn.errors import UserError
from amgn.nn.biases import fix_key_biases

_SCALE = 2


class _Fingerprint(nn.Module):
    """Saved with what was learnt over frozen weights, which means nothing over any others."""

    digest: Tensor

    def __init__(self, name: str, frozen: dict[str, nn.Parameter]) -> None:
        super().__init__()
        self._name = name
        digest = hashlib.sha256()
        for key in sorted(frozen):
            digest.update(frozen[key].detach().contiguous().numpy().data)
        self.register_buffer("digest", torch.tensor(list(digest.digest()), dtype=torch.uint8))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        if not torch.equal(state.get(f"{prefix}digest", self.digest), self.digest):
            raise UserError(f"the weights of {self._name} are not those that the model was trained on")
        super()._load_from_state_dict(state, prefix, *rest)


class AdaptedLinear(nn.Module):
    """A frozen linear layer, plus 2 B A x (Hu et al., 2021). Saved models fix its weights' names."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base_layer = layer
        self.lora_A = nn.ModuleDict({"default": nn.Linear(layer.in_features, rank, bias=False)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(rank, layer.out_features, bias=False)})
        nn.init.zeros_(self._wide)

    @property
    def _wide(self) -> Any:
        return self.lora_B["default"].weight

    def forward(self, inputs: Tensor) -> Tensor:
        """As `nn.Linear`, from (..., I) to (..., O)."""
        rows = inputs.reshape(-1, inputs.shape[-1])
        if torch.is_autocast_enabled(rows.device.type):
            rows = rows.to(torch.get_autocast_dtype(rows.device.type))  # Once for both products.
        outputs, narrow = self.base_layer(rows), self.lora_A["default"](rows)
        outputs.addmm_(_SCALE * narrow, self._wide.T.to(outputs.dtype))
        return outputs.view(*inputs.shape[:-1], -1)

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        """The frozen layer, with the adapter folded in."""
        layer, narrow = self.base_layer, cast(Tensor, self.lora_A["default"].weight)
        # Not in place, which would copy each page of the mapped file before writing to it.
        layer.weight.data = torch.addmm(layer.weight, self._wide, narrow, alpha=_SCALE)
        return layer


def add_adapters(encoder: Any, config: EncoderConfig) -> None:
    """Settle which of the encoder's weights are trained: its own, LoRA adapters, or none."""
    if not config.keeps_pretrained:
        fix_key_biases(encoder)  # Otherwise they are frozen with the rest.
        return
    # A pooler may not be pretrained at all, so it is trained and saved whole.
    frozen = {name: value for name, value in encoder.named_parameters() if not name.startswith("pooler.")}
    for parameter in frozen.values():
        parameter.requires_grad_(False)
    for name, layer in list(encoder.named_modules()):
        if config.adapter_rank and isinstance(layer, nn.Linear) and f"{name}.weight" in frozen:
            encoder.set_submodule(name, AdaptedLinear(layer, config.adapter_rank))
    encoder.fingerprint = _Fingerprint(config.encoder, frozen)


def merged_layers(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Linear]]:
    """Each linear layer by name. Its adapter is folded in only now, so a caller need hold one at a time."""
    for name in [name for name, _ in model.named_children()]:
        if isinstance(child := model.get_submodule(name), AdaptedLinear):
            model.set_submodule(name, child := child.merged())
        if type(child) is nn.Linear:
            yield prefix + name, child
        else:
            yield from merged_layers(child, f"{prefix}{name}.")


def merge_adapters(model: nn.Module) -> None:
    """Fold the adapters into the weights, so that prediction pays nothing for them."""
    deque(merged_layers(model), maxlen=0)


def saved_state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, less the frozen weights."""
    return {
        name: value
        for name, value in model.state_dict(keep_vars=True).items()
        if value.requires_grad or not isinstance(value, nn.Parameter)
    }
