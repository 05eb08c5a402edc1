"""Passages in tantivy, in memory or in a folder: the fields, and how they are written and searched."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import tantivy
import xxhash
from tantivy import Document, Occur, Query

from amgn.errors import UserError
from amgn.retrieval.passages import Passage
from amgn.retrieval.terms import ANALYZER, names, searchable

_WRITER_BYTES = 200_000_000  # A full segment goes to the disk, so memory does not grow with the corpus.
_MANIFEST = 0  # The source whose one document is the manifest, so that both are committed at once.
_SEAL_BYTES = 8
_STORED = (
    "places",
    "headings",
    "body",
    "member",
    "line",
    "page",
    "id",
    "cited_as",
    "is_split",
    "stands_alone",
)
_stored_fields = attrgetter(*_STORED)
_PAGE = 10_000
_MOST_COPIES = 10_000  # Hits that a search goes through to find passages that differ.


def _schema() -> tantivy.Schema:
    builder = tantivy.SchemaBuilder()
    for field in ("text", "title"):
        builder.add_text_field(field, tokenizer_name="amgn", index_option="freq")
    # A corpus's titles are proper names, but headings and file names are often mentioned in lower case.
    for field in ("name", "heading"):
        builder.add_text_field(field, tokenizer_name="raw", index_option="freq")
    builder.add_unsigned_field("source", indexed=True)  # The number of its file.
    builder.add_unsigned_field("order", fast=True)  # That number, then its position in the file.
    builder.add_unsigned_field("content", indexed=True, fast=True)  # What its copies share.
    builder.add_bytes_field("stored", stored=True)
    return builder.build()


_SCHEMA = _schema()


def weighted(field: str, terms: Iterable[str], weight: float = 1.0) -> list[Query]:
    """A query for each term, whose BM25 score in that field is multiplied by `weight`."""
    return [Query.boost_query(Query.term_query(_SCHEMA, field, term, "freq"), weight) for term in terms]


def one_of(field: str, values: Iterable[str | int]) -> Query:
    """It matches any of the values, and adds nothing to the score."""
    return Query.const_score_query(Query.term_set_query(_SCHEMA, field, list(values)), 0.0)


def summed(queries: Iterable[Query], required: Query | None = None) -> Query:
    clauses = [(Occur.Should, query) for query in queries]
    return Query.boolean_query([*clauses, (Occur.Must, required)] if required else clauses)


def _all_but(sources: Iterable[int]) -> Query:
    return Query.boolean_query([(Occur.Must, Query.all_query()), (Occur.MustNot, one_of("source", sources))])


def content_key(passage: Passage) -> int:
    return xxhash.xxh3_64_intdigest("\n".join([*passage.headings, "", passage.body]).encode()) >> 1


def _sealed(value: object) -> bytes:
    """tantivy checks none of its checksums as it reads, and a quote must never be wrong."""
    content = json.dumps(value, separators=(",", ":")).encode()
    return xxhash.xxh3_64_digest(content) + content


class Writer:
    """Changes to an index, of which nothing shows until `commit`."""

    def __init__(self, writer: tantivy.IndexWriter) -> None:
        self._writer = writer

    def keep_only(self, sources: Iterable[int]) -> None:
        self._writer.delete_documents_by_query(_all_but(sources))

    def remove(self, source: int) -> None:
        self._writer.delete_documents_by_query(one_of("source", [source]))

    def add(self, passage: Passage, source: int, position: int) -> None:
        document, title = Document(), searchable(" ".join(dict.fromkeys(passage.names)))
        document.add_text("title", title)
        document.add_text("text", f"{title} {searchable(passage.body)}")
        for name in set().union(*map(names, passage.names)):
            document.add_text("name", name)
            if not passage.cited_as:
                document.add_text("heading", name)
        document.add_unsigned("source", source)
        document.add_unsigned("order", source << 32 | position)
        document.add_unsigned("content", content_key(passage))
        document.add_bytes("stored", _sealed(_stored_fields(passage)))
        self._writer.add_document(document)

    def commit(self, manifest: object) -> None:
        document = Document()
        document.add_unsigned("source", _MANIFEST)
        document.add_bytes("stored", _sealed(manifest))
        self.remove(_MANIFEST)
        self._writer.add_document(document)
        self._writer.commit()


class Index:
    """It goes on showing what was committed when it was opened, whatever another process writes."""

    def __init__(self, index: tantivy.Index, name: str) -> None:
        index.register_tokenizer("amgn", ANALYZER)
        index.config_reader("manual")
        self._index, self._searcher, self._name = index, index.searcher(), name
        self.files: Mapping[int, str] = {}  # Each source's name, if it is a file.

    @classmethod
    def in_memory(cls) -> Self:
        return cls(tantivy.Index(_SCHEMA), "the collection")

    @classmethod
    def in_folder(cls, folder: Path, name: str) -> Self:
        """An empty one is started if the folder has none. Messages call it `name`."""
        with _reading(name):
            return cls(tantivy.Index(_SCHEMA, str(folder)), name)

    @contextmanager
    def writing(self) -> Iterator[Writer]:
        # One thread keeps up with the reading of documents, and keeps them in order.
        writer = self._index.writer(_WRITER_BYTES, num_threads=1)
        try:
            yield Writer(writer)
        except BaseException as error:
            writer.rollback()
            writer.garbage_collect_files()
            if type(error) is ValueError:  # tantivy's one class of error.
                raise UserError(f"cannot write {self._name}. Is the disk full? {error}") from None
            raise
        finally:
            writer.wait_merging_threads()
        self._index.reload()
        self._searcher = self._index.searcher()

    def __len__(self) -> int:
        return max(self._searcher.num_docs - 1, 0)

    def _stored(self, address: tantivy.DocAddress) -> list:
        sealed = self._searcher.doc(address)["stored"][0]
        if xxhash.xxh3_64_digest(sealed[_SEAL_BYTES:]) != sealed[:_SEAL_BYTES]:
            raise ValueError("a text does not match its checksum")
        return json.loads(sealed[_SEAL_BYTES:])

    def _passage(self, address: tantivy.DocAddress, order: int) -> Passage:
        fields = (tuple(value) if type(value) is list else value for value in self._stored(address))
        stored: dict[str, Any] = dict(zip(_STORED, fields, strict=True))
        return Passage(**stored, file=self.files.get(order >> 32))

    def manifest(self) -> object:
        """What was last given to `Writer.commit`, or None."""
        with _reading(self._name):
            hits = self._searcher.search(one_of("source", [_MANIFEST]), 1).hits
            return self._stored(hits[0][1]) if hits else None

    def in_order(self, page: int = _PAGE) -> Iterator[tuple[int, Passage]]:
        """Every passage with its source's number. They are fetched `page` at a time."""
        last = 0
        while True:
            with _reading(self._name):
                later = Query.range_query(_SCHEMA, "order", tantivy.FieldType.Unsigned, last + 1, 2**63 - 1)
                hits = self._searcher.search(later, page, False, "order", order=tantivy.Order.Asc).hits
                found = [(order >> 32, self._passage(address, order)) for order, address in hits]
            if not hits:
                return
            yield from found
            last = hits[-1][0]

    def count(self, field: str, term: str) -> int:
        """How many passages have it in that field. Removed ones count until their segment is merged."""
        with _reading(self._name):
            return self._searcher.doc_freq(field, term)

    def known(self, field: str, terms: Iterable[str]) -> list[str]:
        """Those that some passage has in that field, sorted."""
        with _reading(self._name):
            return sorted(term for term in set(terms) if self._searcher.doc_freq(field, term))

    def best(self, query: Query, limit: int, *, copies: bool = False) -> list[Passage]:
        """By score, then in order. Unless `copies`, a passage's best copy stands for them all."""
        with _reading(self._name):
            wanted = limit
            while True:
                hits = self._searcher.search(query, wanted, count=False).hits
                kept = self._ranked(hits, "order" if copies else "content")
                if len(kept) >= limit or len(hits) < wanted or wanted >= _MOST_COPIES:
                    return [self._passage(*hit) for hit in kept[:limit]]
                wanted *= 4

    def _ranked(
        self, hits: Sequence[tuple[float, tantivy.DocAddress]], distinct: str
    ) -> list[tuple[tantivy.DocAddress, int]]:
        addresses = [address for _, address in hits]
        orders, keys = (self._searcher.fast_field_values(field, addresses) for field in ("order", distinct))
        firsts: dict[object, tuple[tantivy.DocAddress, int]] = {}
        for at in sorted(range(len(hits)), key=lambda at: (-hits[at][0], orders[at])):
            firsts.setdefault(keys[at], (addresses[at], int(orders[at] or 0)))
        return list(firsts.values())


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # Damage that tantivy does not expect makes it panic, and that class cannot be imported.
        if not isinstance(error, ValueError | LookupError) and type(error).__name__ != "PanicException":
            raise
        if "PermissionDenied" in str(error):
            raise UserError(f"{name} cannot be read: permission denied") from None
        raise UserError(f"{name} is damaged ({error!s:.200}). Delete it, and index again.") from None
