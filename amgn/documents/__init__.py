"""Users' own documents, as paragraphs to answer from."""

from amgn.documents.collection import Collection

__all__ = ["Collection"]
