"""Training rows: the graph that a perfect System 1 would grow, with hops labelled by matching titles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from amgn.data.example import Example
from amgn.features.batch import pad_links, split_tokens
from amgn.features.features import ANSWER_TYPES, NO_SPAN
from amgn.features.labels import answer_paragraphs, locate_answer
from amgn.features.question import choices, paragraph_named
from amgn.features.spans import TextSpans
from amgn.features.tokens import PairEncoder
from amgn.graph.build import blocks
from amgn.prediction import Quote
from amgn.readers.cogqa.graph import CognitiveGraph, Hop
from amgn.readers.cogqa.systems import FORMS
from amgn.readers.passage import NULL, Passage, PassageBatch, collate_passages, count_dropped
from amgn.text.names import find_title


@dataclass
class GraphRow:
    """P paragraphs of one question, end to end."""

    input_ids: list[int]
    type_ids: list[int]
    lengths: list[int]
    bounds: list[int]  # (P, 2)
    answers: list[int]  # (P, 2) first and last tokens, NULL where there is none
    hops: list[int]  # (hops, 3) paragraph, first and last token
    has_facts: int  # Without them the hops are unknown, and are not trained.
    links: list[int]  # (P, P)
    pair: list[int]
    form: int
    outcome: int  # 1 for yes, or for the first of the pair.
    dropped: list[int]


class RowBatch(NamedTuple):
    passages: PassageBatch  # R rows, one for each true cell of `present`.
    answers: Tensor  # (R, 2)
    hops: Tensor  # (2, R, L): the probabilities of each start, and of each end; zeros where they are unknown
    present: Tensor  # (B, P) bool
    links: Tensor  # (B, P, P)
    pair: Tensor  # (B, 2)
    form: Tensor  # (B,)
    outcome: Tensor  # (B,)


def gold_hops(example: Example, source: int) -> Iterator[Hop]:
    """Where a supporting sentence of `source` first names each other gold paragraph."""
    paragraph, text_spans = example.paragraphs[source], TextSpans(example, source)
    facts = example.labels.facts if example.labels else ()
    supporting = [text_spans.sentence(s) for s in paragraph.layout()[1] if paragraph.cite(s) in facts]
    for target in (p for p in example.gold() if p != source):
        for sentence in supporting:
            if span := find_title(example.paragraphs[target].display_title, sentence["text"]):
                quote = Quote(**text_spans.between(*(sentence["start"] + edge for edge in span)))
                # "Paris" does not lead from Paris to Paris Hilton.
                if paragraph_named(quote.text, example, [source, target]) == target:
                    yield Hop(quote, target, 1.0)
                    break


def _form(example: Example, pair: Sequence[int]) -> tuple[str, bool]:
    answer = example.labels.answer if example.labels else ""
    if answer.strip().lower() in ANSWER_TYPES[1:]:
        return "yes or no", answer.strip().lower() == "yes"
    if choices(example, pair) and (chosen := paragraph_named(answer, example, pair)) is not None:
        return "choice", chosen == pair[0]
    return "span", False


def graph_row(encode: PairEncoder, example: Example, chosen: Sequence[int]) -> GraphRow:
    """The training row of a labelled question, whose paragraphs `chosen` are read along the gold hops."""
    assert example.labels
    hops, gold = {p: list(gold_hops(example, p)) for p in chosen}, answer_paragraphs(example)
    # The selector tends to rank first the paragraph that leads on.
    graph = CognitiveGraph(example, sorted(chosen, key=lambda p: not hops[p]), beyond=0)
    passages: list[Passage] = []
    while frontier := graph.take_frontier():
        passages += (Passage(encode, graph.prompt(p), example, p) for p in frontier)
        graph.add(hop for p in frontier for hop in hops[p])

    answers = [locate_answer(example.labels, [p] if p.index in gold else [])[1:] for p in passages]
    hop_tokens = [
        (slot, passage.tokens(hop.span.start, hop.span.start + len(hop.span.text)))
        for slot, passage in enumerate(passages)
        for hop in hops[passage.index]
    ]
    pair = (2 * sorted(chosen, key=lambda p: p not in gold))[:2]
    form, outcome = _form(example, pair)
    dropped = count_dropped(passages)
    dropped[-2] = int(form == "span" and all(first == NO_SPAN for first, _ in answers))
    return GraphRow(
        input_ids=[token for p in passages for token in p.encoded.ids],
        type_ids=[kind for p in passages for kind in p.encoded.type_ids],
        lengths=[len(p.encoded.ids) for p in passages],
        bounds=[edge for p in passages for edge in p.bounds],
        answers=[NULL if token == NO_SPAN else token for span in answers for token in span],
        hops=[value for slot, tokens in hop_tokens if tokens for value in (slot, tokens[0], tokens[-1])],
        has_facts=int(example.has_facts),
        links=[link for row in graph.links() for link in row],
        pair=[graph.nodes.index(p) for p in pair],
        form=FORMS.index(form),
        outcome=int(outcome),
        dropped=dropped,
    )


def collate_rows(rows: Sequence[GraphRow], device: torch.device) -> RowBatch:
    """Pad the graphs of B questions, and the R paragraphs that they have in all."""
    (ids, types), (present, links) = split_tokens(rows), pad_links(rows)
    hops = torch.zeros(2, len(ids), max(map(len, ids)))
    for row, own in zip(rows, blocks(len(row.lengths) for row in rows), strict=True):
        for slot, first, last in zip(row.hops[::3], row.hops[1::3], row.hops[2::3], strict=True):
            hops[[0, 1], own.start + slot, [first, last]] += 1
    hops[..., NULL] += hops.sum(-1) == 0
    known = torch.tensor([row.has_facts for row in rows for _ in row.lengths])[:, None]
    bounds = [row.bounds[i : i + 2] for row in rows for i in range(0, len(row.bounds), 2)]
    answers = torch.tensor([token for row in rows for token in row.answers]).view(-1, 2)
    labels = (torch.tensor([getattr(row, name) for row in rows]) for name in ("pair", "form", "outcome"))
    tensors = (answers, known * hops / hops.sum(-1, keepdim=True), present, links, *labels)
    return RowBatch(collate_passages(ids, types, bounds, device), *(t.to(device) for t in tensors))
