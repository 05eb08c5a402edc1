"""The saved model: JSON settings, safetensors weights and tokenizers. Nothing is pickled.

config.json                  format version, `ModelConfig` and the graph's schema; written last, so it
                             marks a whole model
model.safetensors            "selector.*", "reader.*" and any "judge.*"
selector/, reader/, judge/   each encoder's Hugging Face configuration and tokenizer. Beneath adapters,
                             the tokenizer may be left to the encoder's revision on the hub

A safetensors file's metadata has its own checksum, and a model's also has those of its tokenizers.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from amgn.config import EncoderConfig, describe
from amgn.errors import UserError
from amgn.graph.schema import Schema
from amgn.nn.lora import saved_state
from amgn.saving.locate import model_files
from amgn.saving.model_config import ModelConfig
from amgn.utils import pretrained
from amgn.utils.atomic import atomic_path, write_text
from amgn.utils.checksums import checksum_bytes, checksum_file
from amgn.utils.json_text import load_object

FORMAT_VERSION = 5
_READABLE = (1, 2, 3, 4, 5)  # Each adds settings, whose defaults are what the earlier ones meant.
CONFIG = "config.json"
WEIGHTS = "model.safetensors"

_CHECKSUM = "checksum"
_SCHEMA = "schema"


def _tokenizers(config: ModelConfig) -> list[str]:
    return [f"{part}/tokenizer.json" for part in config.encoders]


def _borrows(folder: Path, config: EncoderConfig) -> bool:
    """Whether a part leaves its tokenizer on the hub, with the frozen weights of the same commit."""
    return bool(config.revision and config.keeps_pretrained) and not any(folder.glob("tokenizer*"))


def load_tokenizer(folder: Path, config: EncoderConfig) -> PreTrainedTokenizerFast:
    """The tokenizer of the part whose files are in `folder`."""
    if _borrows(folder, config):
        return pretrained.load_tokenizer(config.encoder, config.revision)
    return pretrained.load_tokenizer(folder)


def _checksum(names: Iterable[str], get: Callable[[str], Tensor], metadata: Mapping[str, str]) -> str:
    def summary(tensor: Tensor) -> list[object]:
        content = tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy()
        return [str(tensor.dtype), list(tensor.shape), checksum_bytes(content.data)]

    summaries = {name: summary(get(name)) for name in names}
    return checksum_bytes(json.dumps([summaries, metadata], sort_keys=True).encode())


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file atomically, with a checksum over its tensors and `metadata`."""
    checksum = _checksum(tensors, tensors.__getitem__, metadata or {})
    with atomic_path(path) as partial:
        try:
            save_file(dict(tensors), partial, {**(metadata or {}), _CHECKSUM: checksum})
        except SafetensorError as error:
            raise UserError(f"cannot write {path}: {error}") from None


def verify_tensors(path: Path) -> dict[str, str]:
    """Refuse a damaged file, and return its metadata. One without a checksum is only checked for its form."""
    try:
        with safe_open(path, framework="pt") as file:
            metadata = dict(file.metadata() or {})
            stated = metadata.pop(_CHECKSUM, None)
            if stated is not None and stated != _checksum(file.keys(), file.get_tensor, metadata):
                raise UserError(f"{path} is damaged: its checksum does not match")
    except (SafetensorError, RuntimeError) as error:
        raise UserError(f"{path} is damaged: {error}") from None
    return metadata


def stated_checksum(path: Path) -> str | None:
    """What a whole safetensors file records of its content. Equal weights have equal checksums."""
    with safe_open(path, framework="pt") as file:
        return (file.metadata() or {}).get(_CHECKSUM)


def checksum_part(model: Path, part: str) -> str:
    """One name for the weights, the architecture and the tokenizer of one part of a saved model."""
    files = {path.name: checksum_file(path) for path in sorted((model / part).glob("*.json"))}
    with safe_open(model / WEIGHTS, framework="pt") as file:
        return _checksum((n for n in list(file.keys()) if n.startswith(f"{part}.")), file.get_tensor, files)


def save_model(folder: Path, config: ModelConfig, weights: Mapping[str, Tensor]) -> None:
    """Complete a folder that already holds each encoder's own."""
    save_tensors(folder / WEIGHTS, weights, {n: checksum_file(folder / n) for n in _tokenizers(config)})
    save_config(folder, config)


def save_config(folder: Path, config: ModelConfig) -> None:
    """Write a model's settings, which must fit the weights in its folder."""
    settings = config.model_dump(mode="json", include=set(ModelConfig.model_fields))
    saved = {"format_version": FORMAT_VERSION, **settings, _SCHEMA: config.graph_schema().describe()}
    write_text(folder / CONFIG, json.dumps(saved, indent=2) + "\n")


def load_config(folder: Path) -> ModelConfig:
    """A model's settings, once all its parts are known to be there and whole."""
    config = _load_settings(folder)
    borrowed = tuple(
        f"{part}/tokenizer" for part, own in config.encoders.items() if _borrows(folder / part, own)
    )
    wanted = [name for name in model_files(config.encoders) if not name.startswith(borrowed)]
    if absent := [name for name in wanted if not (folder / name).is_file()]:
        raise UserError(f"the model {folder} lacks {', '.join(absent)}")
    stated = verify_tensors(folder / WEIGHTS)
    for name in _tokenizers(config):
        if name in stated and name in wanted and stated[name] != checksum_file(folder / name):
            raise UserError(f"{folder / name} is damaged, or is not the one that the model was trained with")
    return config


def _load_settings(folder: Path) -> ModelConfig:
    path = folder / CONFIG
    if not path.is_file():
        raise UserError(
            f"{folder} is not a finished model: it has no {CONFIG}. Pass the --out of amgn-train."
        )
    settings = load_object(path)
    version = settings.pop("format_version", None)
    if version is None:
        raise UserError(f"{folder} is not an amgn model: {CONFIG} has no format_version")
    if version not in _READABLE:
        raise UserError(
            f"{folder} has format {version!r}, and this amgn reads up to {FORMAT_VERSION}. Upgrade amgn."
        )
    if absent := [name for name in ("selector", "graph", "reader") if name not in settings]:
        raise UserError(f"{path} is damaged: it has no settings for {', '.join(absent)}")
    trained = settings.pop(_SCHEMA, None)
    if isinstance(reader := settings["reader"], dict) and "rules" not in reader:
        reader["rules"] = _rules_of_format_4(reader)
    try:
        config = ModelConfig.model_validate(settings)
    except ValidationError as error:
        raise UserError(f"{path}: {describe(error)}") from None
    _check_relations(path, trained, config.graph_schema())
    return config


def _rules_of_format_4(reader: dict[str, Any]) -> dict[str, Any]:
    """The values that such a model was released with, so that no later default can change it."""
    rules: dict[str, Any] = dict.fromkeys(
        ("recase", "answer_form", "conjuncts", "whole_words", "cite_answer"), True
    )
    rules |= {"rank_weight": 2.5, "coverage_weight": 15.0, "bridge_weight": 11.0, "search_coverage": 0.99}
    rules |= {"word_cost": 0.1, "costly_words": 6}
    bar = reader.get("support_threshold")
    if reader.get("further_threshold") is not None and isinstance(bar, float):
        rules |= {"partner_threshold": round(0.75 * bar, 6), "partner_on_topic": True}
    return rules


def _check_relations(path: Path, trained: object, schema: Schema) -> None:
    """The weights would still fit a plug-in that now links other nodes, and the answers would be wrong."""
    saved = trained.get("relations") if isinstance(trained, dict) else None
    for name, links in schema.describe()["relations"].items():
        if isinstance(saved, dict) and saved.get(name, links) != links:
            raise UserError(
                f"{path}: the relation {name!r} was {saved[name]!r:.80} in training, and the installed one "
                f"is {links!r}. Install the version of its package that the model was trained with."
            )


def load_architecture(folder: Path) -> PreTrainedConfig:
    """The Hugging Face configuration of the encoder whose files are in `folder`."""
    return pretrained.load_config(folder)


def load_weights(module: nn.Module, path: Path, prefix: str) -> None:
    """Load saved weights into a module, in place. The frozen weights beneath adapters stay as they are.

    Args:
        module: Must have exactly the weights that were saved.
        path: A safetensors file.
        prefix: The start of this module's names in the file, such as "reader.".
    """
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
