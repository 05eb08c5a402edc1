"""The extractor: one supporting sentence at a time, until it picks the end vector."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amgn.nn.masked import mask_logits, masked_max, masked_softmax


class Memory(NamedTuple):
    """What is read at each step (B questions, S sentence slots, M question tokens, D features)."""

    sentences: Tensor  # (B, S, D)
    real: Tensor  # (B, S) bool
    question: Tensor  # (B, M, D)
    question_mask: Tensor  # (B, M) bool


def _weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1) * shape[-1] ** -0.5)


class Extractor(nn.Module):
    """It has no submodules: ZeRO-3 gathers weights at each call of one, and ranks take unequal steps."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.end, self.initial = _weight(dim), _weight(dim, dim)
        self.gru_input, self.gru_state = _weight(3 * dim, dim), _weight(3 * dim, dim)
        self.gru_bias = nn.Parameter(torch.zeros(3 * dim))
        self.glimpse_word, self.glimpse_state = _weight(dim, dim), _weight(dim, dim)
        self.glimpse_score = _weight(dim)
        self.point_sentence, self.point_state = _weight(dim, dim), _weight(dim, 2 * dim)
        self.point_score = _weight(dim)

    def start(self, memory: Memory) -> Tensor:
        """The state before the first step, (B, D): the maximum over a map of the sentences."""
        return masked_max(F.linear(memory.sentences, self.initial), memory.real)

    def advance(self, state: Tensor, sentence: Tensor) -> Tensor:
        """Take a GRU's step from `state` (B, D) on the `sentence` (B, D) that was just taken."""
        given = F.linear(sentence, self.gru_input, self.gru_bias).chunk(3, -1)
        held = F.linear(state, self.gru_state).chunk(3, -1)
        reset, keep = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
        return keep * state + (1 - keep) * (given[2] + reset * held[2]).tanh()

    def point(self, memory: Memory, state: Tensor, taken: Tensor) -> tuple[Tensor, Tensor]:
        """Score what to take next. The end cannot come before any sentence.

        Args:
            memory: Of B questions, or of one question for all B states.
            state: (B, D).
            taken: (B, S) bool, the sentences that are taken already.

        Returns:
            Log-probabilities (B, S + 1) with the end last, and the glimpse at the question (B, M).
        """
        words = F.linear(memory.question, self.glimpse_word)
        scores = (words + F.linear(state, self.glimpse_state)[:, None]).tanh() @ self.glimpse_score
        attention = masked_softmax(scores, memory.question_mask)
        glimpse = (attention[..., None] * words).sum(1)

        end = self.end.to(memory.sentences.dtype).expand(len(memory.sentences), 1, -1)
        options = F.linear(torch.cat([memory.sentences, end], 1), self.point_sentence)
        wanted = F.linear(torch.cat([glimpse.to(state.dtype), state], -1), self.point_state)
        allowed = torch.cat([memory.real & ~taken, taken.any(1, keepdim=True)], 1)
        logits = (options + wanted[:, None]).tanh() @ self.point_score
        return mask_logits(allowed, logits).log_softmax(1), attention.float()

    def forward(self, memory: Memory, gold: Tensor, most: int) -> tuple[Tensor, Tensor]:
        """Follow the likeliest remaining sentence of `gold`, (B, S) bool, and then the end.

        No row of `gold` has more than `most` sentences.
        Returns the (B,) negative log-likelihood, and the (B,) coverage penalty for glimpsing a word again.
        """
        state, taken, count = self.start(memory), torch.zeros_like(gold), gold.sum(1)
        covered = torch.zeros_like(memory.question_mask, dtype=torch.float32)
        nll = coverage = torch.zeros_like(count, dtype=torch.float32)
        # At least two steps, so that the GRU has a gradient on every rank.
        for step in range(max(most, 1) + 1):
            active = (step <= count) & (count > 0)
            log_probs, attention = self.point(memory, state, taken)
            wanted = torch.cat([gold & ~taken, (step >= count)[:, None]], 1)
            best, choice = torch.where(wanted, log_probs, -torch.inf).max(1)
            nll = nll - torch.where(active, best, 0)
            coverage = coverage + active * torch.minimum(covered, attention).sum(1)
            covered = covered + attention

            chosen = F.one_hot(choice, gold.shape[1] + 1)[:, :-1].bool()
            state, taken = self.advance(state, (memory.sentences * chosen[..., None]).sum(1)), taken | chosen
        return nll, coverage
