"""What a reader returns, and the joint loss on it."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from amgn.features.batch import Batch
from amgn.features.features import NO_SPAN, UNLABELLED
from amgn.nn.masked import mask_logits
from amgn.nn.trainable import term


class ReaderOutput(NamedTuple):
    """Float32 logits. Tokens outside the context, and unused sentence slots, hold the lowest float."""

    start: Tensor  # (B, L)
    end: Tensor  # (B, L)
    answer_type: Tensor  # (B, 3), or (B, 4) with NO_ANSWER if the reader abstains
    support: Tensor  # (B, S)


def reader_output(
    batch: Batch, answer: Sequence[Tensor], support: Tensor, *, abstain: bool = False
) -> ReaderOutput:
    """Mask the padding out of a reader's logits.

    Args:
        batch: Says what is padding.
        answer: The start (B, L), the end (B, L) and the type (B, 3).
        support: (B, S).
        abstain: Adds the type NO_ANSWER. Its log-odds are the first token's against the whole context, as a
            start and as an end, because that is where SQuAD 2.0's encoders have learnt to score it.

    Returns:
        The logits in float32.
    """
    start, end, kind = answer
    output = ReaderOutput(
        start=mask_logits(batch.context_mask, start),
        end=mask_logits(batch.context_mask, end),
        answer_type=kind.float(),
        support=mask_logits(_real_sentences(batch), support),
    )
    if not abstain:
        return output
    log_odds = (start[:, 0] - output.start.logsumexp(1) + (end[:, 0] - output.end.logsumexp(1))) / 2
    return output._replace(answer_type=torch.cat([output.answer_type.log_softmax(1), log_odds[:, None]], 1))


def unbatch(logits: Sequence[Tensor]) -> list[ReaderOutput]:
    """Each question's own logits, with any padding."""
    return [ReaderOutput(*row) for row in zip(*logits, strict=True)]


def _real_sentences(batch: Batch) -> Tensor:
    spans = batch.spans[:, batch.slots["sentence"]]
    return spans[..., 1] > spans[..., 0]


def span_loss(start: Tensor, end: Tensor, span: Tensor) -> Tensor:
    """The cross-entropy of a span's two ends.

    Args:
        start: (B, L) logits.
        end: (B, L) logits.
        span: (B, 2), the gold first and last tokens.

    Returns:
        (B,), which is zero where the span is NO_SPAN.
    """
    loss = partial(F.cross_entropy, ignore_index=NO_SPAN, reduction="none")
    return loss(start, span[:, 0]) + loss(end, span[:, 1])


def answer_loss(output: ReaderOutput, batch: Batch) -> Tensor:
    """The loss of the answer's span and type.

    Args:
        output: The logits.
        batch: Has the gold answers.

    Returns:
        (B,). There is one loss for each question, so that a mean does not depend on how a batch is split.
    """
    kind = F.cross_entropy(output.answer_type, batch.answer[:, 0], reduction="none")
    return term("span", span_loss(output.start, output.end, batch.answer[:, 1:])) + term("type", kind)


def joint_loss(output: ReaderOutput, batch: Batch, support_weight: float) -> Tensor:
    """The answer's loss, plus the weighted mean loss of a question's sentences.

    Args:
        output: The logits.
        batch: Has the labels.
        support_weight: The weight of the sentences' loss.

    Returns:
        (B,). A question with no supporting facts has the answer's loss alone.
    """
    labelled = _real_sentences(batch) & (batch.support != UNLABELLED)
    errors = F.binary_cross_entropy_with_logits(
        output.support, (batch.support == 1).float(), reduction="none"
    )
    support = (errors * labelled).sum(1) / labelled.sum(1).clamp(min=1)
    return answer_loss(output, batch) + term("support", support_weight * support)
