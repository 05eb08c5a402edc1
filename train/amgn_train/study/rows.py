"""The rows of the table: what each changes, and what the paper found."""

import re
from typing import NamedTuple

_LONGEST_FOLDER = 200


class Row(NamedTuple):
    name: str
    changes: tuple[str, ...]  # To the recipe, as KEY=VALUE.
    # Joint F1 on HotpotQA's dev set, by Li et al. (2021), who score two of the models twice.
    paper: tuple[float, ...] = ()
    paper_base: float = 74.76  # That of the model that they change.

    @property
    def folder(self) -> str:
        return re.sub(r"[^\w.,=+-]", "_", "+".join(self.changes), flags=re.ASCII)[:_LONGEST_FOLDER] or "base"


BASE = Row("The recipe", ())
ROWS = (
    BASE,
    # Table 2.
    Row("No graph", ("reader.hops=0",), (70.96,)),
    Row("No ss update", ("reader.update_order=ee,es",), (73.23,)),
    Row("No ee update", ("reader.update_order=es,ss",), (73.79,)),
    Row("No es update", ("reader.update_order=ee,ss",), (73.45,)),
    Row("One hop", ("reader.hops=1",), (72.58,)),
    Row("Question from entities", ("reader.reformulate=entities",), (74.22,)),
    Row("Question from all nodes", ("reader.reformulate=all",), (74.30,)),
    Row("No reformulation", ("reader.reformulate=none",), (73.27,)),
    Row("One projection", ("reader.projection=global",), (73.63,)),
    Row("No projection", ("reader.projection=none",), (72.99,)),
    # Table 3. The ee and ss updates touch different nodes, so as neighbours their order changes nothing.
    Row("Simultaneous updates", ("reader.simultaneous=true",), (73.34,)),
    Row("Order ee, ss, es", ("reader.update_order=ee,ss,es",), (73.29, 72.82)),
    Row("Order es, ee, ss", ("reader.update_order=es,ee,ss",), (74.48, 73.05)),
    Row("Order ss, es, ee", ("reader.update_order=ss,es,ee",), (74.16,)),
    # Controls. The paper's scores are from its Table 1.
    Row("No edges", ("graph.edges=false",)),
    Row("Without AMGN+'s relations", ("graph.plus=false",), (74.76,), 75.48),
    Row("DFGN", ("reader.kind=dfgn",), (73.18,)),
    Row("QFE", ("reader.kind=qfe",)),
)


def own_row(text: str) -> Row:
    """A user's, from one or more KEY=VALUE with spaces between them."""
    changes = tuple(re.split(r"\s+(?=[\w.]+=)", text.strip()))
    return Row(" ".join(changes), changes)
