"""The two-hop selector: scores a first paragraph alone, and the second given the first.

The encoder reads each paragraph once, beside the question. The second hop then compares two such
readings, word by word of the question, so it costs almost nothing more than the paper's selector.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig

from amgn.config import Rules, SelectorConfig
from amgn.data.example import Example, Selection
from amgn.features.batch import by_length
from amgn.nn import encoder
from amgn.nn.biases import fix_bias
from amgn.nn.trainable import term
from amgn.selectors.base import BATCH_SIZE, Selector
from amgn.selectors.candidates import (
    CandidateBatch,
    Candidates,
    PairBatch,
    Shortlist,
    collate_candidates,
    collate_pairs,
    encode_candidates,
)
from amgn.selectors.lexical import LINK_FEATURES, OWN_FEATURES

_DIM = 64
_BEAM = 10  # First paragraphs that are followed up, which keeps the cost linear in the candidates.
_CLUE_SCALE = 1 / 40
_LOGIT_SCALE = 0.3  # A re-ranker's logits are far surer than they should be of a second hop.
_NEVER = -1e9


class Reading(NamedTuple):
    """Paragraphs read alone. M is the longest question."""

    score: Tensor  # (...,)
    summary: Tensor  # (..., D)
    words: Tensor  # (..., M, D), of the question as this paragraph colours it
    mask: Tensor  # (..., M) bool


def _matches(batch: PairBatch, width: int) -> Tensor:
    """(B, M, 3): whether the paragraph has each question token, has it with the next, and has it early."""
    ids = batch.tokens.input_ids
    position = torch.arange(ids.shape[1], dtype=batch.relevant.dtype, device=ids.device)
    after = position - (batch.question_mask * position).amax(1, keepdim=True)
    same = (ids[:, :width, None] == ids[:, None]) & (batch.tokens.mask & (after > 0))[:, None]
    same &= batch.question_mask[:, :width, None]
    both = same & F.pad(same[:, 1:, 1:], (0, 1, 0, 1))
    early = (same * (-after.clamp(min=0) / 12).exp()[:, None]).amax(-1)
    return torch.stack([same.any(-1), both.any(-1), early], -1)


class TwoHopSelector(Selector):
    row_type = Candidates
    rows = staticmethod(encode_candidates)
    collate = staticmethod(collate_candidates)

    def __init__(self, config: SelectorConfig, architecture: PreTrainedConfig, *, pretrained: bool) -> None:
        super().__init__(config, architecture, pretrained=pretrained)
        self._hidden = hidden = architecture.hidden_size
        self.word, self.word_matches = nn.Linear(hidden, _DIM), nn.Linear(3, _DIM)
        self.summary, self.own = nn.Linear(hidden, _DIM), nn.Linear(OWN_FEATURES, _DIM)
        self.alone = nn.Linear(_DIM, 1)
        self.compare = nn.Sequential(nn.Linear(2 * _DIM, _DIM), nn.GELU())
        self.link = nn.Sequential(nn.Linear(LINK_FEATURES, _DIM), nn.GELU())
        self.given = nn.Sequential(nn.Linear(4 * _DIM, 2 * _DIM), nn.GELU(), nn.Linear(2 * _DIM, 1))
        fix_bias(self.given[-1])

    def _read(self, batch: PairBatch, own: Tensor, width: int) -> Reading:
        output = encoder.run(self.classifier, batch.tokens, output_hidden_states=True)
        # A classifier's last layer is trained for its first token alone.
        words, first = output.hidden_states[-2][:, :width], output.hidden_states[-1][:, 0]
        # Adam moves a wide layer's output faster; unscaled, these two would drown the lexical features.
        scale = (_DIM / self._hidden) ** 0.5 / 2
        encoded = self.summary(first * scale), self.word(words * scale), _LOGIT_SCALE * output.logits
        return self._with_lexical(batch, own, width, *encoded)

    def _skim(self, batch: PairBatch, own: Tensor, width: int) -> Reading:
        """The reading that an encoder of all zeros would give. It costs next to nothing."""
        return self._with_lexical(batch, own, width, self.summary.bias, self.word.bias, 0.0)

    def _with_lexical(
        self, batch: PairBatch, own: Tensor, width: int, summary: Tensor, words: Tensor, score: Tensor | float
    ) -> Reading:
        summary = F.gelu(summary + self.own(own.to(summary.dtype) * _CLUE_SCALE))
        words = words + self.word_matches(_matches(batch, width).to(words.dtype))
        missing = width - words.shape[1]
        mask = F.pad(batch.question_mask[:, :width], (0, missing))
        score = (score + self.alone(summary))[:, 0].float()
        return Reading(score, summary, F.pad(words, (0, 0, 0, missing)), mask)

    def _chains(self, first: Reading, second: Reading, links: Tensor) -> Tensor:
        """(B, F), (B, P) readings and (B, F, P, LINK_FEATURES) -> logits (B, F, P) of each ordered pair."""
        a, b = first.words[:, :, None], second.words[:, None]
        mask = (first.mask[:, :, None] & second.mask[:, None])[..., None]
        words = self.compare(torch.cat([torch.maximum(a, b), torch.minimum(a, b)], -1))
        words = (words * mask).sum(-2) / mask.sum(-2).clamp(min=1)
        link = self.link(links.to(words.dtype) * _CLUE_SCALE)
        parts = torch.broadcast_tensors(first.summary[:, :, None], second.summary[:, None], words, link)
        given = second.score[:, None] + self.given(torch.cat(parts, -1))[..., 0].float()
        return first.score[:, :, None] + given

    def forward(self, batch: CandidateBatch) -> tuple[Tensor, Tensor]:
        """Float32 logits of each paragraph (B, P), and of each ordered pair (B, P, P)."""
        row = (batch.present.flatten().cumsum(0) - 1).view_as(batch.present)
        reading = Reading(*(part[row] for part in self._read(batch.pairs, batch.own, batch.question_width)))
        return reading.score, self._chains(reading, reading, batch.links)

    def loss(self, output: tuple[Tensor, Tensor], batch: CandidateBatch) -> Tensor:
        """The (B,) losses. The data does not say which gold paragraph comes first, so both orders count."""
        (alone, chains), present = output, batch.present
        gold = torch.zeros_like(present).masked_scatter(present, batch.pairs.relevant.bool())
        distinct = ~torch.eye(present.shape[1], dtype=torch.bool, device=present.device)
        real = present[:, :, None] & present[:, None] & distinct
        ordered = torch.where(real, chains, _NEVER).flatten(1).log_softmax(1).view_as(chains)
        wanted = gold[:, :, None] & gold[:, None] & distinct
        pairs = torch.where(wanted, -torch.logaddexp(ordered, ordered.mT), 0).sum((1, 2))
        singles = F.binary_cross_entropy_with_logits(alone, gold.float(), reduction="none") * present
        pairs = term("pairs", pairs / wanted.sum((1, 2)).clamp(min=1))
        return pairs + term("paragraphs", 2 * singles.sum(1) / present.sum(1))

    @torch.inference_mode()
    def select(self, examples: Sequence[Example], rules: Rules) -> list[Selection]:
        # Its certainty was learnt where the right pair is always there, which a search cannot promise.
        top_k, usual = self.config.top_k, self.config.coverage
        return [
            choose(pairs, top_k, usual if example.clues is None else max(usual, rules.search_coverage))
            for example, pairs in zip(examples, self.score_pairs(examples, rules), strict=True)
        ]

    @torch.inference_mode()
    def score_pairs(self, examples: Sequence[Example], rules: Rules) -> list[dict[tuple[int, int], float]]:
        """For each example, the probability of each (first, second). A lone paragraph pairs with itself."""
        questions = [self._shortlist(example, rules) for example in examples]
        pairs = [pair for question in questions for pair in question.pairs]
        own = torch.tensor([row for question in questions for row in question.own])
        device, width = self.classifier.device, max(pair.question[1] for pair in pairs)
        batches = by_length([pair.input_ids for pair in pairs], BATCH_SIZE)
        parts = [
            self._read(collate_pairs([pairs[i] for i in batch], device), own[batch].to(device), width)
            for batch in batches
        ]
        back = torch.tensor([i for batch in batches for i in batch]).argsort()
        counts = [len(question.pairs) for question in questions]
        columns = [torch.cat(column)[back].split(counts) for column in zip(*parts, strict=True)]
        return [
            self._follow(Reading(*reading), question)
            for question, *reading in zip(questions, *columns, strict=True)
        ]

    def _shortlist(self, example: Example, rules: Rules) -> Shortlist:
        question = Shortlist.of(self.encode_pair, example, example.readable())
        if example.clues is not None:
            weights = torch.tensor([rules.rank_weight, rules.coverage_weight, rules.bridge_weight])
            return replace(question, priors=torch.tensordot(weights, torch.tensor(example.clues).float(), 1))
        # A search has already chosen by words, and a second screen by them loses a tenth of the right pairs.
        return question if example.retrieved else self._screen(question)

    def _screen(self, question: Shortlist) -> Shortlist:
        """Without the paragraphs that their words alone give less than a chance of `screen`."""
        device, fewest = self.classifier.device, self.config.top_k
        if not self.config.screen or len(question.pairs) <= fewest:
            return question
        batch, own = collate_pairs(question.pairs, device), torch.tensor(question.own, device=device)
        chance = dict.fromkeys(question.indices, 0.0)
        for pair, probability in self._follow(self._skim(batch, own, question.width), question).items():
            for index in pair:
                chance[index] += probability
        least = min(self.config.screen, sorted(chance.values())[-fewest])
        return question.keep([slot for slot, index in enumerate(question.indices) if chance[index] >= least])

    def _follow(self, reading: Reading, question: Shortlist) -> dict[tuple[int, int], float]:
        indices = question.indices
        if len(indices) == 1:
            return {(indices[0], indices[0]): 1.0}
        reading = reading._replace(
            words=reading.words[:, : question.width], mask=reading.mask[:, : question.width]
        )
        # A search gives few candidates, and its priors may favour a pair whose scores alone are low.
        most = _BEAM if question.priors is None else None
        beam = reading.score.argsort(descending=True, stable=True)[:most].tolist()
        links = torch.tensor([[question.links(i) for i in beam]], device=reading.score.device)
        first, second = Reading(*(x[None, beam] for x in reading)), Reading(*(x[None] for x in reading))
        logits = self._chains(first, second, links)[0]
        if question.priors is not None:
            logits += question.priors[[indices[i] for i in beam]][:, indices].to(logits)
        logits[range(len(beam)), beam] = _NEVER
        probability = logits.flatten().softmax(0).view_as(logits).tolist()
        return {
            (indices[i], index): probability[b][j]
            for b, i in enumerate(beam)
            for j, index in enumerate(indices)
            if i != j
        }


def choose(chains: dict[tuple[int, int], float], top_k: int, coverage: float) -> Selection:
    """The likeliest pair, then more until they hold the right pair with chance `coverage`."""

    def together(i: int, j: int) -> float:
        return chains.get((i, j), 0.0) + chains.get((j, i), 0.0)

    best = max(chains, key=lambda pair: (together(*pair), chains[pair]))
    chosen, covered = list(dict.fromkeys(best))[:top_k], together(*best)
    others = sorted({p for pair in chains for p in pair} - set(chosen))
    while others and len(chosen) < top_k and (coverage == 1 or covered < coverage):
        gain = {p: sum(together(p, q) for q in chosen) for p in others}
        chosen.append(max(others, key=gain.__getitem__))
        others.remove(chosen[-1])
        covered += gain[chosen[-1]]
    return Selection(chosen, {frozenset(pair): together(*pair) for pair in combinations(chosen, 2)})
