"""The answer's heads: DFGN's cascade of BiLSTMs, two layers in its place, and those on the encoder."""

import torch
from torch import Tensor, nn

from amgn.features.features import ANSWER_TYPES
from amgn.nn.biases import fix_bias
from amgn.nn.dropout import Dropout
from amgn.nn.lstm import BiLSTM
from amgn.nn.masked import masked_max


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


class MLPHeads(nn.Module):
    """What `Cascade` does, by two layers and no recurrence."""

    def __init__(self, dim: int, dropout: float, evidence: int = 1) -> None:
        super().__init__()
        self.hidden = nn.Sequential(Dropout(dropout), nn.Linear(dim + evidence, 2 * dim), nn.ReLU())
        self.span = nn.Linear(2 * dim, 2, bias=False)  # A softmax would cancel a bias.
        self.answer_type = nn.Linear(2 * dim, len(ANSWER_TYPES))

    def forward(self, states: Tensor, support: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(B, L, D), its sentence's evidence (B, L, E) and (B, L) -> logits (B, L), (B, L), (B, 3)."""
        hidden = self.hidden(torch.cat([states, support], -1))
        start, end = self.span(hidden).unbind(-1)
        return start, end, self.answer_type(masked_max(hidden, mask))


class EncoderHeads(nn.Module):
    """Linear heads whose logits are added to a reader's own.

    `span` is the encoder's own head, if it was trained for question answering.
    """

    def __init__(self, hidden: int, span: nn.Module | None = None, *, support: bool = True) -> None:
        super().__init__()
        self.span = fix_bias(span or nn.Linear(hidden, 2))
        self.answer_type = nn.Linear(hidden, len(ANSWER_TYPES))
        if support:
            self.support = nn.Linear(hidden, 1)

    def add_to_support(self, logits: Tensor, states: Tensor, sentences: Tensor) -> Tensor:
        """Add the mean score of each sentence's tokens to its logit.

        Args:
            logits: The reader's own, (B, S).
            states: The encoder's, (B, L, H).
            sentences: (B, S, L), with ones at each sentence's tokens.

        Returns:
            The new logits, (B, S).
        """
        return logits + (sentences @ self.support(states))[..., 0] / sentences.sum(-1).clamp(min=1)

    def add_to_answer(
        self, logits: tuple[Tensor, Tensor, Tensor], states: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Add the encoder's own scores to the answer's logits.

        Args:
            logits: The reader's start (B, L), end (B, L) and type (B, 3).
            states: The encoder's, (B, L, H).

        Returns:
            The three logits, in the same shapes.
        """
        start, end = self.span(states).unbind(-1)
        return logits[0] + start, logits[1] + end, logits[2] + self.answer_type(states[:, 0])
