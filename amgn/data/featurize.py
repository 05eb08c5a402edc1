"""Example and chosen paragraphs -> Features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from amgn.config import GraphConfig
from amgn.data.answers import answer_paragraphs, locate_answer
from amgn.data.example import Example
from amgn.data.features import NO_SPAN, UNLABELLED, Features
from amgn.data.tokens import PairEncoder, no_words
from amgn.data.window import Window
from amgn.graph.build import Entity, build_edges
from amgn.graph.mentions import MentionFinder, Span


@dataclass(frozen=True)
class _Sentence:
    window: Window
    index: int
    rank: int  # Among the non-blank sentences of its paragraph.
    chars: Span
    tokens: range


def _sentences(windows: Sequence[Window]) -> list[_Sentence]:
    found = []
    for window in windows:
        for rank, (index, (start, end)) in enumerate(window.sentences.items()):
            chars = (start if rank else 0, end)  # The title counts as part of the first sentence.
            if tokens := window.tokens(*chars):
                found.append(_Sentence(window, index, rank, chars, tokens))
    return found


def _keep(ranks: Sequence[int], cap: int) -> list[int]:
    """The `cap` positions of lowest rank, in order, so that no paragraph loses all its nodes."""
    return sorted(sorted(range(len(ranks)), key=ranks.__getitem__)[:cap])


class Featurizer:
    def __init__(self, tokenizer: Tokenizer, max_length: int, graph: GraphConfig) -> None:
        self._encode = PairEncoder(tokenizer, max_length)
        self._find_mentions = MentionFinder(graph.mentions)
        self._graph = graph

    def __call__(self, example: Example, chosen: Sequence[int]) -> Features:
        """Read the paragraphs `chosen`, in that order. Targets are filled in if the example has labels."""
        paragraphs = [example.paragraphs[i] for i in chosen]
        tokens = self._encode(example.question, [paragraph.layout()[0] for paragraph in paragraphs])
        windows = [
            Window(index, paragraph, tokens, positions)
            for index, paragraph, positions in zip(chosen, paragraphs, tokens.paragraphs, strict=True)
        ]
        visible = _sentences(windows)
        if not visible:
            raise no_words(example)
        sentences = [visible[i] for i in _keep([s.rank for s in visible], self._graph.max_sentences)]

        texts = [s.window.text[slice(*s.chars)] for s in sentences]
        asked, *found = self._find_mentions([example.question, *texts], (p.display_title for p in paragraphs))
        mentions = [
            (Entity(text[start:end], node), positions)
            for node, (sentence, text, spans) in enumerate(zip(sentences, texts, found, strict=True))
            for start, end in spans
            if (positions := sentence.window.tokens(sentence.chars[0] + start, sentence.chars[0] + end))
        ]
        ranks = [sentences[entity.sentence].rank for entity, _ in mentions]
        entities = [mentions[i] for i in _keep(ranks, self._graph.max_entities)]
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
