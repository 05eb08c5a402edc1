"""Selectors: which of a question's paragraphs the reader is given."""

from amgn.selectors.base import Selector
from amgn.selectors.single import SingleSelector
from amgn.selectors.two_hop import TwoHopSelector

SELECTORS: dict[str, type[Selector]] = {"single": SingleSelector, "two-hop": TwoHopSelector}

__all__ = ["SELECTORS", "Selector"]
