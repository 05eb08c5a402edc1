"""Features -> padded tensors (B questions, L tokens, N nodes, S sentence slots)."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from amgn.config import GraphConfig
from amgn.features.features import Features
from amgn.graph.build import blocks
from amgn.graph.schema import Schema


class TokenBatch(NamedTuple):
    input_ids: Tensor  # (B, L)
    type_ids: Tensor  # (B, L)
    mask: Tensor  # (B, L) bool


class Batch(NamedTuple):
    slots: dict[str, slice]  # Where each kind of node lies along N: entities, sentences, then any others.
    tokens: TokenBatch
    question_mask: Tensor  # (B, L) bool
    context_mask: Tensor  # (B, L) bool
    spans: Tensor  # (B, N, 2) token ranges; empty for an unused slot
    paragraphs: Tensor  # (B, N) each node's paragraph; -1 for the question's node and an unused slot
    edges: Tensor  # (planes, B, N, N) uint8
    support: Tensor  # (B, S) 1, 0 or UNLABELLED
    answer: Tensor  # (B, 3) type, first token, last token
    # Counted on the host, so that no layer waits for the device to learn them.
    question_width: int  # The columns that hold every question.
    most_facts: int
    states: Tensor | None = None  # (B, L, H), a frozen encoder's, where training has stored them.


def _pad(rows: Sequence[list[int]], value: int) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


def by_length(sequences: Sequence[list[int]], size: int) -> list[list[int]]:
    """Batches of positions in `sequences`, with little padding."""
    order = sorted(range(len(sequences)), key=lambda i: len(sequences[i]))
    return [order[first : first + size] for first in range(0, len(order), size)]


def collate_tokens(ids: Sequence[list[int]], types: Sequence[list[int]], device: torch.device) -> TokenBatch:
    """Pad B sequences of token ids, and their type ids, to (B, L). Padding has the id -1."""
    padded = _pad(ids, -1).to(device)
    return TokenBatch(padded, _pad(types, 0).to(device), padded >= 0)


def _collate_graphs(rows: Sequence[Features], schema: Schema) -> tuple[dict[str, slice], Tensor, Tensor]:
    """A batch's `slots`, `spans` and `edges`."""
    counts = np.array([row.node_counts for row in rows])
    slots = dict(zip(schema.kinds, blocks(counts.max(0).clip(min=1).tolist()), strict=True))
    planes, total = len(schema.planes), max(slot.stop for slot in slots.values())
    spans = np.zeros((len(rows), total, 2), dtype=np.int64)
    edges = np.zeros((planes, len(rows), total, total), dtype=np.uint8)
    for b, (row, own) in enumerate(zip(rows, counts, strict=True)):
        at = np.array(node_slots(row, slots))
        spans[b, at] = row.node_spans
        plane, i, j = np.unravel_index(np.array(row.edge_cells, dtype=int), (planes, own.sum(), own.sum()))
        edges[plane, b, at[i], at[j]] = row.edge_bits
    return slots, torch.from_numpy(spans), torch.from_numpy(edges)


def node_slots(row: Features, slots: dict[str, slice]) -> list[int]:
    """Where each of a question's nodes lies along the N of a batch that has these `slots`."""
    pairs = zip(slots.values(), row.node_counts, strict=True)
    return [slot.start + node for slot, count in pairs for node in range(count)]


def collate(rows: Sequence[Features], graph: GraphConfig, device: torch.device) -> Batch:
    """Pad questions to the longest of them, and each kind of node to the most that any of them has.

    Args:
        rows: What a `Featurizer` made with the same `graph`.
        graph: Names the schema.
        device: Where the tensors go.

    Returns:
        The batch. Every kind of node has at least one slot.
    """
    slots, spans, edges = _collate_graphs(rows, Schema(graph))
    support = _pad([row.support or [0] * len(row.sentence_start) for row in rows], 0)
    token_paragraphs = _pad([row.token_paragraph for row in rows], -1)
    context = token_paragraphs >= 0
    paragraphs = torch.where(spans[..., 1] > spans[..., 0], token_paragraphs.gather(1, spans[..., 0]), -1)
    question = span_mask(torch.tensor([row.question for row in rows]), context.shape[1])
    answer = torch.tensor([row.answer for row in rows])
    tensors = (question, context, spans, paragraphs, edges, support, answer)
    tokens = collate_tokens([row.input_ids for row in rows], [row.type_ids for row in rows], device)
    counts = max(row.question[1] for row in rows), max(row.support.count(1) for row in rows)
    return Batch._make([slots, tokens, *(tensor.to(device) for tensor in tensors), *counts, None])


def span_mask(spans: Tensor, length: int) -> Tensor:
    """Mark the positions in each half-open range: (..., 2) -> (..., length) bool."""
    position = torch.arange(length, device=spans.device)
    return (spans[..., :1] <= position) & (position < spans[..., 1:])


class Ragged(Protocol):
    """One question's P paragraphs."""

    input_ids: list[int]
    type_ids: list[int]
    lengths: list[int]
    links: list[int]  # (P, P, ...)


def split_tokens(rows: Sequence[Ragged]) -> tuple[list[list[int]], list[list[int]]]:
    """The token ids and the type ids of every paragraph of every row, in order."""
    parts = [(row, part) for row in rows for part in blocks(row.lengths)]
    return [row.input_ids[part] for row, part in parts], [row.type_ids[part] for row, part in parts]


def pad_links(rows: Sequence[Ragged], *shape: int) -> tuple[Tensor, Tensor]:
    """Pad B rows to the most paragraphs, P, that any has.

    Args:
        rows: The questions.
        shape: Of the link between two paragraphs.

    Returns:
        Which paragraphs are present, (B, P) bool, and the links, (B, P, P, *shape).
    """
    most = max(len(row.lengths) for row in rows)
    present = torch.zeros(len(rows), most, dtype=torch.bool)
    links = torch.zeros(len(rows), most, most, *shape, dtype=torch.long)
    for b, row in enumerate(rows):
        count = len(row.lengths)
        present[b, :count] = True
        links[b, :count, :count] = torch.tensor(row.links).view(count, count, *shape)
    return present, links
