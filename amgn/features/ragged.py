"""Rows that hold several sequences end to end, because a row of Arrow has only flat lists."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from amgn.graph.build import blocks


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
