"""Encoder, graph reasoning and prediction heads."""

from collections.abc import Sequence

from torch import Tensor, nn
from transformers import PreTrainedConfig

from amgn.config import GraphConfig
from amgn.data.example import Example
from amgn.data.selection import Selection
from amgn.explain.explanation import Explanation
from amgn.features.batch import Batch, span_mask
from amgn.features.features import Features
from amgn.features.nodes import Nodes
from amgn.nn.attention import SpanPooling
from amgn.nn.cascade import Cascade
from amgn.nn.heads import EncoderHeads
from amgn.nn.masked import masked_max
from amgn.nn.output import ReaderOutput, joint_loss, reader_output, unbatch
from amgn.readers.amgn.chain import explain
from amgn.readers.amgn.config import AMGNConfig
from amgn.readers.amgn.reasoning import Attention, Reasoning
from amgn.readers.base import finite
from amgn.readers.decoding import decode
from amgn.readers.joint import JointReader


class AMGNReader(JointReader):
    config_type = AMGNConfig
    fused = True

    def __init__(
        self, config: AMGNConfig, graph: GraphConfig, architecture: PreTrainedConfig, *, pretrained: bool
    ) -> None:
        super().__init__(config, graph, architecture, pretrained=pretrained)
        hidden, dim = architecture.hidden_size, config.node_dim
        self.pooling = SpanPooling(dim)
        self.reasoning = Reasoning(config, graph)
        self.support_head = nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, 1))
        self.cascade = Cascade(dim, config.dropout)
        self.encoder_heads = EncoderHeads(hidden, *self._span_heads) if config.encoder_heads else None

    def forward(self, batch: Batch, attention: list[Attention] | None = None) -> ReaderOutput:
        """The graph's weights are added to `attention`."""
        states, context, question, question_mask = self.encode(batch)
        spans = span_mask(batch.spans, states.shape[1])
        real = spans.any(-1)
        nodes = self.pooling(context, spans)
        nodes = self.reasoning(nodes, real, masked_max(question, question_mask), batch.edges, attention)

        first = self.graph.max_entities
        sentences = spans[:, first:].to(context.dtype)
        support = self.support_head(nodes[:, first:])[..., 0]
        if self.encoder_heads:
            support = self.encoder_heads.add_to_support(support, states, sentences)
        answer = self.cascade(context, sentences.mT @ support[..., None], batch.tokens.mask)
        if self.encoder_heads:
            answer = self.encoder_heads.add_to_answer(answer, states)
        return reader_output(batch, answer, support)

    def loss(self, output: ReaderOutput, batch: Batch) -> Tensor:
        """(B,)"""
        return joint_loss(output, batch, self.config.support_weight)

    def read(self, rows: Sequence[Features]) -> list[tuple[ReaderOutput, list[Attention]]]:
        attention: list[Attention] = []
        outputs = unbatch(finite(*self(self.collate(rows, self.device), attention)))
        attention = [layer._replace(weights=layer.weights.cpu()) for layer in attention]
        results = []
        for b, (row, output) in enumerate(zip(rows, outputs, strict=True)):
            sentences = (self.graph.max_entities + s for s in range(len(row.sentence_start)))
            real = [*range(len(row.entity_start)), *sentences]
            own = [layer._replace(weights=layer.weights[b, real][:, real]) for layer in attention]
            results.append((output, own))
        return results

    def interpret(
        self,
        example: Example,
        selection: Selection,
        row: Features,
        output: ReaderOutput,
        trace: list[Attention],
    ) -> Explanation:
        nodes = Nodes(example, row)
        return explain(nodes, decode(nodes, output, self.config, selection.pairs), output.support, trace)
