"""The Asynchronous Multi-grained Graph Network (Li et al., IJCAI 2021)."""

from amgn.readers.amgn.model import AMGNReader

__all__ = ["AMGNReader"]
