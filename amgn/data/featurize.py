"""Example and chosen paragraphs -> Features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from amgn.config import GraphConfig
from amgn.data.answers import answer_paragraphs, locate_answer
from amgn.data.example import Example
from amgn.data.features import NO_SPAN, UNLABELLED, Features
from amgn.data.relevance import Relevance
from amgn.data.sentences import tame
from amgn.data.tokens import PairEncoder, Tokens, no_words
from amgn.data.window import Window
from amgn.graph.build import Entity, build_edges
from amgn.graph.mentions import MentionFinder, Span


@dataclass(frozen=True)
class _Sentence:
    window: Window
    index: int
    chars: Span
    tokens: range


def _windows(example: Example, chosen: Sequence[int], tokens: Tokens) -> list[Window]:
    return [
        Window(index, example.paragraphs[index], tokens, positions)
        for index, positions in zip(chosen, tokens.paragraphs, strict=True)
    ]


def _sentences(windows: Sequence[Window]) -> list[_Sentence]:
    found = []
    for window in windows:
        for rank, (index, (start, end)) in enumerate(window.sentences.items()):
            chars = (start if rank else 0, end)  # The title counts as part of the first sentence.
            if tokens := window.tokens(*chars):
                found.append(_Sentence(window, index, chars, tokens))
    return found


def _keep(example: Example, chosen: Sequence[int], homes: Sequence[_Sentence], cap: int) -> Sequence[int]:
    """The positions of up to `cap` nodes, in order, given the sentence that each is in.

    The paragraphs take turns to keep their most relevant sentences, so that none loses all its nodes.
    """
    if len(homes) <= cap:
        return range(len(homes))
    relevance = Relevance(example.question, [example.paragraphs[p] for p in chosen])
    ranks = {p: relevance.ranks(example.paragraphs[p]) for p in chosen}
    return sorted(sorted(range(len(homes)), key=lambda n: ranks[homes[n].window.index][homes[n].index])[:cap])


class Featurizer:
    def __init__(self, tokenizer: Tokenizer, max_length: int, graph: GraphConfig) -> None:
        self._encode = PairEncoder(tokenizer, max_length)
        self._find_mentions = MentionFinder(graph.mentions)
        self._graph = graph

    def __call__(self, example: Example, chosen: Sequence[int]) -> Features:
        """Read the paragraphs `chosen`, in that order. Targets are filled in if the example has labels."""
        paragraphs = [example.paragraphs[i] for i in chosen]
        tokens = self._encode(example.question, paragraphs)
        windows = _windows(example, chosen, tokens)
        visible = _sentences(windows)
        if not visible:
            raise no_words(example)
        sentences = visible
        if len(visible) > self._graph.max_sentences:
            # A sentence with no node could not be cited, and the heads would take it for a likely one.
            kept = set(_keep(example, chosen, visible, self._graph.max_sentences))
            tokens = tokens.without({t for i, s in enumerate(visible) if i not in kept for t in s.tokens})
            windows = _windows(example, chosen, tokens)
            sentences = _sentences(windows)

        texts = [s.window.text[slice(*s.chars)] for s in sentences]
        titles = (paragraph.display_title for paragraph in paragraphs)
        asked, *found = self._find_mentions(list(map(tame, [example.question, *texts])), titles)
        mentions = [
            (Entity(text[start:end], node), positions)
            for node, (sentence, text, spans) in enumerate(zip(sentences, texts, found, strict=True))
            for start, end in spans
            if (positions := sentence.window.tokens(sentence.chars[0] + start, sentence.chars[0] + end))
        ]
        homes = [sentences[entity.sentence] for entity, _ in mentions]
        entities = [mentions[i] for i in _keep(example, chosen, homes, self._graph.max_entities)]
        edges = build_edges(
            [entity for entity, _ in entities],
            [s.window.index for s in sentences],
            [example.question[start:end] for start, end in asked],
            self._graph,
        ).ravel()

        token_paragraph = [-1] * len(tokens.ids)
        for window in windows:
            token_paragraph[window.positions.start : window.positions.stop] = [window.index] * len(
                window.positions
            )
        features = Features(
            input_ids=tokens.ids,
            type_ids=tokens.type_ids,
            question=[tokens.question.start, tokens.question.stop],
            token_paragraph=token_paragraph,
            char_start=[start for start, _ in tokens.offsets],
            char_end=[end for _, end in tokens.offsets],
            entity_start=[positions.start for _, positions in entities],
            entity_end=[positions.stop for _, positions in entities],
            sentence_start=[s.tokens.start for s in sentences],
            sentence_end=[s.tokens.stop for s in sentences],
            sentence_index=[s.index for s in sentences],
            edge_cells=np.flatnonzero(edges).tolist(),
            edge_bits=edges[edges != 0].tolist(),
            dropped=[
                tokens.dropped,
                sum(len(window.sentences) for window in windows) - len(visible),
                len(visible) - len(sentences),
                len(mentions) - len(entities),
                0,
                0,
            ],
        )
        if example.labels:
            facts, nodes = set(example.labels.facts), [s.window.cite(s.index) for s in sentences]
            features.support = [int(node in facts) if facts else UNLABELLED for node in nodes]
            gold = answer_paragraphs(example)
            features.answer = locate_answer(
                example.labels, [window for window in windows if window.index in gold]
            )
            features.dropped[-2:] = int(features.answer[:2] == [0, NO_SPAN]), len(facts - set(nodes))
        return features
