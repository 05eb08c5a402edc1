"""Encoder, fusion blocks and the prediction cascade."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig

from amgn.config import MAX_HOPS, CitingConfig, GraphConfig, Width
from amgn.data.example import Example, Selection
from amgn.explain.explanation import Explanation, HeatMap
from amgn.explain.walks import node_map, shown_entities, steps_along
from amgn.features.batch import Batch, span_mask
from amgn.features.featurize import Featurizer
from amgn.features.nodes import Nodes
from amgn.nn.lstm import BiLSTM, span_ends
from amgn.nn.output import ReaderOutput, joint_loss, unbatch
from amgn.nn.trainable import term
from amgn.prediction import Quote
from amgn.readers.base import finite
from amgn.readers.decoding import decode, sentence_probabilities
from amgn.readers.dfgn.data import LINKS, EntityFeatures, breadth_first, entity_features, strongest_path
from amgn.readers.dfgn.fusion import HEADS, Flow, FusionBlock, Layout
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
        dim = config.node_dim
        self.blocks = nn.ModuleList(
            FusionBlock(dim, config.dropout, last=hop == config.hops - 1) for hop in range(config.hops)
        )
        self.support_lstm = BiLSTM(dim, dim, config.dropout)
        self.support_head = nn.Linear(2 * dim, 1)
        self.add_heads()

    @classmethod
    def graph_settings(cls, graph: GraphConfig) -> GraphConfig:
        return graph.with_only(ee=LINKS)

    def row(self, featurize: Featurizer, example: Example, chosen: Sequence[int]) -> EntityFeatures:
        return entity_features(Nodes(example, featurize(example, chosen)))

    def collate(self, rows: Sequence[EntityFeatures], device: torch.device) -> EntityBatch:
        joint = super().collate(rows, device)
        entities = joint.slots["entity"]
        asked = torch.zeros(len(rows), entities.stop, dtype=torch.bool)
        for b, row in enumerate(rows):
            asked[b, row.asked] = True
        # DFGN has one kind of edge.
        return EntityBatch(joint, joint.edges[0, :, entities, entities].clamp(max=1), asked.to(device))

    def forward(self, batch: EntityBatch, flows: list[Flow] | None = None) -> tuple[ReaderOutput, Tensor]:
        """Read a batch of questions.

        Args:
            batch: From `collate`.
            flows: Receives each hop's flow.

        Returns:
            The logits of the answer and the sentences, and those of the soft masks, (B, hops, E).
        """
        joint = batch.joint
        states, context, question, question_mask = self.encode(joint)
        mentions = span_mask(joint.spans[:, joint.slots["entity"]], states.shape[1])
        layout = Layout(joint.tokens.mask, question_mask, mentions, batch.edges)
        masks = []
        for block in self.blocks:
            context, question, mask = block(context, question, layout, flows)
            masks.append(mask.float())

        ends = span_ends(self.support_lstm(context, layout.tokens), joint.spans[:, joint.slots["sentence"]])
        output = self.cite_and_answer(joint, states, context, self.support_head(ends)[..., 0])
        return output, torch.stack(masks, 1)

    def loss(self, output: tuple[ReaderOutput, Tensor], batch: EntityBatch) -> Tensor:
        """Each question's loss, (B,). One that names no entity leaves the masks unsupervised."""
        (logits, masks), config = output, self.config
        wanted = breadth_first(batch.asked, batch.edges, config.hops).float()
        errors = F.binary_cross_entropy_with_logits(masks, wanted, reduction="none").mean(1)
        real = (batch.joint.spans[:, batch.joint.slots["entity"], 1] > 0) & batch.asked.any(1, keepdim=True)
        mask_loss = (errors * real).sum(1) / real.sum(1).clamp(min=1)
        return joint_loss(logits, batch.joint, config.support_weight) + term(
            "mask", config.mask_weight * mask_loss
        )

    def read(self, rows: Sequence[EntityFeatures]) -> list[tuple[ReaderOutput, Flow]]:
        flows: list[Flow] = []
        logits, _ = self(self.collate(rows, self.device), flows)

        @cache
        @torch.inference_mode()
        def whole() -> Tensor:
            return torch.stack([flow() for flow in flows], 1).cpu()

        return [(out, partial(lambda b: whole()[b], b)) for b, out in enumerate(unbatch(finite(*logits)))]

    def interpret(
        self, example: Example, selection: Selection, row: EntityFeatures, output: ReaderOutput, trace: Flow
    ) -> Explanation:
        nodes = Nodes(example, row)
        path = cache(lambda: strongest_path(nodes, trace()))

        def heat_maps() -> Iterator[HeatMap]:
            flows, visited = trace(), [node for node, _ in path()]
            shown, name = shown_entities(flows.sum((0, 2))[: len(nodes.entities)].tolist(), visited)
            for hop, flow in enumerate(flows):
                caption = f"The flow between {name}"
                yield node_map(nodes, hop, caption, flow, shown, shown, visited[hop : hop + 2])

        return Explanation(
            example,
            decode(nodes, output, self.config, selection.pairs),
            sentence_probabilities(nodes, output.support),
            [Quote(**entity) for entity in nodes.entities],
            _NOTE,
            heat_maps,
            lambda: steps_along(nodes, path()),
        )
