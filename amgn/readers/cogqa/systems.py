"""System 1 reads one paragraph, and System 2 reasons over the graph."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig

from amgn.config import ReaderConfig
from amgn.nn import encoder
from amgn.nn.biases import fix_bias
from amgn.nn.masked import mask_logits, masked_mean
from amgn.readers.passage import NULL, PassageBatch

FORMS = ("span", "yes or no", "choice")
_STEPS = 2


class Extraction(NamedTuple):
    """Of R paragraphs. The logits are float32."""

    hop_start: Tensor  # (R, L)
    hop_end: Tensor
    answer_start: Tensor
    answer_end: Tensor
    meaning: Tensor  # (R, D), a paragraph node's first state
    words: Tensor  # (R, L, D), from which an answer node's is made


class GraphBatch(NamedTuple):
    """B graphs of up to P paragraphs, each of which may have one answer candidate."""

    paragraphs: Tensor  # (B, P, D)
    answers: Tensor  # (B, P, D)
    margins: Tensor  # (B, P): by how much a candidate's logits beat those of no span
    present: Tensor  # (B, P) bool
    links: Tensor  # (B, P, P), from row to column
    pair: Tensor  # (B, 2): the two nodes that a comparison is between


class Verdict(NamedTuple):
    """Float32 logits."""

    form: Tensor  # (B, 3), of FORMS
    answer: Tensor  # (B, P)
    yes: Tensor  # (B,)
    first: Tensor  # (B,): that the first of the pair is the one chosen


class SystemOne(nn.Module):
    def __init__(
        self, config: ReaderConfig, dim: int, architecture: PreTrainedConfig, pretrained: bool
    ) -> None:
        super().__init__()
        hidden = architecture.hidden_size
        self.encoder, span_head = encoder.build_reader(config, architecture, pretrained)
        self.answer = fix_bias(span_head or nn.Linear(hidden, 2))
        self.pretrained = [self.encoder, span_head] if span_head else [self.encoder]
        self.hop = fix_bias(nn.Linear(hidden, 2))
        self.narrow = nn.Sequential(nn.Dropout(config.dropout), nn.Linear(hidden, dim), nn.LayerNorm(dim))

    def forward(self, batch: PassageBatch) -> Extraction:
        """Point to the hops and the answer in each of R paragraphs."""
        states = encoder.run(self.encoder, batch.tokens).last_hidden_state
        words = self.narrow(states)
        hops, answers = batch.span_logits(self.hop(states)), batch.span_logits(self.answer(states))
        return Extraction(*hops, *answers, words[:, NULL], words)


def candidates(found: Extraction, spans: Tensor) -> tuple[Tensor, Tensor]:
    """Make an answer node of one span in each paragraph.

    Args:
        found: System 1's reading of R paragraphs.
        spans: (R, 2), the first and last tokens.

    Returns:
        The nodes' first states (R, D), and by how much each span beats no span (R,).
    """
    start, end = found.answer_start, found.answer_end
    margins = start.gather(1, spans[:, :1]) + end.gather(1, spans[:, 1:]) - (start + end)[:, NULL, None]
    return found.words.take_along_dim(spans[..., None], 1).mean(1), margins[:, 0]


def _mlp(dim: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(dim, dim), nn.GELU(), nn.Linear(dim, outputs))


class SystemTwo(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.send, self.keep = nn.Linear(dim, dim, bias=False), nn.Linear(dim, dim, bias=False)
        self.form, self.answer, self.yes = _mlp(dim, len(FORMS)), _mlp(dim, 1), _mlp(dim, 1)
        fix_bias(self.answer[-1])
        self.first = nn.Linear(dim, 1, bias=False)

    def propagate(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """Update nodes (B, N, D) along edges (B, N, N), which run from row to column."""
        aggregated = (edges / edges.sum(1, keepdim=True).clamp(min=1)).mT.to(nodes.dtype)
        for _ in range(_STEPS):
            nodes = F.gelu(self.keep(nodes) + aggregated @ F.gelu(self.send(nodes)))
        return nodes

    def forward(self, graphs: GraphBatch) -> Verdict:
        """A comparison reads the difference of two nodes, in ways that do not depend on their order."""
        count = graphs.present.shape[1]
        # Each paragraph also leads to its own candidate, which leads nowhere.
        edges = F.pad(torch.cat([graphs.links, graphs.present.long().diag_embed()], 2), (0, 0, 0, count))
        nodes = self.propagate(torch.cat([graphs.paragraphs, graphs.answers], 1), edges)
        paragraphs, answers = nodes.split(count, 1)
        one, other = paragraphs.take_along_dim(graphs.pair[..., None], 1).unbind(1)
        margin, rival = graphs.margins.gather(1, graphs.pair).unbind(1)
        return Verdict(
            form=self.form(masked_mean(graphs.paragraphs, graphs.present[:, None]))[:, 0].float(),
            answer=mask_logits(graphs.present, self.answer(answers)[..., 0] + graphs.margins),
            yes=self.yes(torch.stack([one - other, other - one], 1)).mean(1)[:, 0].float(),
            first=self.first(one - other)[:, 0].float() + margin - rival,
        )
