"""Loading Hugging Face models as data. Nothing that their files name is run, fetched as code or unpickled."""

import copy
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules import module as torch_module
from transformers import (
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.models.auto import modeling_auto
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name
from transformers.utils import logging

from amgn.errors import UserError, printable
from amgn.utils.json_text import load_object

MAX_PARAMETERS = 2_000_000_000  # DeBERTa-XXLarge has 1.6 billion.
MAX_TENSORS = 2_000  # It has 48 layers, of 16 tensors each.

_CONFIG, _TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_WEIGHT_FILES = [_WEIGHTS, _INDEX, "model-*.safetensors"]
_TOKENIZER_FILES = [
    *(_CONFIG, _TOKENIZER_CONFIG, "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "*.model"),
]
_VOCABULARIES = (["tokenizer.json"], ["vocab.txt"], ["vocab.json", "merges.txt"])

# Families that read text and have a head for it. MRA and YOSO fetch kernels from the hub as they are built.
FAMILIES = {
    *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
} - {"mra", "yoso"}

# Settings by which transformers loads code, another file that we have not checked, or another model.
_REDIRECTS = {
    *("auto_map", "custom_pipelines", "quantization_config", "fusion_config", "kernel_config"),
    *("configuration_files", "fast_tokenizer_files", "transformers_weights", "gguf_file", "model_type"),
}
_OWN_KERNELS = (None, "eager", "sdpa")  # Any other may be fetched from the hub.
_LOOPED_OVER = re.compile(r"(layers?|labels)$")  # A configuration makes a list as long as these.


@contextmanager
def loading(name: str | Path) -> Iterator[None]:
    """Report a failure to load `name` as the user's fault, since its files decide all that happens."""
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # A bad file gives any class of error, and `tokenizers` a bare Exception.
        cause = error if isinstance(error, OSError | ValueError) else f"{type(error).__name__}: {error}"
        raise UserError(f"cannot load the encoder {name}: {cause}") from error


def _is_on_hub(name: str | Path) -> bool:
    return isinstance(name, str) and not Path(name).is_dir() and not name.startswith(("/", ".", "~"))


def _folder(name: str | Path, files: list[str], revision: str | None) -> Path:
    """The folder `name`, or else the one that holds these files of the hub's model of that name."""
    if _is_on_hub(name):
        return Path(huggingface_hub.snapshot_download(str(name), revision=revision, allow_patterns=files))
    if not Path(name).is_dir():
        raise UserError("there is no such folder")
    return Path(name)


def _cached(name: str | Path, revision: str | None, *files: str) -> Path | None:
    """The folder of a hub's model in the cache, if it has any of these files."""
    found = (
        huggingface_hub.try_to_load_from_cache(str(name), f, revision=revision)
        for f in files
        if _is_on_hub(name)
    )
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def newest_revision(name: str) -> str | None:
    """The commit that the hub gives for this name, or that the cache has. None for a folder."""
    with loading(name):
        return _folder(name, [_CONFIG], None).name if _is_on_hub(name) else None


def _check_settings(settings: dict[str, Any], file: str) -> None:
    for key, value in settings.items():
        if (key in _REDIRECTS and value) or ("_implementation" in key and value not in _OWN_KERNELS):
            raise UserError(f"{file} sets {key} to {value!r:.80}, and amgn runs no code that a model names")
        if _LOOPED_OVER.search(key) and isinstance(value, int) and value > MAX_TENSORS:
            raise UserError(f"{file} sets {key} to {value:,}, over the limit of {MAX_TENSORS:,}")
        if key == "tokenizer_class" and value and not _is_fast_tokenizer(str(value)):
            raise UserError(f"{file} names {value!r:.80}, which is not a tokenizer that gives offsets")
        if isinstance(value, dict) and key not in ("label2id", "vocab"):  # Their keys are any words.
            _check_settings(value, file)


def _is_fast_tokenizer(name: str) -> bool:
    """transformers would call `from_pretrained` on any class of its own that is named here."""
    if name.removesuffix("Fast") == "PreTrainedTokenizer":  # Both now stand for the generic fast one.
        return True
    found = [tokenizer_class_from_name(spelling) for spelling in (name, name.removesuffix("Fast"))]
    return all(isinstance(c, type) and issubclass(c, PreTrainedTokenizerFast) for c in filter(None, found))


def _checked_config(folder: Path) -> PreTrainedConfig:
    settings = load_object(folder / _CONFIG)
    family = settings.pop("model_type", None)
    _check_settings(settings, _CONFIG)
    if not isinstance(family, str) or family not in FAMILIES:
        raise UserError(
            f"{_CONFIG} has the model_type {family!r:.80}, which is no text encoder that amgn runs"
        )
    return AutoConfig.from_pretrained(folder.resolve(), trust_remote_code=False, return_dict=True)


def load_config(name: str | Path, revision: str | None = None) -> PreTrainedConfig:
    """The architecture of the model in a folder, or of that name on the hub. No weights are fetched."""
    with loading(name):
        return _checked_config(_folder(name, [_CONFIG], revision))


def _tokenizer_folder(name: str | Path, revision: str | None) -> Path:
    """A commit never changes, so a whole tokenizer in the cache needs no network."""
    folder = _cached(name, revision, _TOKENIZER_CONFIG) if revision else None
    whole = (all((folder / file).exists() for file in (_CONFIG, *files)) for files in _VOCABULARIES if folder)
    return folder if folder and any(whole) else _folder(name, _TOKENIZER_FILES, revision)


def load_tokenizer(name: str | Path, revision: str | None = None) -> PreTrainedTokenizerFast:
    """Its tokenizer, which must have a vocabulary that fits the architecture."""
    with loading(name):
        folder = _tokenizer_folder(name, revision)
        config = _checked_config(folder)
        if (folder / _TOKENIZER_CONFIG).exists():
            _check_settings(load_object(folder / _TOKENIZER_CONFIG, 50_000_000), _TOKENIZER_CONFIG)
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        except Exception as error:
            raise UserError(f"its tokenizer.json or another tokenizer file is damaged: {error!r}") from error
        if not tokenizer.is_fast:
            raise UserError("its tokenizer gives no character offsets")
        # With no vocabulary file, transformers makes a tokenizer that knows only the special tokens.
        size = tokenizer.backend_tokenizer.get_vocab_size(with_added_tokens=False)
        if size <= len(tokenizer.all_special_ids):
            raise UserError("its tokenizer.json is missing or has no vocabulary")
        if size > getattr(config, "vocab_size", size):
            raise UserError(
                f"its tokenizer.json has {size:,} tokens, and {_CONFIG} only {config.vocab_size:,}"
            )
    return tokenizer


def check_size(auto_class: Any, architecture: PreTrainedConfig) -> None:
    """Refuse a model that is over the limits. It is built without memory, and only as far as they allow."""
    tensors = elements = 0

    def count(_module: Any, _name: str, tensor: torch.Tensor | None) -> None:
        nonlocal tensors, elements
        if tensor is not None and tensor.is_meta:  # Another thread may be building a real model.
            tensors, elements = tensors + 1, elements + tensor.numel()
        if tensors > MAX_TENSORS or elements > MAX_PARAMETERS:
            raise UserError(
                f"its {_CONFIG} describes a model over the limit of {MAX_PARAMETERS:,} parameters "
                f"or {MAX_TENSORS:,} tensors"
            )

    with (
        torch_module.register_module_parameter_registration_hook(count),
        torch_module.register_module_buffer_registration_hook(count),
        torch.device("meta"),
    ):
        auto_class.from_config(copy.deepcopy(architecture), trust_remote_code=False)


def fetch(name: str, revision: str | None) -> None:
    """Download the weights and tokenizer of `name` unless they are here, so that it loads with no network."""
    with loading(name):
        _weights_folder(name, revision, newest=False)
        if revision:
            _tokenizer_folder(name, revision)


def _weights_folder(name: str, revision: str | None, newest: bool) -> Path:
    folder = _cached(name, revision, _WEIGHTS, _INDEX)
    if folder and (revision or not newest) and all(path.exists() for path in _weight_files(folder)):
        return folder
    if _is_on_hub(name) and not folder:
        print(f"fetching {printable(name)} from the Hugging Face hub", file=sys.stderr)
        files = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=_WEIGHT_FILES, dry_run=True
        )
        if sum(file.file_size or 0 for file in files) > 4 * MAX_PARAMETERS:
            raise UserError(f"its weights are over the limit of {4 * MAX_PARAMETERS:,} bytes")
    return _folder(name, _WEIGHT_FILES, revision)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [folder / _WEIGHTS]
    return [folder / shard for shard in sorted(set(load_object(folder / _INDEX)["weight_map"].values()))]


def load_model(
    auto_class: Any,
    name: str,
    architecture: PreTrainedConfig,
    *,
    new_head: bool,
    newest: bool,
    revision: str | None = None,
) -> PreTrainedModel:
    """A float32 model with the weights of `name`, which must be in safetensors.

    Args:
        new_head: Whether the layers above the encoder may be missing, or of another shape.
        newest: Whether to ask the hub for its newest weights when some are in the cache.
        revision: The hub's commit, in place of either.
    """
    with loading(name):
        check_size(auto_class, architecture)
        folder = _weights_folder(name, revision, newest)
        for path in _weight_files(folder):
            if path.suffix != ".safetensors" or not path.is_file():
                raise UserError(
                    f"it has no {path.with_suffix('.safetensors').name}, and amgn never unpickles a file "
                    "such as pytorch_model.bin. If you trust it, save it again with save_pretrained."
                )
        if (folder / "adapter_config.json").exists():
            raise UserError("its adapter_config.json would load other files. Merge that adapter first.")
        model, report = auto_class.from_pretrained(
            folder,
            config=architecture,
            dtype="float32",
            ignore_mismatched_sizes=True,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        prefix = f"{model.base_model_prefix}." if new_head and model.base_model is not model else ""
        absent = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
        # They would be left random. A pooler is often not pretrained, and is trained wherever it is used.
        if absent := sorted(key for key in absent if key.startswith(prefix) and "pooler." not in key):
            raise UserError(
                f"its {_WEIGHTS} lacks {len(absent)} weights of the right shape, such as {absent[0]}"
            )
    return model


def uses_sdpa(model: PreTrainedModel) -> bool:
    """Whether its attention is PyTorch's own, which takes a boolean mask. transformers has no public call."""
    return model.config._attn_implementation == "sdpa"


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Rule out the kernel that torch prefers on recent GPUs.

    It plans each new shape slowly. With a mask, it also gives NaN gradients at some lengths where a row's
    scores are all very low, as they are in RoBERTa-large.
    """
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield
