"""Features -> padded tensors (B questions, L tokens, N nodes, S sentence slots)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from amgn.config import GraphConfig
from amgn.features.features import Features


class TokenBatch(NamedTuple):
    input_ids: Tensor  # (B, L)
    type_ids: Tensor  # (B, L)
    mask: Tensor  # (B, L) bool


class Batch(NamedTuple):
    tokens: TokenBatch
    question_mask: Tensor  # (B, L) bool
    context_mask: Tensor  # (B, L) bool
    spans: Tensor  # (B, N, 2) token ranges, entities then sentences; empty for an unused slot
    edges: Tensor  # (B, N, N) uint8
    support: Tensor  # (B, S) 1, 0 or UNLABELLED
    answer: Tensor  # (B, 3) type, first token, last token
    # Counted on the host, so that no layer waits for the device to learn them.
    question_width: int  # The columns that hold every question.
    most_facts: int


def _pad(rows: Sequence[list[int]], value: int) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


def by_length(sequences: Sequence[list[int]], size: int) -> list[list[int]]:
    """Batches of positions in `sequences`, with little padding."""
    order = sorted(range(len(sequences)), key=lambda i: len(sequences[i]))
    return [order[first : first + size] for first in range(0, len(order), size)]


def collate_tokens(ids: Sequence[list[int]], types: Sequence[list[int]], device: torch.device) -> TokenBatch:
    padded = _pad(ids, -1).to(device)
    return TokenBatch(padded, _pad(types, 0).to(device), padded >= 0)


def collate(rows: Sequence[Features], graph: GraphConfig, device: torch.device) -> Batch:
    size, nodes = len(rows), graph.max_nodes
    spans = torch.zeros(size, nodes, 2, dtype=torch.long)
    edges = torch.zeros(size, nodes * nodes, dtype=torch.uint8)
    support = torch.zeros(size, graph.max_sentences, dtype=torch.long)
    for b, row in enumerate(rows):
        entities = torch.tensor([row.entity_start, row.entity_end]).T
        sentences = torch.tensor([row.sentence_start, row.sentence_end]).T
        spans[b, : len(entities)] = entities
        spans[b, graph.max_entities : graph.max_entities + len(sentences)] = sentences
        edges[b, row.edge_cells] = torch.tensor(row.edge_bits, dtype=torch.uint8)
        support[b, : len(row.support)] = torch.tensor(row.support)
    context = _pad([row.token_paragraph for row in rows], -1) >= 0
    question = span_mask(torch.tensor([row.question for row in rows]), context.shape[1])
    answer = torch.tensor([row.answer for row in rows])
    tensors = (question, context, spans, edges.view(size, nodes, nodes), support, answer)
    tokens = collate_tokens([row.input_ids for row in rows], [row.type_ids for row in rows], device)
    counts = max(row.question[1] for row in rows), max(row.support.count(1) for row in rows)
    return Batch._make([tokens, *(tensor.to(device) for tensor in tensors), *counts])


def span_mask(spans: Tensor, length: int) -> Tensor:
    """(..., 2) half-open ranges -> (..., length) bool."""
    position = torch.arange(length, device=spans.device)
    return (spans[..., :1] <= position) & (position < spans[..., 1:])
