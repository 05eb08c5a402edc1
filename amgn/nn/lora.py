"""Low-rank adapters on a frozen encoder, whose own weights are then fetched by name and never saved."""

import hashlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amgn.config import EncoderConfig
from amgn.errors import UserError
from amgn.nn.fixed import fix_key_biases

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


def _adapted(layer: Any, inputs: Tensor) -> Tensor:
    """What peft's layer computes, without its two further passes over the whole output."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    if torch.is_autocast_enabled(rows.device.type):
        rows = rows.to(torch.get_autocast_dtype(rows.device.type))  # Once for both products.
    outputs, narrow = layer.base_layer(rows), layer.lora_A["default"](rows)
    outputs.addmm_(_SCALE * narrow, layer.lora_B["default"].weight.T.to(outputs.dtype))
    return outputs.view(*inputs.shape[:-1], -1)


def add_adapters(encoder: Any, config: EncoderConfig) -> None:
    """Settle which of the encoder's weights are trained: its own, LoRA adapters, or none."""
    if not config.keeps_pretrained:
        fix_key_biases(encoder)  # Otherwise they are frozen with the rest.
        return
    if config.adapter_rank is None:
        encoder.requires_grad_(False)
        encoder.fingerprint = _Fingerprint(config.encoder, dict(encoder.named_parameters()))
        return
    from peft import LoraConfig, inject_adapter_in_model

    # A pooler may not be pretrained at all, so it is trained and saved whole.
    frozen = {name: value for name, value in encoder.named_parameters() if not name.startswith("pooler.")}
    whole = [value for name, value in encoder.named_parameters() if name not in frozen]
    layers = [n for n, m in encoder.named_modules() if isinstance(m, nn.Linear) and f"{n}.weight" in frozen]
    rank = config.adapter_rank
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=_SCALE * rank, target_modules=layers), encoder)
    for name in layers:
        layer = encoder.get_submodule(name)
        layer.forward = partial(_adapted, layer)
    for parameter in whole:
        parameter.requires_grad_()
    encoder.fingerprint = _Fingerprint(config.encoder, frozen)


@torch.no_grad()
def merge_adapters(model: nn.Module) -> None:
    """Fold the adapters into the weights, so that prediction pays nothing for them."""
    for name, module in list(model.named_modules()):
        if hasattr(module, "lora_A"):
            layer: Any = module
            base, narrow, wide = layer.get_base_layer(), layer.lora_A["default"], layer.lora_B["default"]
            # peft's own merge is slower: it writes into the mapped file's pages, which must each be copied.
            base.weight.data = torch.addmm(base.weight, wide.weight, narrow.weight, alpha=_SCALE)
            model.set_submodule(name, base)


def saved_state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, less the frozen weights."""
    return {
        name: value
        for name, value in model.state_dict(keep_vars=True).items()
        if value.requires_grad or not isinstance(value, nn.Parameter)
    }
