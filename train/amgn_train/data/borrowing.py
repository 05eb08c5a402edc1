"""Questions that have one paragraph, as in SQuAD and BoolQ, made like those that `ask` hands a reader."""

from collections.abc import Iterator
from dataclasses import replace

from amgn.data.example import Example, Paragraph
from amgn.features.casing import recase
from amgn.features.labels import likeliest_fact
from amgn.retrieval import Collection
from amgn_train.data.questions import Questions


def _lone_paragraph(example: Example) -> Paragraph | None:
    first, *others = example.readable()
    return None if others else example.paragraphs[first]


def _lent(paragraph: Paragraph) -> Paragraph:
    """An article's paragraphs share a title, and a supporting fact must name only the question's own."""
    title = paragraph.display_title
    return Paragraph(title, paragraph.sentences, cited_as=(f"borrowed from {title}", 0))


class BorrowingQuestions(Questions):
    """The same questions. Each that has one paragraph borrows up to `count` more, which follow it.

    They are what a search for the question finds among the other such questions' paragraphs. If it has an
    answer and no supporting facts, it also gets its likeliest sentence as one. It is respelt as in
    prediction, since BoolQ is all in lower case.
    """

    def __init__(self, questions: Questions, count: int) -> None:
        vars(self).update(vars(questions))
        lone = {
            position: (example.question, paragraph.layout()[0], paragraph)
            for position, example in enumerate(questions)
            if (paragraph := _lone_paragraph(example))
        }
        if not lone:
            return
        self.digest = f"{questions.digest} borrowing {count}"
        pool = list({text: _lent(paragraph) for _, text, paragraph in lone.values()}.values())
        search = Collection.from_texts([p.sentences for p in pool], titles=[p.title for p in pool])
        self.borrowed = {}
        for position, (question, text, _) in lone.items():
            # A long paragraph is indexed in parts, so it may be found more than once. If few share a word
            # with the question, any others make up the number.
            hits = [int(hit.id or 0) for hit in search.search(question, 2 * count + 2)]
            found = dict.fromkeys(
                pool[at % len(pool)] for at in (*hits, *range(position, position + count + 1))
            )
            self.borrowed[position] = tuple(p for p in found if p.layout()[0] != text)[:count]

    def __iter__(self) -> Iterator[Example]:
        for position, example in enumerate(super().__iter__()):
            if position in self.borrowed and (labels := example.labels):
                own = example.paragraphs[example.readable()[0]]
                labels = replace(labels, facts=labels.facts or likeliest_fact(example.question, labels, own))
                paragraphs = (own, *self.borrowed[position])
                example = recase(replace(example, paragraphs=paragraphs, labels=labels, retrieved=True))
            yield example
