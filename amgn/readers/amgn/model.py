"""Encoder, graph reasoning and prediction heads."""

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForQuestionAnswering, PreTrainedConfig

from amgn.config import GraphConfig, ReaderConfig
from amgn.data.batch import Batch, span_mask
from amgn.data.features import ANSWER_TYPES
from amgn.nn import encoder
from amgn.nn.adapters import add_adapters
from amgn.nn.attention import BiAttention, SpanPooling
from amgn.nn.cascade import Cascade
from amgn.nn.masked import masked_max
from amgn.nn.output import Attention, ReaderOutput, joint_loss
from amgn.nn.trainable import Trainable
from amgn.readers.amgn.reasoning import Reasoning


class EncoderHeads(nn.Module):
    """Linear heads straight on the encoder, whose logits are added to the paper's."""

    def __init__(self, hidden: int, span: nn.Module | None) -> None:
        super().__init__()
        self.span = span or nn.Linear(hidden, 2)
        self.answer_type = nn.Linear(hidden, len(ANSWER_TYPES))
        self.support = nn.Linear(hidden, 1)

    def forward(self, states: Tensor, sentences: Tensor) -> ReaderOutput:
        """(B, L, H) and the (B, S, L) tokens of each sentence, as ones."""
        start, end = self.span(states).unbind(-1)
        support = (sentences @ self.support(states))[..., 0] / sentences.sum(-1).clamp(min=1)
        return ReaderOutput(start, end, self.answer_type(states[:, 0]), support)


class AMGNReader(Trainable):
    def __init__(
        self, config: ReaderConfig, graph: GraphConfig, architecture: PreTrainedConfig, *, pretrained: bool
    ) -> None:
        super().__init__()
        self.config, self.graph = config, graph
        if any(name.endswith("ForQuestionAnswering") for name in architecture.architectures or ()):
            model = encoder.build(AutoModelForQuestionAnswering, config, architecture, pretrained)
        else:
            model = encoder.build(AutoModel, config, architecture, pretrained)
        self.encoder = model.base_model
        if getattr(self.encoder, "pooler", None) is not None:
            self.encoder.pooler = None  # It would never get a gradient.
        add_adapters(self.encoder, config)

        hidden, dim = architecture.hidden_size, config.node_dim
        self.bi_attention = BiAttention(hidden, dim, config.dropout)
        self.pooling = SpanPooling(dim)
        self.reasoning = Reasoning(config, graph)
        self.support_head = nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, 1))
        self.cascade = Cascade(dim, config.dropout)
        span_head = getattr(model, "qa_outputs", None)
        self.encoder_heads = EncoderHeads(hidden, span_head) if config.encoder_heads else None
        self._pretrained = [self.encoder, span_head] if span_head and self.encoder_heads else [self.encoder]

    def pretrained(self) -> list[nn.Module]:
        return self._pretrained

    def forward(self, batch: Batch, attention: list[Attention] | None = None) -> ReaderOutput:
        """The graph's weights are added to `attention`.

        Every layer runs whatever the batch holds, which ZeRO relies on.
        """
        states = encoder.run(self.encoder, batch.tokens).last_hidden_state
        # The question comes first, so attention need look no further than its last token.
        asked = int(batch.question_mask.any(0).cumsum(0).argmax()) + 1
        question_mask = batch.question_mask[:, :asked]
        context, question = self.bi_attention(states, batch.context_mask, states[:, :asked], question_mask)

        spans = span_mask(batch.spans, states.shape[1])
        real = spans.any(-1)
        nodes = self.pooling(context, spans)
        nodes = self.reasoning(nodes, real, masked_max(question, question_mask), batch.edges, attention)

        first = self.graph.max_entities
        sentences = spans[:, first:].to(context.dtype)
        support = self.support_head(nodes[:, first:])[..., 0]
        direct = self.encoder_heads(states, sentences) if self.encoder_heads else None
        if direct:
            support = support + direct.support
        start, end, kind = self.cascade(context, sentences.mT @ support[..., None], batch.tokens.mask)
        if direct:
            start, end, kind = start + direct.start, end + direct.end, kind + direct.answer_type

        lowest = torch.finfo(torch.float32).min
        return ReaderOutput(
            start=torch.where(batch.context_mask, start.float(), lowest),
            end=torch.where(batch.context_mask, end.float(), lowest),
            answer_type=kind.float(),
            support=torch.where(real[:, first:], support.float(), lowest),
        )

    def loss(self, output: ReaderOutput, batch: Batch) -> Tensor:
        """(B,)"""
        return joint_loss(output, batch, self.config.support_weight)
