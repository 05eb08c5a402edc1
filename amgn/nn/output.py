"""What a reader returns, and the joint loss on it."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from amgn.data.batch import Batch
from amgn.data.features import NO_SPAN


class ReaderOutput(NamedTuple):
    """Float32 logits. Tokens outside the context, and unused sentence slots, hold the lowest float."""

    start: Tensor  # (B, L)
    end: Tensor  # (B, L)
    answer_type: Tensor  # (B, 3)
    support: Tensor  # (B, S)


class Attention(NamedTuple):
    """The weights of one graph update, summed over its relations."""

    hop: int
    group: str
    weights: Tensor  # (..., N, N), receiver then sender


def joint_loss(output: ReaderOutput, batch: Batch, support_weight: float) -> Tensor:
    """(B,): one loss a question, so that a mean does not depend on how a batch is split."""
    kind, start, end = batch.answer.unbind(1)
    spans = batch.spans[:, -output.support.shape[1] :]
    real = spans[..., 1] > spans[..., 0]
    support = F.binary_cross_entropy_with_logits(output.support, batch.support.float(), reduction="none")
    return (
        F.cross_entropy(output.start, start, ignore_index=NO_SPAN, reduction="none")
        + F.cross_entropy(output.end, end, ignore_index=NO_SPAN, reduction="none")
        + F.cross_entropy(output.answer_type, kind, reduction="none")
        + support_weight * (support * real).sum(1) / real.sum(1)
    )
