"""Readers: a question and its selected paragraphs in, an explained answer out."""

from pkgutil import resolve_name

from amgn.readers.base import Reader
from amgn.utils.plugins import Registry

DEFAULT_READER = "amgn"
READERS = {
    "amgn": "amgn.readers.amgn.model:AMGNReader",
    "dfgn": "amgn.readers.dfgn.model:DFGNReader",
    "qfe": "amgn.readers.qfe.model:QFEReader",
    "cogqa": "amgn.readers.cogqa.model:CogQAReader",
    "decomprc": "amgn.readers.decomprc.model:DecompRCReader",
}
READER_TYPES: Registry[str | type[Reader]] = Registry(
    "reader",
    "amgn.readers",
    READERS,
    lambda thing: isinstance(thing, type) and issubclass(thing, Reader) and hasattr(thing, "config_type"),
    "a subclass of Reader with a config_type",
)


def register_reader(kind: str, reader: type[Reader]) -> None:
    """Let `reader.kind` name a reader in this process, as an entry point in `amgn.readers` would.

    Args:
        kind: What settings and saved models call it.
        reader: A subclass of `Reader`.
    """
    READER_TYPES.register(kind, reader)


def reader_type(kind: str) -> type[Reader]:
    """The class of the reader that is called `kind`: built in, registered or installed."""
    found = READER_TYPES[kind]
    return resolve_name(found) if isinstance(found, str) else found
