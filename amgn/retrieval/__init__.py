"""Finding a question's paragraphs among documents, in a saved index, or through a user's own search."""

from amgn.retrieval.collection import Collection
from amgn.retrieval.hops import retrieve
from amgn.retrieval.retriever import Retriever

__all__ = ["Collection", "Retriever", "retrieve"]
