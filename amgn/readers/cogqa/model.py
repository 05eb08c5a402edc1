"""The two systems, trained together on the gold graph."""

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig

from amgn.config import GraphConfig
from amgn.features.tokens import PairEncoder
from amgn.nn.masked import mask_logits
from amgn.nn.output import span_loss
from amgn.nn.trainable import Trainable, term
from amgn.readers.base import Answerer, DatasetSpec, Reader
from amgn.readers.cogqa.config import CogQAConfig
from amgn.readers.cogqa.data import GraphRow, RowBatch, collate_rows, graph_row
from amgn.readers.cogqa.inference import CogQAAnswerer
from amgn.readers.cogqa.systems import (
    FORMS,
    Extraction,
    GraphBatch,
    SystemOne,
    SystemTwo,
    Verdict,
    candidates,
)
from amgn.readers.decoding import best_token_spans
from amgn.readers.passage import NULL


def _by_question(values: Tensor, present: Tensor) -> Tensor:
    """(R, ...) -> (B, P, ...), with zeros where there is no paragraph."""
    row = present.flatten().cumsum(0).view_as(present) * present  # Indexing by a mask waits for the device.
    return torch.cat([torch.zeros_like(values[:1]), values])[row]


class CogQAReader(Reader, Trainable):
    config_type = CogQAConfig

    def __init__(
        self, config: CogQAConfig, graph: GraphConfig, architecture: PreTrainedConfig, *, pretrained: bool
    ) -> None:
        super().__init__(config, graph, architecture, pretrained=pretrained)
        self.one = SystemOne(config, config.node_dim, architecture, pretrained)
        self.two = SystemTwo(config.node_dim)

    def pretrained(self) -> list[nn.Module]:
        return self.one.pretrained

    def forward(self, batch: RowBatch) -> tuple[Extraction, Verdict]:
        """A paragraph that lacks the answer offers System 1's own best span, as a wrong candidate."""
        found = self.one(batch.passages)
        # A batch has no text, so each token counts as a word.
        allowed = batch.passages.allowed & (torch.arange(found.words.shape[1], device=self.device) != NULL)
        logits = found.answer_start.detach(), found.answer_end.detach()
        guesses = best_token_spans(allowed, *logits, self.config.rules.max_answer_tokens)
        answers = candidates(found, torch.where(batch.answers == NULL, guesses, batch.answers))
        nodes = [_by_question(part, batch.present) for part in (found.meaning, *answers)]
        return found, self.two(GraphBatch._make([*nodes, batch.present, batch.links, batch.pair]))

    def loss(self, output: tuple[Extraction, Verdict], batch: RowBatch) -> Tensor:
        """Each question's loss, (B,): System 1's over its paragraphs, and System 2's for its form."""
        found, verdict = output
        hops = -(batch.hops * torch.stack([found.hop_start, found.hop_end]).log_softmax(-1)).sum((0, 2))
        reading = _by_question(
            hops + span_loss(found.answer_start, found.answer_end, batch.answers), batch.present
        )

        right = _by_question(batch.answers[:, 0] != NULL, batch.present)
        picking = -mask_logits(right, verdict.answer.log_softmax(1)).logsumexp(1)
        by_form = [
            torch.where(right.any(1), picking, 0),
            F.binary_cross_entropy_with_logits(verdict.yes, batch.outcome.float(), reduction="none"),
            F.binary_cross_entropy_with_logits(verdict.first, batch.outcome.float(), reduction="none"),
        ]
        reasoning = (torch.stack(by_form, 1) * F.one_hot(batch.form, len(FORMS))).sum(1)
        form = F.cross_entropy(verdict.form, batch.form, reduction="none")
        reading = reading.sum(1) / batch.present.sum(1)
        return term("system_1", reading) + term("system_2", reasoning) + term("form", form)

    def dataset_spec(self, part: str, tokenizer: Tokenizer) -> DatasetSpec:
        encode = PairEncoder(tokenizer, self.config.max_length)
        return DatasetSpec(
            GraphRow, lambda example, _, chosen: [graph_row(encode, example, chosen)], collate_rows, None
        )

    def answerer(self, tokenizer: Tokenizer) -> Answerer:
        return CogQAAnswerer(self.one, self.two, PairEncoder(tokenizer, self.config.max_length), self.config)
