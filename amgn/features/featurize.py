"""Example and chosen paragraphs -> Features."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap

import numpy as np
from tokenizers import Tokenizer

from amgn.config import GraphConfig
from amgn.data.example import Example
from amgn.errors import UserError
from amgn.features.features import NO_ANSWER, NO_SPAN, UNLABELLED, Features
from amgn.features.labels import answer_paragraphs, lacks_answer, locate_answer
from amgn.features.relevance import Relevance
from amgn.features.tokens import PairEncoder, TokenAlignment, Tokens, no_words
from amgn.graph.build import build_edges
from amgn.graph.nodes import QUESTION, Node, QuestionNodes
from amgn.graph.schema import BASE_KINDS, Schema
from amgn.text.hub_tagger import HubTagger
from amgn.text.mentions import MentionFinder
from amgn.text.sentences import tame
from amgn.text.words import Span


@dataclass(frozen=True)
class _Sentence:
    alignment: TokenAlignment
    index: int
    chars: Span
    tokens: range


def _align(example: Example, chosen: Sequence[int], tokens: Tokens) -> list[TokenAlignment]:
    return [
        TokenAlignment(index, example.paragraphs[index], tokens, positions)
        for index, positions in zip(chosen, tokens.paragraphs, strict=True)
    ]


def _sentences(alignments: Sequence[TokenAlignment]) -> list[_Sentence]:
    found = []
    for alignment in alignments:
        for rank, (index, (start, end)) in enumerate(alignment.sentences.items()):
            chars = (start if rank else 0, end)  # The title counts as part of the first sentence.
            if tokens := alignment.tokens(*chars):
                found.append(_Sentence(alignment, index, chars, tokens))
    return found


def _keep(example: Example, chosen: Sequence[int], homes: Sequence[_Sentence], cap: int) -> Sequence[int]:
    """The positions of up to `cap` nodes, in order, given the sentence that each is in.

    The paragraphs take turns to keep their most relevant sentences, so that none loses all its nodes.
    """
    if len(homes) <= cap:
        return range(len(homes))
    relevance = Relevance(example.question, [example.paragraphs[p] for p in chosen])
    ranks = {p: relevance.ranks(example.paragraphs[p]) for p in chosen}
    return sorted(
        sorted(range(len(homes)), key=lambda n: ranks[homes[n].alignment.index][homes[n].index])[:cap]
    )


def _to_tag(example: Example, sentences: Sequence[_Sentence]) -> list[str]:
    return [tame(example.question), *(tame(s.alignment.text[slice(*s.chars)]) for s in sentences)]


def _add_other_kinds(
    nodes: QuestionNodes, schema: Schema, sentences: Sequence[_Sentence], question: range
) -> list[list[range]]:
    """Find the nodes of each kind beyond entities and sentences. Returns their tokens, kind by kind."""

    def tokens(kind: str, node: Node) -> range:
        if isinstance(node, Node) and node.paragraph == QUESTION:
            return question
        if not isinstance(node, Node) or not 0 <= node.sentence < len(sentences):
            raise UserError(f"the node kind {kind!r} must give Nodes of this question, got {node!r:.80}")
        return sentences[node.sentence].alignment.tokens(node.start, node.end)

    spans = []
    for kind, find in list(schema.kinds.items())[len(BASE_KINDS) :]:
        seen = [(node, positions) for node in find(nodes) if (positions := tokens(kind, node))]
        nodes.by_kind[kind] = [node for node, _ in seen]
        spans.append([positions for _, positions in seen])
    return spans


class Featurizer:
    """`hub` is the model that `graph.mentions` names, if it is loaded. Without `entities`, none is sought.

    With `abstain`, paragraphs that lack the answer get the type NO_ANSWER as their target.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: int,
        graph: GraphConfig,
        hub: HubTagger | None = None,
        *,
        entities: bool = True,
        abstain: bool = False,
    ) -> None:
        self._encode = PairEncoder(tokenizer, max_length)
        self._find_mentions = MentionFinder(graph.mentions, hub) if entities else None
        self._graph, self._schema, self._abstain = graph, Schema(graph), abstain

    def _fit(
        self, example: Example, chosen: Sequence[int]
    ) -> tuple[Tokens, list[TokenAlignment], list[_Sentence], list[_Sentence]]:
        """The tokens and their alignments, the sentences in the window, and those that get a node."""
        tokens = self._encode(example.question, [example.paragraphs[i] for i in chosen])
        alignments = _align(example, chosen, tokens)
        visible = _sentences(alignments)
        if not visible:
            raise no_words(example)
        sentences = visible
        if len(visible) > self._graph.max_sentences:
            # A sentence with no node could not be cited, and the heads would take it for a likely one.
            kept = set(_keep(example, chosen, visible, self._graph.max_sentences))
            tokens = tokens.without({t for i, s in enumerate(visible) if i not in kept for t in s.tokens})
            alignments = _align(example, chosen, tokens)
            sentences = _sentences(alignments)
        return tokens, alignments, visible, sentences

    def texts_to_tag(self, example: Example, chosen: Sequence[int]) -> list[str]:
        """What a call will hand to the tagger, so that many questions' texts can be tagged together."""
        return _to_tag(example, self._fit(example, chosen)[-1])

    def __call__(self, example: Example, chosen: Sequence[int]) -> Features:
        """Read the paragraphs `chosen`, in that order. Targets are filled in if the example has labels."""
        tokens, alignments, visible, sentences = self._fit(example, chosen)
        texts = [s.alignment.text[slice(*s.chars)] for s in sentences]
        titles = (example.paragraphs[i].display_title for i in chosen)
        tamed = _to_tag(example, sentences)
        asked, *found = self._find_mentions(tamed, titles) if self._find_mentions else [[] for _ in tamed]
        whole = [Node(texts[n], s.alignment.index, n, *s.chars) for n, s in enumerate(sentences)]
        mentions = [
            (entity, positions)
            for sentence, node, spans in zip(sentences, whole, found, strict=True)
            for entity in starmap(node.part, spans)
            if (positions := sentence.alignment.tokens(entity.start, entity.end))
        ]
        homes = [sentences[entity.sentence] for entity, _ in mentions]
        entities = [mentions[i] for i in _keep(example, chosen, homes, self._graph.max_entities)]
        nodes = QuestionNodes(
            example.question,
            [example.question[start:end] for start, end in asked],
            {i: example.paragraphs[i].display_title for i in chosen},
            {"entity": [entity for entity, _ in entities], "sentence": whole},
        )
        others = _add_other_kinds(nodes, self._schema, sentences, tokens.question)
        edges = build_edges(nodes, self._schema).ravel()

        token_paragraph = [-1] * len(tokens.ids)
        for alignment in alignments:
            token_paragraph[alignment.positions.start : alignment.positions.stop] = [alignment.index] * len(
                alignment.positions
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
                sum(len(alignment.sentences) for alignment in alignments) - len(visible),
                len(visible) - len(sentences),
                len(mentions) - len(entities),
                0,
                0,
            ],
            other_counts=list(map(len, others)),
            other_start=[positions.start for kind in others for positions in kind],
            other_end=[positions.stop for kind in others for positions in kind],
        )
        if example.labels:
            facts, cited = set(example.labels.facts), [s.alignment.cite(s.index) for s in sentences]
            features.support = [int(fact in facts) if facts else UNLABELLED for fact in cited]
            if self._abstain and lacks_answer(example, chosen):
                features.answer = [NO_ANSWER, NO_SPAN, NO_SPAN]
                return features
            gold = answer_paragraphs(example)
            features.answer = locate_answer(
                example.labels, [alignment for alignment in alignments if alignment.index in gold]
            )
            features.dropped[-2:] = int(features.answer[:2] == [0, NO_SPAN]), len(facts - set(cited))
        return features
