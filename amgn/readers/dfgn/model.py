"""Encoder, fusion blocks and the prediction cascade."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig

from amgn.config import MAX_HOPS, CitingConfig, GraphConfig, Width
from amgn.data.example import Example
from amgn.data.selection import Selection
from amgn.explain.explanation import Explanation, HeatMap
from amgn.explain.walks import node_map, shown_entities, steps_along
from amgn.features.batch import Batch, span_mask
from amgn.features.featurize import Featurizer
from amgn.features.nodes import Nodes
from amgn.nn.cascade import Cascade, span_ends
from amgn.nn.heads import EncoderHeads
from amgn.nn.lstm import BiLSTM
from amgn.nn.output import ReaderOutput, joint_loss, reader_output, unbatch
from amgn.prediction import Quote
from amgn.readers.base import finite
from amgn.readers.decoding import decode
from amgn.readers.dfgn.data import EntityFeatures, breadth_first, entity_features, strongest_path
from amgn.readers.dfgn.fusion import HEADS, FusionBlock, Layout
from amgn.readers.joint import JointReader

_NOTE = (
    "The path that carries the most to new entities, one step a hop. Each arrow gives an entity's soft mask "
    "times the share that it sends to the next. It need not be why the model answers as it does."
)


class DFGNConfig(CitingConfig):
    kind: Literal["dfgn"] = "dfgn"
    node_dim: Width = Field(default=300, multiple_of=HEADS)
    hops: int = Field(default=2, ge=1, le=MAX_HOPS)
    mask_weight: float = Field(default=1.0, ge=0)


class EntityBatch(NamedTuple):
    joint: Batch
    edges: Tensor  # (B, E, E) uint8
    asked: Tensor  # (B, E) bool


class DFGNReader(JointReader):
    config_type = DFGNConfig
    row_type = EntityFeatures
    fused = True

    def __init__(
        self, config: DFGNConfig, graph: GraphConfig, architecture: PreTrainedConfig, *, pretrained: bool
    ) -> None:
        super().__init__(config, graph, architecture, pretrained=pretrained)
        hidden, dim = architecture.hidden_size, config.node_dim
        self.blocks = nn.ModuleList(
            FusionBlock(dim, config.dropout, last=hop == config.hops - 1) for hop in range(config.hops)
        )
        self.support_lstm = BiLSTM(dim, dim, config.dropout)
        self.support_head = nn.Linear(2 * dim, 1)
        self.cascade = Cascade(dim, config.dropout)
        self.encoder_heads = EncoderHeads(hidden, *self._span_heads) if config.encoder_heads else None

    def row(self, featurize: Featurizer, example: Example, chosen: Sequence[int]) -> EntityFeatures:
        return entity_features(Nodes(example, featurize(example, chosen)), self.graph)

    def collate(self, rows: Sequence[EntityFeatures], device: torch.device) -> EntityBatch:
        joint, count = super().collate(rows, device), self.graph.max_entities
        asked = torch.zeros(len(rows), count, dtype=torch.bool)
        for b, row in enumerate(rows):
            asked[b, row.asked] = True
        return EntityBatch(joint, joint.edges[:, :count, :count].contiguous(), asked.to(device))

    def forward(self, batch: EntityBatch, flows: list[Tensor] | None = None) -> tuple[ReaderOutput, Tensor]:
        """The logits, and those of the soft masks (B, hops, E). Each hop's flow is added to `flows`."""
        joint, first = batch.joint, self.graph.max_entities
        states, context, question, question_mask = self.encode(joint)
        spans = span_mask(joint.spans, states.shape[1])
        layout = Layout(joint.tokens.mask, question_mask, spans[:, :first], batch.edges)
        masks = []
        for block in self.blocks:
            context, question, mask = block(context, question, layout, flows)
            masks.append(mask.float())

        sentences = spans[:, first:].to(context.dtype)
        ends = span_ends(self.support_lstm(context, layout.tokens), joint.spans[:, first:])
        support = self.support_head(ends)[..., 0]
        if self.encoder_heads:
            support = self.encoder_heads.add_to_support(support, states, sentences)
        answer = self.cascade(context, sentences.mT @ support[..., None], layout.tokens)
        if self.encoder_heads:
            answer = self.encoder_heads.add_to_answer(answer, states)
        return reader_output(joint, answer, support), torch.stack(masks, 1)

    def loss(self, output: tuple[ReaderOutput, Tensor], batch: EntityBatch) -> Tensor:
        """(B,). A question that names no entity leaves the masks unsupervised."""
        (logits, masks), config = output, self.config
        wanted = breadth_first(batch.asked, batch.edges, config.hops).float()
        errors = F.binary_cross_entropy_with_logits(masks, wanted, reduction="none").mean(1)
        real = (batch.joint.spans[:, : self.graph.max_entities, 1] > 0) & batch.asked.any(1, keepdim=True)
        mask_loss = (errors * real).sum(1) / real.sum(1).clamp(min=1)
        return joint_loss(logits, batch.joint, config.support_weight) + config.mask_weight * mask_loss

    def read(self, rows: Sequence[EntityFeatures]) -> list[tuple[ReaderOutput, Tensor]]:
        flows: list[Tensor] = []
        logits, _ = self(self.collate(rows, self.device), flows)
        return list(zip(unbatch(finite(*logits)), torch.stack(flows, 1).cpu(), strict=True))

    def interpret(
        self, example: Example, selection: Selection, row: EntityFeatures, output: ReaderOutput, trace: Tensor
    ) -> Explanation:
        nodes = Nodes(example, row)
        path = strongest_path(nodes, trace)
        visited = [node for node, _ in path]

        def heat_maps() -> Iterator[HeatMap]:
            shown, name = shown_entities(trace.sum((0, 2))[: len(nodes.entities)].tolist(), visited)
            for hop, flow in enumerate(trace):
                caption = f"The flow between {name}"
                yield node_map(nodes, hop, caption, flow, shown, shown, visited[hop : hop + 2])

        return Explanation(
            example,
            replace(decode(nodes, output, self.config, selection.pairs), chain=steps_along(nodes, path)),
            dict(zip(nodes.sentence_keys(), output.support.sigmoid().tolist(), strict=False)),
            [Quote(**entity) for entity in nodes.entities],
            _NOTE,
            heat_maps,
        )
