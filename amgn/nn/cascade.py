"""DFGN's cascade of BiLSTMs: answer start, answer end, answer type."""

import torch
from torch import Tensor, nn

from amgn.features.features import ANSWER_TYPES
from amgn.nn.fixed import fix_bias
from amgn.nn.lstm import BiLSTM
from amgn.nn.masked import masked_max


def span_ends(states: Tensor, spans: Tensor) -> Tensor:
    """A BiLSTM's (B, L, 2 D) and (B, S, 2) ranges -> (B, S, 2 D): each direction where it leaves a span."""
    ahead, behind = states.chunk(2, -1)
    first, last = spans[..., :1], (spans[..., 1:] - 1).clamp(min=0)
    return torch.cat([ahead.take_along_dim(last, 1), behind.take_along_dim(first, 1)], -1)


class Cascade(nn.Module):
    def __init__(self, dim: int, dropout: float, evidence: int = 1) -> None:
        super().__init__()
        self.start_lstm = BiLSTM(dim + evidence, dim, dropout)
        self.end_lstm = BiLSTM(3 * dim + evidence, dim, dropout)
        self.type_lstm = BiLSTM(3 * dim + evidence, dim, dropout)
        self.start_head = fix_bias(nn.Linear(2 * dim, 1))
        self.end_head = fix_bias(nn.Linear(2 * dim, 1))
        self.type_head = nn.Linear(2 * dim, len(ANSWER_TYPES))

    def forward(self, states: Tensor, support: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(B, L, D), its sentence's evidence (B, L, E) and (B, L) -> logits (B, L), (B, L), (B, 3)."""
        start = self.start_lstm(torch.cat([states, support], -1), mask)
        end = self.end_lstm(torch.cat([states, start, support], -1), mask)
        kind = self.type_lstm(torch.cat([states, end, support], -1), mask)
        return (
            self.start_head(start)[..., 0],
            self.end_head(end)[..., 0],
            self.type_head(masked_max(kind, mask)),
        )
