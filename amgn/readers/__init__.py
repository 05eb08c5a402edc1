"""Readers: a question and its selected paragraphs in, an explained answer out."""

from pkgutil import resolve_name

from amgn.readers.base import Reader

DEFAULT_READER = "amgn"
READERS = {
    "amgn": "amgn.readers.amgn.model:AMGNReader",
    "dfgn": "amgn.readers.dfgn.model:DFGNReader",
    "qfe": "amgn.readers.qfe.model:QFEReader",
    "cogqa": "amgn.readers.cogqa.model:CogQAReader",
    "decomprc": "amgn.readers.decomprc.model:DecompRCReader",
}


def reader_type(kind: str) -> type[Reader]:
    return resolve_name(READERS[kind])
