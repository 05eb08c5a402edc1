"""An answer with its evidence, as users receive it."""

from dataclasses import dataclass, field

from amgn.data.example import Fact


def place(file: str, line: int | None, page: int | None) -> str:
    """Where in a file something stands, as it is shown to users."""
    return f"{file}:{line}" if line else f"{file}, page {page}" if page else file


@dataclass(frozen=True)
class Quote:
    """A sentence, a mention or an answer, and where it stands."""

    text: str
    title: str
    paragraph: int  # Index into the question's paragraphs.
    sentence: int  # Index within that paragraph.
    start: int  # Of `text`, in the paragraph's "title: sentences".
    file: str | None
    line: int | None
    page: int | None = field(default=None, kw_only=True)  # Of a PDF, from 1.
    id: str | None = field(default=None, kw_only=True)  # Its record's, in a corpus.


@dataclass(frozen=True)
class Evidence(Quote):
    probability: float  # That this sentence is a supporting fact.


@dataclass(frozen=True)
class Step(Quote):
    kind: str  # "answer", or a kind of node such as "entity" or "sentence".
    weight: float | None  # Of the step to here, from 0 to 1. None at the start of a walk.
    question: str | None = None  # The sub-question that this answers.
    # The graph's relation that carries most of `weight`, or "a + b" for two links in a row.
    relation: str | None = None


@dataclass(frozen=True)
class Prediction:
    id: str
    answer: str
    supporting_facts: tuple[Fact, ...]
    paragraphs: tuple[str, ...]  # The titles that the reader was given.
    dropped: tuple[int, ...]  # Counts named by `features.DROPPED`.
    paragraph_indices: tuple[int, ...]
    confidence: float
    evidence: tuple[Evidence, ...]  # The supporting sentences.
    source: Quote | None  # Where the answer was taken from. None for yes and no.
    chain: tuple[Step, ...] = ()
    route: str | None = None  # How a reader that has several ways of answering went about it.
    # False if the model says that the paragraphs hold no answer. Then `answer` is "", and nothing is cited.
    found: bool = True
    no_answer_probability: float = 0.0  # The model's own, before calibration. Zero if it cannot abstain.
    # If it is not found: the best answer in what was read, with its evidence, unless nothing was read.
    closest: "Prediction | None" = None

    @classmethod
    def of_nothing(cls, id: str) -> "Prediction":
        """For a question that has no paragraph, as when a search finds none."""
        return cls(id, "", (), (), (), (), 1.0, (), None, found=False)

    @property
    def is_yes_or_no(self) -> bool:
        """Whether the answer is one of those words, and is not quoted from the text."""
        return self.source is None and self.answer in ("yes", "no")

    @property
    def cited_indices(self) -> tuple[int, ...]:
        """The paragraphs that have evidence, by their indices. If none has, those that were read."""
        return tuple(dict.fromkeys(e.paragraph for e in self.evidence)) or self.paragraph_indices
