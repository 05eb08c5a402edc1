"""What the readers share that encode all selected paragraphs in one sequence."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedConfig

from amgn.config import GraphConfig, JointConfig
from amgn.data.example import Example, Selection
from amgn.explain.explanation import Explanation
from amgn.features.batch import Batch, TokenBatch, by_length, collate, span_mask
from amgn.features.features import Features
from amgn.features.featurize import Featurizer
from amgn.graph.schema import Schema
from amgn.nn import encoder
from amgn.nn.attention import BiAttention
from amgn.nn.heads import Cascade, EncoderHeads, MLPHeads
from amgn.nn.output import ReaderOutput, reader_output
from amgn.nn.trainable import Trainable
from amgn.readers.base import Answerer, DatasetSpec, Reader

STATE_DTYPE = torch.bfloat16  # Of a frozen encoder's states. It has the range of float32.


class JointReader(Reader, Trainable):
    row_type: ClassVar[type[Features]] = Features
    uses_mentions = True

    def __init__(
        self, config: JointConfig, graph: GraphConfig, architecture: PreTrainedConfig, *, pretrained: bool
    ) -> None:
        super().__init__(config, graph, architecture, pretrained=pretrained)
        self.schema, self._hidden = Schema(self.graph), architecture.hidden_size
        self._abstain = config.can_abstain
        self.encoder, span_head = encoder.build_reader(config, architecture, pretrained)
        self._span_heads = [span_head] if span_head and config.encoder_heads else []
        self.bi_attention = BiAttention(architecture.hidden_size, config.node_dim, config.dropout)
        # From rows to their padded states. Training sets it for a frozen encoder, which is then not run.
        self.stored_states: Callable[[Sequence[Features]], Tensor] | None = None

    @classmethod
    def graph_settings(cls, graph: GraphConfig) -> GraphConfig:
        """All of `graph`. A subclass that has a fixed graph, or none, returns `graph.with_only(...)`."""
        return graph

    def add_heads(self, evidence: int = 1, *, support: bool = True) -> None:
        """Add the answer's heads, and those on the encoder if the settings ask for them.

        Args:
            evidence: How many features of its sentence the answer's heads read beside each token.
            support: Whether the reader scores each sentence alone.
        """
        config = self.config
        heads = {"cascade": Cascade, "mlp": MLPHeads}[config.heads]
        self.add_module(config.heads, heads(config.node_dim, config.dropout, evidence))
        self.encoder_heads = (
            EncoderHeads(self._hidden, *self._span_heads, support=support) if config.encoder_heads else None
        )

    def answer_logits(
        self, batch: Batch, states: Tensor, context: Tensor, evidence: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run the answer's heads, which `add_heads` made.

        Args:
            batch: The questions.
            states: The encoder's, (B, L, H).
            context: The reader's own states of the tokens, (B, L, D).
            evidence: What is known of each token's sentence, (B, L, E).

        Returns:
            The logits of the start (B, L), the end (B, L) and the type (B, 3), padding included.
        """
        answer = self.get_submodule(self.config.heads)(context, evidence, batch.tokens.mask)
        return self.encoder_heads.add_to_answer(answer, states) if self.encoder_heads else answer

    def cite_and_answer(self, batch: Batch, states: Tensor, context: Tensor, support: Tensor) -> ReaderOutput:
        """Run all the heads of a reader that scores each sentence alone.

        Args:
            batch: The questions.
            states: The encoder's, (B, L, H).
            context: The reader's own states of the tokens, (B, L, D).
            support: The reader's own logits of the sentences, (B, S). The answer's heads read them.

        Returns:
            All the logits.
        """
        sentences = span_mask(batch.spans[:, batch.slots["sentence"]], states.shape[1]).to(context.dtype)
        if self.encoder_heads:
            support = self.encoder_heads.add_to_support(support, states, sentences)
        answer = self.answer_logits(batch, states, context, sentences.mT @ support[..., None])
        return reader_output(batch, answer, support, abstain=self._abstain)

    def pretrained(self) -> list[nn.Module]:
        return [self.encoder, *self._span_heads]

    def run_encoder(self, tokens: TokenBatch) -> Tensor:
        """The last states, (B, L, H). A frozen encoder's are rounded, as those that training stored were."""
        states = encoder.run(self.encoder, tokens).last_hidden_state
        return states.to(STATE_DTYPE) if self.config.frozen else states

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Run the encoder and the bi-attention.

        Args:
            batch: B questions of up to L tokens, of which up to M are the question's.

        Returns:
            The encoder's states (B, L, H), the context (B, L, D), the question (B, M, D), and the
            question's mask (B, M).
        """
        states = self.run_encoder(batch.tokens) if batch.states is None else batch.states
        if self.config.frozen and not torch.is_autocast_enabled(states.device.type):
            states = states.to(self.bi_attention.output.weight.dtype)
        # The question comes first, so attention need look no further than its last token.
        asked = batch.question_width
        mask = batch.question_mask[:, :asked]
        context, question = self.bi_attention(states, batch.context_mask, states[:, :asked], mask)
        return states, context, question, mask

    def row(self, featurize: Featurizer, example: Example, chosen: Sequence[int]) -> Features:
        """One question's `row_type`, from the paragraphs `chosen`, in that order."""
        return featurize(example, chosen)

    def collate(self, rows: Sequence[Any], device: torch.device) -> Any:
        """The batch that `forward` and `loss` take, from what `row` made."""
        batch = collate(rows, self.graph, device)
        return batch._replace(states=self.stored_states(rows).to(device)) if self.stored_states else batch

    @abstractmethod
    def read(self, rows: Sequence[Any]) -> Sequence[tuple[ReaderOutput, Any]]:
        """Run the model on a batch, for prediction.

        Args:
            rows: What `row` made of each question.

        Returns:
            For each question, its logits on the CPU, and a trace of whatever else `interpret` needs.
        """

    @abstractmethod
    def interpret(
        self, example: Example, selection: Selection, row: Any, output: ReaderOutput, trace: Any
    ) -> Explanation:
        """Turn one question's logits into its answer, evidence and explanation.

        Args:
            example: The question.
            selection: What the selector chose.
            row: Its features.
            output: Its logits, with any padding.
            trace: What `read` gave beside them.

        Returns:
            The explanation, which holds the prediction.
        """

    def featurizer(self, tokenizer: Tokenizer) -> Featurizer:
        """What makes the tokens and the graph that this reader expects."""
        return Featurizer(
            tokenizer,
            self.config.max_length,
            self.graph,
            self.tagger,
            entities=self.uses_mentions,
            abstain=self._abstain,
        )

    def dataset_spec(self, part: str, tokenizer: Tokenizer) -> DatasetSpec:
        featurize = self.featurizer(tokenizer)
        return DatasetSpec(
            self.row_type,
            lambda example, _, chosen: [self.row(featurize, example, chosen)],
            self.collate,
            [self.graph.model_dump(), self.schema.cache_key(), self._abstain],
            texts_to_tag=featurize.texts_to_tag,
        )

    def answerer(self, tokenizer: Tokenizer) -> Answerer:
        return partial(self._explain, self.featurizer(tokenizer))

    @torch.inference_mode()
    def _explain(
        self, featurize: Featurizer, examples: Sequence[Example], selections: Sequence[Selection], size: int
    ) -> list[Explanation]:
        asked = [(e, s.paragraphs) for e, s in zip(examples, selections, strict=True)]
        if self.tagger:  # In one batch, which it remembers for the rows.
            self.tagger([text for question in asked for text in featurize.texts_to_tag(*question)])
        rows = [self.row(featurize, *question) for question in asked]
        explanations = {}
        for indices in by_length([row.input_ids for row in rows], size):
            for i, found in zip(indices, self.read([rows[i] for i in indices]), strict=True):
                explanations[i] = self.interpret(examples[i], selections[i], rows[i], *found)
        return [explanations[i] for i in range(len(rows))]
