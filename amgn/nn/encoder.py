"""Loading Hugging Face encoders, and calling them alike."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForQuestionAnswering,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.utils import logging

from amgn.config import SCRATCH, EncoderConfig
from amgn.data.batch import TokenBatch
from amgn.errors import UserError, printable
from amgn.nn.adapters import add_adapters
from amgn.nn.scratch import scratch_architecture

_WEIGHTS = "model.safetensors"


@contextmanager
def loading(name: str | Path) -> Iterator[None]:
    logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the encoder {name}: {error}") from None


def load_tokenizer(name: str | Path) -> PreTrainedTokenizerFast:
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name)
        if not tokenizer.is_fast:
            raise ValueError("its tokenizer gives no character offsets")
    return tokenizer


def load_architecture(config: EncoderConfig) -> PreTrainedConfig:
    """The encoder's own configuration, checked against our settings. No weights are fetched."""
    if config.encoder == SCRATCH:
        architecture = scratch_architecture(config.max_length)
    else:
        with loading(config.encoder):
            architecture = AutoConfig.from_pretrained(config.encoder)
    limit = getattr(architecture, "max_position_embeddings", config.max_length)
    if any(family in architecture.model_type for family in ("roberta", "camembert", "mpnet", "longformer")):
        limit -= architecture.pad_token_id + 1  # These number their positions from after the padding id.
    if config.max_length > limit:
        raise UserError(
            f"max_length is {config.max_length}, but {config.encoder} reads at most {limit} tokens"
        )
    for rate, names in (
        (config.attention_dropout, ("attention_probs_dropout_prob", "attention_dropout")),
        (config.hidden_dropout, ("hidden_dropout_prob", "dropout")),
    ):
        for name in names:
            if rate is not None and hasattr(architecture, name):
                setattr(architecture, name, rate)
    return architecture


def build(
    auto_class: Any, config: EncoderConfig, architecture: PreTrainedConfig, pretrained: bool
) -> PreTrainedModel:
    """A float32 model. Its weights are random unless `pretrained`, or needed beneath adapters."""
    if config.encoder == SCRATCH or not (pretrained or config.adapter_rank):
        return auto_class.from_config(architecture, dtype="float32")
    with loading(config.encoder):
        here = Path(config.encoder).is_dir() or isinstance(
            try_to_load_from_cache(config.encoder, _WEIGHTS), str
        )
        if not here:
            print(f"fetching {printable(config.encoder)} from the Hugging Face hub", file=sys.stderr)
        return auto_class.from_pretrained(
            config.encoder,
            config=architecture,
            dtype="float32",
            ignore_mismatched_sizes=True,
            local_files_only=here and not pretrained,  # Answering need not wait for a network.
        )


def build_reader(
    config: EncoderConfig, architecture: PreTrainedConfig, pretrained: bool
) -> tuple[PreTrainedModel, nn.Module | None]:
    """A bare encoder with any adapters, and its span head if it was trained for question answering."""
    answers = any(name.endswith("ForQuestionAnswering") for name in architecture.architectures or ())
    model = build(AutoModelForQuestionAnswering if answers else AutoModel, config, architecture, pretrained)
    if getattr(model.base_model, "pooler", None) is not None:
        model.base_model.pooler = None  # It would never get a gradient.
    add_adapters(model.base_model, config)
    return model.base_model, getattr(model, "qa_outputs", None)


def run(model: PreTrainedModel, tokens: TokenBatch, **options: Any) -> Any:
    """The model's output for (B, L) tokens."""
    inputs = {
        "input_ids": tokens.input_ids.masked_fill(~tokens.mask, model.config.pad_token_id or 0),
        "attention_mask": tokens.mask.long(),
    }
    takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
    if takes_types and getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = tokens.type_ids
    return model(**inputs, **options)
