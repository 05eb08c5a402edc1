"""Building Hugging Face encoders from our settings, and calling them alike."""

import inspect
from typing import Any

from torch import nn
from transformers import (
    MODEL_MAPPING,
    AutoModel,
    AutoModelForQuestionAnswering,
    PreTrainedConfig,
    PreTrainedModel,
)

from amgn.config import SCRATCH, EncoderConfig
from amgn.errors import UserError
from amgn.features.batch import TokenBatch
from amgn.nn.lora import add_adapters
from amgn.nn.scratch import scratch_architecture
from amgn.utils.pretrained import (
    check_size,
    load_config,
    load_model,
    loading,
    uses_sdpa,
    without_cudnn_attention,
)
from amgn.utils.pretrained import load_tokenizer as load_tokenizer

_DROPOUTS = {
    "attention_dropout": ("attention_probs_dropout_prob", "attention_dropout"),
    "hidden_dropout": ("hidden_dropout_prob", "dropout", "embedding_dropout", "mlp_dropout"),
}
# Families in which every token attends to every real token, and which take a finished mask.
_PLAIN_ATTENTION = ("albert", "bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")


def _check_length(config: EncoderConfig, architecture: PreTrainedConfig) -> None:
    limit = getattr(architecture, "max_position_embeddings", config.max_length)
    if any(family in architecture.model_type for family in ("roberta", "camembert", "mpnet", "longformer")):
        limit -= (
            architecture.pad_token_id or 0
        ) + 1  # These number their positions from after the padding id.
    if 0 < limit < config.max_length:
        raise UserError(
            f"max_length is {config.max_length}, but {config.encoder} reads at most {limit} tokens"
        )


def load_architecture(config: EncoderConfig) -> PreTrainedConfig:
    """The encoder's own configuration, checked against our settings. No weights are fetched."""
    scratch = config.encoder == SCRATCH
    architecture = (
        scratch_architecture(config.max_length) if scratch else load_config(config.encoder, config.revision)
    )
    _check_length(config, architecture)
    for setting, names in _DROPOUTS.items():
        if (rate := getattr(config, setting)) is not None:
            own = [name for name in names if hasattr(architecture, name)]
            if rate and not own:
                raise UserError(f"{setting} is {rate}, but {config.encoder} has no such setting")
            architecture.update(dict.fromkeys(own, rate))
    return architecture


def check_recomputes(config: EncoderConfig, architecture: PreTrainedConfig) -> None:
    """Refuse an encoder for which transformers has no gradient checkpointing. No weights are fetched."""
    if not getattr(MODEL_MAPPING[type(architecture)], "supports_gradient_checkpointing", True):
        raise UserError(
            f"{config.encoder} is of the family {architecture.model_type}, which has no "
            "gradient_checkpointing. To save memory, lower micro_batch_size instead."
        )


def build(
    auto_class: Any, config: EncoderConfig, architecture: PreTrainedConfig, pretrained: bool
) -> PreTrainedModel:
    """A float32 model. Its weights are random unless `pretrained`, or never trained."""
    _check_length(config, architecture)
    if config.encoder != SCRATCH and (pretrained or config.keeps_pretrained):
        # Answering need not wait for a network.
        return load_model(
            auto_class,
            config.encoder,
            architecture,
            new_head=True,
            newest=pretrained,
            revision=config.revision,
        )
    with loading(architecture.name_or_path or config.encoder):
        check_size(auto_class, architecture)
        return auto_class.from_config(architecture, dtype="float32", trust_remote_code=False)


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


@without_cudnn_attention()
def run(model: PreTrainedModel, tokens: TokenBatch, **options: Any) -> Any:
    """The model's output for (B, L) tokens."""
    inputs = {
        "input_ids": tokens.input_ids.masked_fill(~tokens.mask, model.config.pad_token_id or 0),
        "attention_mask": tokens.mask.long(),
    }
    if model.training and model.config.model_type in _PLAIN_ATTENTION and uses_sdpa(model):
        # transformers would wait for the device, to learn whether a (B, L) mask hides anything.
        inputs["attention_mask"] = tokens.mask[:, None, None]
    takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
    if takes_types and getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = tokens.type_ids
    return model(**inputs, **options)
