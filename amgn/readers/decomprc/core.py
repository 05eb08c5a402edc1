"""One encoder, with heads that point into a question and heads that read a paragraph."""

from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig

from amgn.config import ReaderConfig
from amgn.features.features import ANSWER_TYPES, NO_SPAN
from amgn.nn import encoder
from amgn.nn.biases import fix_bias
from amgn.nn.masked import mask_logits, masked_mean
from amgn.nn.output import span_loss
from amgn.nn.trainable import Trainable, term
from amgn.readers.decomprc.data import CoreBatch
from amgn.readers.decomprc.pointers import POINTER_COUNT, ROUTES
from amgn.readers.passage import NULL, PassageBatch


class CoreOutput(NamedTuple):
    """Float32 logits."""

    start: Tensor  # (B, L)
    end: Tensor  # (B, L)
    answer_type: Tensor  # (B, 3)
    route: Tensor  # (B, 4)
    pointers: Tensor  # (B, POINTER_COUNT, L)


class Core(Trainable):
    def __init__(self, config: ReaderConfig, architecture: PreTrainedConfig, pretrained: bool) -> None:
        super().__init__()
        hidden = architecture.hidden_size
        self.encoder, span_head = encoder.build_reader(config, architecture, pretrained)
        self.span = fix_bias(span_head or nn.Linear(hidden, 2))
        self._pretrained = [self.encoder, span_head] if span_head else [self.encoder]
        self.dropout = nn.Dropout(config.dropout)
        self.answer_type = nn.Linear(hidden, len(ANSWER_TYPES))
        self.route = nn.Linear(hidden, len(ROUTES))
        self.pointers = fix_bias(nn.Linear(hidden, POINTER_COUNT))

    def pretrained(self) -> list[nn.Module]:
        return self._pretrained

    def read(self, batch: PassageBatch) -> CoreOutput:
        """Run every head on a batch of questions, each alone or beside one paragraph."""
        states = encoder.run(self.encoder, batch.tokens).last_hidden_state
        thinned = self.dropout(states)
        return CoreOutput(
            *batch.span_logits(self.span(states)),
            self.answer_type(thinned[:, NULL]).float(),
            self.route(masked_mean(thinned, batch.allowed[:, None]))[:, 0].float(),
            mask_logits(batch.allowed[:, None], self.pointers(thinned).mT),
        )

    def forward(self, batch: CoreBatch) -> CoreOutput:
        return self.read(batch.passages)

    def loss(self, output: CoreOutput, batch: CoreBatch) -> Tensor:
        """Each row's loss, (B,): the sum over the targets that it has."""
        loss = partial(F.cross_entropy, ignore_index=NO_SPAN, reduction="none")
        return (
            term("span", span_loss(output.start, output.end, batch.answer[:, 1:]))
            + term("type", loss(output.answer_type, batch.answer[:, 0]))
            + term("route", loss(output.route, batch.decomposition[:, 0]))
            + term("pointers", loss(output.pointers.mT, batch.decomposition[:, 1:]).sum(1))
        )
