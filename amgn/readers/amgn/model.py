"""Encoder, graph reasoning and prediction heads."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from amgn.config import GraphConfig
from amgn.data.example import Example, Selection
from amgn.explain.explanation import Explanation
from amgn.features.batch import Batch, node_slots, span_mask
from amgn.features.features import Features
from amgn.features.nodes import Nodes
from amgn.nn.attention import SpanPooling
from amgn.nn.masked import masked_max
from amgn.nn.output import ReaderOutput, joint_loss, unbatch
from amgn.nn.trainable import term
from amgn.readers.amgn.chain import explain
from amgn.readers.amgn.chain_loss import chain_loss
from amgn.readers.amgn.config import AMGNConfig
from amgn.readers.amgn.reasoning import Attention, Reasoning
from amgn.readers.base import finite
from amgn.readers.decoding import decode
from amgn.readers.joint import JointReader


class GuidedOutput(NamedTuple):
    """What a training pass gives when the attention has a loss of its own."""

    logits: ReaderOutput
    chain_loss: Tensor  # (B,)


class AMGNReader(JointReader):
    config_type = AMGNConfig
    fused = True

    def __init__(
        self, config: AMGNConfig, graph: GraphConfig, architecture: PreTrainedConfig, *, pretrained: bool
    ) -> None:
        super().__init__(config, graph, architecture, pretrained=pretrained)
        dim = config.node_dim
        self.pooling = SpanPooling(dim)
        self.reasoning = Reasoning(config, self.schema)
        self.support_head = nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, 1))
        self.add_heads()
        self.flow_back = nn.Linear(dim, dim, bias=False) if config.flow_back else None
        if self.flow_back:
            nn.init.zeros_(self.flow_back.weight)  # Training starts from the model without it.

    def forward(self, batch: Batch, trace: list[Tensor] | None = None) -> Any:
        """Read a batch of questions.

        Args:
            batch: From `collate`.
            trace: Receives what `reasoning.attention` needs to give the graph's weights.

        Returns:
            The logits of the answer and of the sentences, as a `ReaderOutput`. With `chain_weight` and no
            `trace`, a `GuidedOutput`.
        """
        guided = trace is None and self.config.chain_weight > 0
        trace = [] if trace is None else trace
        states, context, question, question_mask = self.encode(batch)
        spans = span_mask(batch.spans, states.shape[1])
        question = masked_max(question, question_mask)
        nodes = self.pooling(context, spans)
        # By keyword, because ZeRO hands a module copies of its positional lists.
        nodes = self.reasoning(nodes, spans.any(-1), question, batch.edges, batch.slots, trace=trace)
        if self.flow_back:  # A token gets the sum over the nodes that cover it.
            context = context + spans.mT.to(context.dtype) @ self.flow_back(nodes)
        support = self.support_head(nodes[:, batch.slots["sentence"]])[..., 0]
        logits = self.cite_and_answer(batch, states, context, support)
        if not guided:
            return logits
        # This reads parameters, which ZeRO gathers only during a forward pass, so `loss` cannot do it.
        first_hop: Any = self.reasoning.hops[0]
        weights = (update.weights for update in self.reasoning.attention(trace[:1], batch.edges))
        updates = zip(weights, first_hop.updates.links(batch.edges), strict=True)
        return GuidedOutput(logits, chain_loss(updates, batch))

    def loss(self, output: ReaderOutput | GuidedOutput, batch: Batch) -> Tensor:
        """Each question's loss, (B,): the answer's, and the weighted losses of its sentences and chain."""
        if isinstance(output, GuidedOutput):
            return self.loss(output.logits, batch) + term(
                "chain", self.config.chain_weight * output.chain_loss
            )
        return joint_loss(output, batch, self.config.support_weight)

    def read(self, rows: Sequence[Features]) -> list[tuple[ReaderOutput, Callable[[], list[Attention]]]]:
        batch, trace = self.collate(rows, self.device), list[Tensor]()
        outputs, edges, slots = unbatch(finite(*self(batch, trace))), batch.edges, batch.slots

        @cache
        @torch.inference_mode()
        def whole() -> list[Attention]:
            return [
                a._replace(by_relation=a.by_relation.cpu()) for a in self.reasoning.attention(trace, edges)
            ]

        def own(b: int) -> list[Attention]:
            real = torch.tensor(node_slots(rows[b], slots))
            return [a._replace(by_relation=a.by_relation[b][:, real[:, None], real]) for a in whole()]

        return [(output, partial(own, b)) for b, output in enumerate(outputs)]

    def interpret(
        self,
        example: Example,
        selection: Selection,
        row: Features,
        output: ReaderOutput,
        trace: Callable[[], list[Attention]],
    ) -> Explanation:
        nodes = Nodes(example, row, self.schema.kinds)
        prediction = decode(nodes, output, self.config, selection.pairs)
        return explain(nodes, self.schema, prediction, output.support, trace)
