"""Users' own documents, as paragraphs to answer from."""

from amgn.retrieval.collection import Collection

__all__ = ["Collection"]
