"""Question and paragraphs in, prediction out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Self

import torch

from amgn.config import CitingConfig, Rules
from amgn.data.example import Example, Selection
from amgn.data.records import parse_question, parse_unlabelled
from amgn.errors import UserError
from amgn.explain.explanation import Explanation
from amgn.features.casing import respelt
from amgn.nn.precision import resolve
from amgn.prediction import Prediction
from amgn.readers.base import Answerer, Reader
from amgn.readers.decoding import or_not_found, with_ruling
from amgn.readers.judge import Judge
from amgn.retrieval import Collection, Retriever
from amgn.retrieval.documents.files import Source
from amgn.retrieval.hops import MAX_HOPS, retrieve
from amgn.saving import checkpoint, components
from amgn.saving.locate import locate
from amgn.saving.model_config import ModelConfig
from amgn.selectors import Selector
from amgn.utils.pretrained import fetch

Paragraphs = Sequence[tuple[str, Sequence[str]]]
Documents = Retriever | Source | Iterable[Source]

_SORTING_WINDOW = 8  # Batches that are sorted by length together.
_WINDOW_PARAGRAPHS = 1_000  # The selector holds a reading of each, so a window ends early at this many.


@dataclass
class Pipeline:
    config: ModelConfig
    selector: Selector
    reader: Reader
    answer: Answerer
    device: torch.device
    precisions: tuple[str, ...] = ("fp32", "fp32")  # Of the selector's encoder and the reader's.
    judge: Callable[[], Judge] | None = None  # Loads it once, when a question first needs it.

    @classmethod
    def from_pretrained(
        cls,
        folder: str | Path | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
    ) -> Self:
        """Load the output of `amgn-train` from a folder or the hub, or else "@starter" or "@fast".

        The default is "@starter". It goes onto a GPU if there is one. `precision` is the encoders':
        auto, fp32, bf16, fp16 or int8.
        """
        folder = locate(folder)
        config = checkpoint.load_config(folder)
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        precisions = tuple(resolve(precision, part, device) for part in (config.selector, config.reader))
        load = partial(components.load, config=config, folder=folder, device=device, precision=precision)
        selector, reader = load("selector"), load("reader")
        if config.judge and config.judge.keeps_pretrained:  # Now, so that no later question needs a network.
            fetch(config.judge.encoder, config.judge.revision)
        judge = cache(partial(load, "judge", folder=folder.absolute())) if config.judge else None
        return cls(config, selector, reader, reader.answerer(reader.tokenizer), device, precisions, judge)

    def __call__(self, question: str, paragraphs: Paragraphs) -> Prediction:
        """Answer from (title, sentences) pairs."""
        return self.batch([(question, paragraphs)])[0]

    def batch(self, questions: Iterable[tuple[str, Paragraphs]], batch_size: int = 8) -> list[Prediction]:
        """Answer each (question, paragraphs)."""
        records = ({"question": question, "context": paragraphs} for question, paragraphs in questions)
        return list(self.predict((parse_unlabelled(str(i), r) for i, r in enumerate(records)), batch_size))

    def ask(self, question: str, documents: Documents, *, abstain: bool = True) -> Prediction:
        """Answer from files, folders of them, a saved index, or a `Collection` or other `Retriever`.

        Without `abstain`, a model that could say "not found" gives its best answer instead.
        """
        return self.ask_batch([question], documents, abstain=abstain)[0]

    def ask_batch(
        self, questions: Iterable[str], documents: Documents, batch_size: int = 8, *, abstain: bool = True
    ) -> list[Prediction]:
        if isinstance(questions, str):
            raise UserError("ask_batch takes a list of questions. For one, call ask.")
        retriever = documents if isinstance(documents, Retriever) else Collection.read(documents)
        asked = (Example(str(i), parse_question(question), ()) for i, question in enumerate(questions))
        return list(
            self.predict(
                (self.retrieve(example, retriever) for example in asked), batch_size, abstain=abstain
            )
        )

    @property
    def rules(self) -> Rules:
        return self.reader.config.rules

    @property
    def hops(self) -> int:
        """How many rounds of search a question gets: one for each paragraph that this model can use."""
        return min(MAX_HOPS, self.config.selector.top_k, self.config.reader.most_cited or MAX_HOPS)

    def retrieve(self, example: Example, retriever: Retriever) -> Example:
        """The example, with the candidates that `retriever` finds in place of its own paragraphs."""
        return retrieve(retriever, example, self.hops)

    def predict(
        self,
        examples: Iterable[Example],
        batch_size: int = 8,
        advance: Callable[[int], object] | None = None,
        *,
        chains: bool = True,
        abstain: bool = True,
    ) -> Iterator[Prediction]:
        """Answer a stream of questions.

        Args:
            examples: Any labels are ignored.
            batch_size: How many the reader takes at once.
            advance: Is told how many more have been finished.
            chains: If false, a chain that would cost more work is left out.
            abstain: If false, a model that could say "not found" gives its best answer instead.

        Yields:
            One prediction for each example, in order.
        """
        for window in windows(examples, batch_size):
            explanations = self.explain(window, batch_size=batch_size, chains=chains, abstain=abstain)
            if advance:
                advance(len(window))
            yield from (explanation.prediction for explanation in explanations)

    def explain(
        self,
        examples: Sequence[Example],
        selections: Sequence[Selection] | None = None,
        batch_size: int = 8,
        *,
        chains: bool = True,
        abstain: bool = True,
    ) -> list[Explanation]:
        """Predictions with all that a page shows. `selections` stand in for the selector's."""
        readable = [at for at, example in enumerate(examples) if example.readable()]
        asked = [respelt(replace(examples[at], labels=None), self.rules) for at in readable]
        try:
            chosen = [selections[at] for at in readable] if selections else self._select(asked)
            found = self._judged(self._read(asked, chosen, batch_size))
        except FloatingPointError as error:
            cause = "use another precision" if "fp16" in self.precisions else "its weights are damaged"
            raise UserError(f"{error}; {cause}") from None
        if abstain:
            found = [best.with_verdict(or_not_found(best.prediction, self.config.reader)) for best in found]
        found = [explanation.with_chain() for explanation in found] if chains else found
        shown = [Explanation(example, Prediction.of_nothing(example.id), {}, (), "") for example in examples]
        for at, explanation in zip(readable, found, strict=True):
            shown[at] = replace(
                explanation, example=replace(explanation.example, question=examples[at].question)
            )
        return shown

    def _read(
        self, asked: Sequence[Example], selections: Sequence[Selection], size: int
    ) -> list[Explanation]:
        """A search hands over paragraphs to be safe, and they mislead. The rule `reread` then drops them."""
        found = self.answer(asked, selections, size)
        if not (self.rules.reread and isinstance(self.reader.config, CitingConfig)):
            return found
        fewer = {
            at: selection.around(found[at].prediction.cited_indices)
            for at, selection in enumerate(selections)
            if asked[at].retrieved
        }
        if again := [at for at in fewer if len(fewer[at].paragraphs) < len(selections[at].paragraphs)]:
            second = self.answer([asked[at] for at in again], [fewer[at] for at in again], size)
            for at, explanation in zip(again, second, strict=True):
                found[at] = explanation
        return found

    def _judged(self, found: list[Explanation]) -> list[Explanation]:
        """The same, with each yes or no as the judge has it."""
        said = {at: e.prediction for at, e in enumerate(found) if e.prediction.is_yes_or_no}
        if not (self.judge and said):
            return found
        asked = [(found[at].example, prediction.cited_indices) for at, prediction in said.items()]
        for (at, prediction), yes in zip(said.items(), self.judge().rule(asked, self.rules), strict=True):
            found[at] = replace(found[at], prediction=with_ruling(prediction, yes, self.reader.config))
        return found

    def select(self, examples: Sequence[Example]) -> list[Selection]:
        return self._select([respelt(example, self.rules) for example in examples])

    def _select(self, asked: Sequence[Example]) -> list[Selection]:
        readable = [example for example in asked if example.readable()]
        chosen = iter(self.selector.select(readable, self.rules) if readable else ())
        return [next(chosen) if example.readable() else Selection([]) for example in asked]


def windows(examples: Iterable[Example], batch_size: int) -> Iterator[list[Example]]:
    """Runs of examples that are predicted together."""
    stream = iter(examples)
    while True:
        window, paragraphs = [], 0
        for example in islice(stream, batch_size * _SORTING_WINDOW):
            window.append(example)
            if (paragraphs := paragraphs + len(example.paragraphs)) >= _WINDOW_PARAGRAPHS:
                break
        if not window:
            return
        yield window
