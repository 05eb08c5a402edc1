"""Encoder, evidence layer and answer layer, trained together."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from transformers import PreTrainedConfig

from amgn.config import GraphConfig, JointConfig, Positive
from amgn.data.example import Example, Selection
from amgn.explain.explanation import Explanation, HeatMap, sentence_labels
from amgn.features.batch import Batch, span_mask
from amgn.features.features import Features
from amgn.features.nodes import Nodes
from amgn.nn.lstm import BiLSTM, span_ends
from amgn.nn.masked import masked_mean
from amgn.nn.output import ReaderOutput, answer_loss, reader_output, unbatch
from amgn.nn.trainable import term
from amgn.prediction import Evidence, Step
from amgn.readers.base import finite
from amgn.readers.decoding import answer_nodes, assemble, read_answer
from amgn.readers.joint import JointReader
from amgn.readers.qfe.extractor import Extractor, Memory
from amgn.readers.qfe.inference import Extraction, inclusion, search

_NOTE = (
    "The supporting sentences in the order that they were extracted. Each arrow gives the probability of "
    "taking that sentence after those before it."
)


class QFEConfig(JointConfig):
    kind: Literal["qfe"] = "qfe"
    support_weight: float = Field(default=1.0, ge=0)
    coverage_weight: float = Field(default=1.0, ge=0)
    beam: Positive = 5


class QFEReader(JointReader):
    config_type = QFEConfig
    uses_mentions = False

    def __init__(
        self, config: QFEConfig, graph: GraphConfig, architecture: PreTrainedConfig, *, pretrained: bool
    ) -> None:
        super().__init__(config, graph, architecture, pretrained=pretrained)
        dim = config.node_dim
        self.context_lstm = BiLSTM(dim, dim, config.dropout)
        self.sentence = nn.Sequential(nn.Linear(3 * dim, dim), nn.LayerNorm(dim))
        self.extractor = Extractor(dim)
        self.add_heads(evidence=dim, support=False)

    @classmethod
    def graph_settings(cls, graph: GraphConfig) -> GraphConfig:
        return graph.with_only()

    def _layers(self, batch: Batch) -> tuple[ReaderOutput, Memory]:
        """No sentence is scored alone, so the support logits are zeros."""
        states, context, question, question_mask = self.encode(batch)
        spans = batch.spans[:, batch.slots["sentence"]]
        tokens = span_mask(spans, states.shape[1])
        ends = span_ends(self.context_lstm(context, batch.tokens.mask), spans)
        sentences = self.sentence(torch.cat([ends, masked_mean(context, tokens)], -1))

        answer = self.answer_logits(batch, states, context, tokens.mT.to(sentences.dtype) @ sentences)
        output = reader_output(batch, answer, torch.zeros_like(batch.support))
        return output, Memory(sentences, tokens.any(-1), question, question_mask)

    def forward(self, batch: Batch) -> tuple[ReaderOutput, Tensor, Tensor]:
        """The answer's logits, and the extractor's two (B,) losses along the gold sentences."""
        output, memory = self._layers(batch)
        nll, coverage = self.extractor(memory, batch.support == 1, batch.most_facts)
        return output, nll, coverage

    def loss(self, output: tuple[ReaderOutput, Tensor, Tensor], batch: Batch) -> Tensor:
        """Each question's loss, (B,): the answer's, and the extractor's with its coverage penalty."""
        (logits, nll, coverage), config = output, self.config
        evidence = nll + config.coverage_weight * coverage
        return answer_loss(logits, batch) + term("support", config.support_weight * evidence)

    def read(self, rows: Sequence[Features]) -> list[tuple[ReaderOutput, list[Extraction]]]:
        output, memory = self._layers(self.collate(rows, self.device))
        results = []
        for b, (row, logits) in enumerate(zip(rows, unbatch(finite(*output)), strict=True)):
            own, count = Memory(*(part[b : b + 1] for part in memory)), len(row.sentence_start)
            own = own._replace(sentences=own.sentences[:, :count], real=own.real[:, :count])
            results.append((logits, search(self.extractor, own, self.config.beam)))
        return results

    def interpret(
        self,
        example: Example,
        selection: Selection,
        row: Features,
        output: ReaderOutput,
        trace: list[Extraction],
    ) -> Explanation:
        nodes, best = Nodes(example, row), trace[0]
        keys, support = nodes.sentence_keys(), inclusion(trace, len(nodes.sentences))
        answer = read_answer(nodes, output, self.config.rules)
        cited = sorted({*best.sentences, *answer_nodes(nodes, answer, self.config.rules)})
        evidence = [Evidence(**nodes.sentences[s], probability=support[s]) for s in cited]
        chain = tuple(
            Step(**nodes.sentences[s], kind="sentence", weight=float(probs[s]))
            for s, probs in zip(best.sentences, best.steps, strict=False)
        )
        prediction = assemble(example, answer, evidence, (paragraph for paragraph, _ in keys), row.dropped)
        choices = HeatMap(
            "Extraction",
            "What each step would take next",
            [f"Step {n + 1}" for n in range(len(best.steps))],
            [*sentence_labels(keys).values(), "Stop"],
            [probs.tolist() for probs in best.steps],
            set(enumerate([*best.sentences, len(keys)])),
        )
        sentences = dict(zip(keys, support, strict=True))
        return Explanation(example, replace(prediction, chain=chain), sentences, (), _NOTE, lambda: [choices])
