"""One fusion block: tokens to entities, masked graph attention, and entities back to tokens."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from amgn.nn.attention import BiAttention
from amgn.nn.lstm import BiLSTM
from amgn.nn.masked import masked_mean
from amgn_kernels import RelationAttention

HEADS = 2
Flow = Callable[[], Tensor]  # Deferred, since the fused op stores no weights and only a chain needs them.


class Layout(NamedTuple):
    """What stays the same from hop to hop (B questions, L tokens, M of the question, E entities)."""

    tokens: Tensor  # (B, L) bool
    question: Tensor  # (B, M) bool
    mentions: Tensor  # (B, E, L) bool
    edges: Tensor  # (B, E, E) uint8


def pool_entities(context: Tensor, mentions: Tensor) -> Tensor:
    """Pool each entity's tokens by their mean and by their maximum.

    Args:
        context: (B, L, D).
        mentions: (B, E, L) bool, the tokens of each entity. No two overlap.

    Returns:
        (B, E, 2 D).
    """
    size, count, _ = mentions.shape
    # Scattering spares a (B, E, L, D) tensor. Tokens of no entity go to a last row, which is dropped.
    owner = torch.where(mentions.any(1), mentions.byte().argmax(1), count)[..., None].expand_as(context)
    rows = context.new_zeros(size, count + 1, context.shape[-1])
    largest = rows.scatter_reduce(1, owner, context, "amax", include_self=False)[:, :count]
    return torch.cat([masked_mean(context, mentions), largest], -1)


class FusionBlock(nn.Module):
    def __init__(self, dim: int, dropout: float, *, last: bool) -> None:
        super().__init__()
        self.relevance = nn.Linear(dim, 2 * dim, bias=False)
        self.attention = RelationAttention(2 * dim, dim // HEADS, heads=HEADS, normalize="sender")
        self.update_question = None if last else BiAttention(dim, dim, dropout)  # It would feed nothing.
        self.mix = BiLSTM(2 * dim, dim // 2, dropout)
        self.normalize = nn.LayerNorm(dim)

    def forward(
        self, context: Tensor, question: Tensor, layout: Layout, flows: list[Flow] | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take one hop.

        Args:
            context: (B, L, D).
            question: (B, M, D).
            layout: The masks and edges.
            flows: Receives a function that gives what flows from each entity to each other, which is the
                mask times the attention, (B, E, E).

        Returns:
            The new context and question, and the soft mask's logits (B, E).
        """
        entities = pool_entities(context, layout.mentions)
        query = self.relevance(masked_mean(question, layout.question[:, None]))
        logits = (entities @ (query * context.shape[-1] ** -0.5).mT)[..., 0]
        mask = logits.sigmoid()[..., None]
        masked, edges = mask * entities, layout.edges
        if flows is not None:
            flows.append(lambda: mask * self.attention.attention_weights(masked, edges)[:, :, 0].mean(1).mT)
        entities = self.attention(masked, edges).relu()

        if self.update_question:
            question, _ = self.update_question(question, layout.question, entities, layout.mentions.any(-1))
        written = layout.mentions.mT.to(entities.dtype) @ entities
        context = self.normalize(self.mix(torch.cat([context, written], -1), layout.tokens))
        return context, question, logits
