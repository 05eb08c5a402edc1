"""Bi-attention between question and context, and self-attentive pooling of spans."""

import torch
from torch import Tensor, nn

from amgn.nn.dropout import Dropout
from amgn.nn.masked import masked_softmax


class BiAttention(nn.Module):
    """BiDAF's attention in DFGN's form, which also narrows the encoder's states."""

    def __init__(self, hidden: int, dim: int, dropout: float) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)
        self.context_score = nn.Linear(hidden, 1, bias=False)
        self.question_score = nn.Linear(hidden, 1, bias=False)
        self.context_projection = nn.Linear(hidden, dim)
        self.question_projection = nn.Linear(hidden, dim)
        self.output = nn.Linear(4 * dim, dim)

    def forward(
        self, context: Tensor, context_mask: Tensor, question: Tensor, question_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Let each token of the context attend to the question.

        Args:
            context: (B, L, H).
            context_mask: (B, L) bool.
            question: (B, M, H).
            question_mask: (B, M) bool.

        Returns:
            The context (B, L, D) and the question (B, M, D).
        """
        x, y = self.dropout(context), self.dropout(question)
        scores = self.context_score(x) + self.question_score(y).mT + (x * x.shape[-1] ** -0.5) @ y.mT
        x, y = self.context_projection(x), self.question_projection(y)
        attended = masked_softmax(scores, question_mask[:, None]) @ y
        best = torch.where(question_mask[:, None], scores, torch.finfo(scores.dtype).min).amax(-1)
        summary = masked_softmax(best, context_mask)[:, None] @ x
        return self.output(torch.cat([x, attended, x * attended, summary * attended], -1)), y


class SpanPooling(nn.Module):
    """Eq. 3-4."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.score = nn.Linear(dim, 1, bias=False)

    def forward(self, states: Tensor, spans: Tensor) -> Tensor:
        """Pool the tokens of each of N spans.

        Args:
            states: (B, L, D).
            spans: (B, N, L) bool, the tokens of each span.

        Returns:
            (B, N, D). An empty span gives zeros.
        """
        return masked_softmax(self.score(states).mT, spans) @ states
