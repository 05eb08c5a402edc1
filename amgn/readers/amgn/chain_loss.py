"""The loss that teaches the graph's attention to cross between paragraphs where the supporting facts do."""

from collections.abc import Iterable

import torch
from torch import Tensor

from amgn.features.batch import Batch
from amgn.features.features import UNLABELLED

_FLOOR = 1e-6


def _mean_nll(weights: Tensor, wanted: Tensor, taught: Tensor) -> Tensor:
    """Of the weight on the `wanted` links, (B, U, N, N), over the receivers `taught`, (B, U, N) -> (B,)."""
    nll = -((weights * wanted).sum(-1) + _FLOOR).log()
    return (nll * taught).sum((1, 2)) / taught.sum((1, 2)).clamp(min=1)


def chain_loss(updates: Iterable[tuple[Tensor, Tensor]], batch: Batch) -> Tensor:
    """The loss of one hop's attention among the entities and sentences.

    A gold link joins supporting sentences of two paragraphs, or their mentions. A node that has such links
    should attend to them alone. Any other should not attend along a stray link, which joins a paragraph that
    has no supporting fact to another.

    Args:
        updates: Each update's weights (B, N, N), receiver then sender, and which links it has, as booleans.
        batch: Has the supporting facts.

    Returns:
        (B,), which is zero for a question that has no supporting facts.
    """
    sentences = batch.slots["sentence"]
    count = sentences.stop  # Other kinds of node come after these.
    stacked = (torch.stack(part, 1)[..., :count, :count] for part in zip(*updates, strict=True))
    weights, linked = stacked
    first, paragraphs = batch.spans[:, :count, :1], batch.paragraphs[:, :count]
    start, end = batch.spans[:, None, sentences].unbind(-1)
    facts = (batch.support == 1)[:, None]
    cited = ((start <= first) & (first < end) & facts).any(-1)
    needed = ((paragraphs[..., None] == batch.paragraphs[:, None, sentences]) & facts).any(-1)
    labelled = (batch.support != UNLABELLED).all(1)[:, None, None]
    crossing = linked & ((paragraphs[:, :, None] != paragraphs[:, None]) & labelled)[:, None]
    gold = crossing & (cited[:, :, None] & cited[:, None])[:, None]
    stray = crossing & ~(needed[:, :, None] & needed[:, None])[:, None]
    others = linked & ~stray
    tempted = stray.any(-1) & others.any(-1) & ~gold.any(-1)
    return _mean_nll(weights.float(), gold, gold.any(-1)) + _mean_nll(weights.float(), others, tempted)
