"""The interface between a search engine and the pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain, zip_longest

from amgn.data.example import Paragraph
from amgn.retrieval.terms import mentions, terms
from amgn.text.names import subject
from amgn.text.words import TERM


def unanswered(question: str, path: Sequence[Paragraph]) -> str:
    """The question's words that none of these paragraphs has."""
    known = {term for paragraph in path for term in terms(paragraph.layout()[0])}
    return " ".join(word for word in TERM.findall(question) if not known.issuperset(terms(word)))


def take_turns(*rankings: Sequence[Paragraph]) -> list[Paragraph]:
    """The first of each, then the second of each, and so on."""
    return list(filter(None, chain.from_iterable(zip_longest(*rankings))))


class Retriever(ABC):
    """Finds the paragraphs that a question may need. For your own search, implement `search` alone."""

    @abstractmethod
    def search(self, query: str, limit: int) -> Sequence[Paragraph]:
        """Return up to `limit` paragraphs, best first. The query is a question, a name or some words."""

    def follow(self, question: str, path: Sequence[Paragraph], limit: int) -> Sequence[Paragraph]:
        """Search for the next hop.

        Args:
            question: As it was asked.
            path: The paragraph of each hop so far.
            limit: How many are wanted.

        Returns:
            Paragraphs that the last of `path` mentions or that mention it, and that have what `path` leaves
            unanswered, best first. Those of `path` itself may be among them, and are then skipped.
        """
        rest, last = unanswered(question, path), path[-1]
        leads = mentions(" ".join(last.sentences)), subject(last.display_title)
        queries = filter(None, (f"{rest} {lead}".strip() for lead in leads))
        return take_turns(*(self.search(query, limit + len(path)) for query in queries))

    def look_up(self, name: str, question: str, limit: int) -> Sequence[Paragraph]:
        """Return paragraphs whose title may be `name`. Of namesakes, the best for the question is first."""
        return self.search(name, limit)

    def rarity(self, stem: str) -> float:
        """Return from 0, for a word of every paragraph, to 1, for a word of one. `stem` is Snowball's."""
        return 0.0

    def everything(self) -> Sequence[Paragraph]:
        """Return all the paragraphs if they are so few that the selector can read them all, or else none."""
        return ()

    def narrow(self, question: str, candidates: Sequence[Paragraph]) -> Sequence[Paragraph]:
        """Have the last word on the candidates that all the hops found."""
        return candidates
