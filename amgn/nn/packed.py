"""BERT-like layers that spend nothing on padding. For a CPU, where reading the mask costs no wait."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from amgn.utils.pretrained import uses_sdpa

# Their layers have the same parts, and their classifiers read the first token alone.
BERT_LIKE = ("bert", "camembert", "electra", "roberta", "xlm-roberta")
_LONGEST_UNFUSED = 512  # Beyond this many tokens, the matrix of scores takes too much memory.


def skip_padding(encoder: Any, *, first_token_only: bool = False) -> None:
    """Change a Hugging Face encoder in place, if it is of a known family. Padding's states become zeros.

    Args:
        first_token_only: Whether the last layer may give zeros for all other tokens too.
    """
    if encoder.config.model_type in BERT_LIKE and uses_sdpa(encoder) and not encoder.config.is_decoder:
        layers = encoder.encoder.layer
        for layer in layers:
            layer.forward = partial(_forward, layer, first_token_only and layer is layers[-1])


def _attend(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    """One sequence's (heads, Q, d), (heads, L, d) and (heads, L, d) -> (heads, Q, d)."""
    if query.dtype != torch.bfloat16 or key.shape[1] > _LONGEST_UNFUSED:
        return F.scaled_dot_product_attention(query[None], key[None], value[None], dropout_p=dropout)[0]
    # In bf16 these products go to oneDNN, and are twice as fast as the fused attention, which uses MKL.
    weights = ((query * query.shape[-1] ** -0.5) @ key.mT).softmax(-1)
    return F.dropout(weights, dropout) @ value


def _forward(layer: Any, first_only: bool, padded: Tensor, mask: Tensor | None, *_: Any, **__: Any) -> Tensor:
    """(B, L, H) and a bool mask (B, 1, 1 or L, L) that is true on a prefix, or None -> (B, L, H)."""
    if torch.is_autocast_enabled("cpu") and not layer.training:
        padded = padded.to(torch.get_autocast_dtype("cpu"))  # The sums and norms then need no casts.
    size, length, hidden = padded.shape
    real = torch.ones(size, length, dtype=torch.bool) if mask is None else mask[:, 0, 0]
    lengths, rows = real.sum(1).tolist(), real.flatten().nonzero()[:, 0]
    asking = states = padded.reshape(-1, hidden).index_select(0, rows)
    if first_only:
        asking, rows = padded[:, 0], torch.arange(size) * length

    attention = layer.attention.self

    def by_sequence(packed: Tensor, counts: list[int]) -> list[Tensor]:
        heads = packed.unflatten(1, (attention.num_attention_heads, -1))
        return [part.transpose(0, 1) for part in heads.split(counts)]

    sequences = zip(
        by_sequence(attention.query(asking), [1] * size if first_only else lengths),
        by_sequence(attention.key(states), lengths),
        by_sequence(attention.value(states), lengths),
        strict=True,
    )
    dropout = attention.dropout.p * layer.training
    attended = [_attend(*parts, dropout).transpose(0, 1) for parts in sequences]
    outputs = layer.feed_forward_chunk(layer.attention.output(torch.cat(attended).flatten(1), asking))
    return outputs.new_zeros(size * length, hidden).index_copy_(0, rows, outputs).view(size, length, hidden)
