"""The saved model: JSON settings, safetensors weights and tokenizers. Nothing is pickled.

config.json                  format version and `ModelConfig`; written last, so it marks a whole model
model.safetensors            "selector.*" and "reader.*"
selector/, reader/           each encoder's Hugging Face configuration and tokenizer
"""

import json
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig

from amgn.atomic import atomic_path, write_text
from amgn.config import describe
from amgn.errors import UserError
from amgn.model_config import ModelConfig
from amgn.nn.adapters import saved_state
from amgn.nn.encoder import loading

FORMAT_VERSION = 3
_READABLE = (1, 2, 3)  # Each only adds settings, whose defaults are what the earlier ones meant.
CONFIG = "config.json"
WEIGHTS = "model.safetensors"


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with atomic_path(path) as partial:
        mode = partial.stat().st_mode
        try:
            save_file(dict(tensors), partial, metadata)
        except SafetensorError as error:
            raise UserError(f"cannot write {path}: {error}") from None
        partial.chmod(mode)  # safetensors would leave it private to its owner.


def save_model(folder: Path, config: ModelConfig, weights: Mapping[str, Tensor]) -> None:
    """Complete a folder that already holds selector/ and reader/."""
    save_tensors(folder / WEIGHTS, weights)
    settings = config.model_dump(mode="json", include=set(ModelConfig.model_fields))
    write_text(folder / CONFIG, json.dumps({"format_version": FORMAT_VERSION, **settings}, indent=2) + "\n")


def load_config(folder: Path) -> ModelConfig:
    path = folder / CONFIG
    if not path.is_file():
        raise UserError(
            f"{folder} is not a finished model: it has no {CONFIG}. Pass the --out of amgn-train."
        )
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None
    version = settings.pop("format_version", None) if isinstance(settings, dict) else None
    if version is None:
        raise UserError(f"{folder} is not an amgn model: {CONFIG} has no format_version")
    if version not in _READABLE:
        raise UserError(
            f"{folder} has format {version!r}, and this amgn reads up to {FORMAT_VERSION}. Upgrade amgn."
        )
    try:
        return ModelConfig.model_validate(settings)
    except ValidationError as error:
        raise UserError(f"{path}: {describe(error)}") from None


def load_architecture(folder: Path) -> PreTrainedConfig:
    with loading(folder):
        return AutoConfig.from_pretrained(folder.resolve(), trust_remote_code=False)


def load_weights(module: nn.Module, path: Path, prefix: str) -> None:
    try:
        with safe_open(path, framework="pt") as file:
            names = [name for name in list(file.keys()) if name.startswith(prefix)]
            learnt = saved_state(module)
            frozen = {name: value for name, value in module.state_dict().items() if name not in learnt}
            module.load_state_dict(
                frozen | {name.removeprefix(prefix): file.get_tensor(name) for name in names}
            )
    except (SafetensorError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or does not fit the model's settings: {error}") from None
