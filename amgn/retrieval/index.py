"""Passages in tantivy, in memory or in a folder: the fields, and how they are written and searched."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import tantivy
import xxhash
from tantivy import Document, Occur, Query

from amgn.errors import UserError
from amgn.retrieval import segments
from amgn.retrieval.passages import Passage
from amgn.retrieval.terms import ANALYZER, names, searchable, small_names

_WRITER_BYTES = 200_000_000  # A full segment goes to the disk, so memory does not grow with the corpus.
_MANIFEST = 0  # The source whose one document is the manifest, so that both are committed at once.
_NO_SOURCE = 2**63
_LAST, _POSITION = 2**63 - 1, 2**32 - 1  # Of the field "order".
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
_compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_PAGE = 10_000
_MOST_COPIES = 10_000  # Hits that a search goes through to find passages that differ.


def _schema() -> tantivy.Schema:
    builder = tantivy.SchemaBuilder()
    for field in ("text", "title"):
        builder.add_text_field(field, tokenizer_name="amgn", index_option="freq")
    # A corpus's titles are proper names, but headings and file names are often mentioned in lower case.
    # "heading" also has the `small_names` of the text, which their capitals tell from the rest.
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


def _between(first: int, last: int) -> Query:
    return Query.range_query(_SCHEMA, "order", tantivy.FieldType.Unsigned, first, last)


def _all_but(sources: Iterable[int]) -> Query:
    return Query.boolean_query([(Occur.Must, Query.all_query()), (Occur.MustNot, one_of("source", sources))])


def content_key(passage: Passage) -> int:
    return xxhash.xxh3_64_intdigest("\n".join([*passage.headings, "", passage.body]).encode()) >> 1


def _sealed(value: object) -> bytes:
    """tantivy checks none of its checksums as it reads, and a quote must never be wrong."""
    content = _compact(value).encode()
    return xxhash.xxh3_64_digest(content) + content


class Writer:
    """Changes to an index, of which nothing shows until `commit`."""

    def __init__(self, writer: tantivy.IndexWriter) -> None:
        self._writer = writer
        # A writer's first change has the last commit's number, so a merge would take it for committed.
        self.remove(_NO_SOURCE)

    def keep_only(self, sources: Iterable[int]) -> None:
        self.remove_matching(_all_but(sources))

    def remove(self, *sources: int) -> None:
        self.remove_matching(one_of("source", sources))

    def remove_matching(self, query: Query) -> None:
        self._writer.delete_documents_by_query(query)

    def add(self, passage: Passage, source: int, position: int) -> None:
        whole_title = " ".join(dict.fromkeys(passage.names))
        document, title = Document(), searchable(whole_title)
        document.add_text("title", title)
        document.add_text("text", f"{title} {searchable(passage.body)}")
        for name in set().union(*map(names, passage.names)):
            document.add_text("name", name)
            if not passage.cited_as:
                document.add_text("heading", name)
        for name in small_names(f"{whole_title} {passage.body}"):
            document.add_text("heading", name)
        document.add_unsigned("source", source)
        document.add_unsigned("order", source << 32 | position)
        document.add_unsigned("content", content_key(passage))
        document.add_bytes("stored", _sealed(_stored_fields(passage)))
        self._writer.add_document(document)

    def describe(self, manifest: object) -> None:
        document = Document()
        document.add_unsigned("source", _MANIFEST)
        document.add_bytes("stored", _sealed(manifest))
        self.remove(_MANIFEST)
        self._writer.add_document(document)

    def commit(self) -> None:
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
        try:
            # One thread keeps up with the reading of documents, and keeps them in order.
            writer = self._index.writer(_WRITER_BYTES, num_threads=1)
            try:
                yield Writer(writer)
            except BaseException:
                writer.rollback()
                raise
            finally:
                writer.garbage_collect_files()
                writer.wait_merging_threads()
        except ValueError as error:
            if type(error) is not ValueError:  # That is tantivy's one class of error.
                raise
            raise UserError(f"cannot write {self._name}. Is the disk full? {error}") from None
        self._index.reload()
        self._searcher = self._index.searcher()

    def purge(self, folder: Path) -> None:
        """Take what was removed off the disk. tantivy only marks it, so its segments are written anew."""
        while marked := segments.with_removed_text(folder):
            addresses = (
                tantivy.DocAddress(number, at) for number, size in marked.items() for at in range(size)
            )
            with _reading(self._name):
                orders = self._searcher.fast_field_values("order", list(addresses))
            with self.writing() as writer:
                parts = list(self._parts(sorted({int(order) for order in orders if order})))
                for query in parts:
                    writer.remove_matching(query)
                for query in parts:
                    for order, passage in self._ordered(query):
                        writer.add(passage, order >> 32, order & _POSITION)
                if any(address.segment_ord in marked for address in self._manifests()):
                    writer.describe(self.manifest())
                writer.commit()

    def _parts(self, orders: Sequence[int]) -> Iterator[Query]:
        """Few queries that between them match these. A file may reach over several segments."""
        whole = []
        for source, group in groupby(orders, key=lambda order: order >> 32):
            own = list(group)
            if len(own) == self._searcher.doc_freq("source", source):
                whole.append(source)
                continue
            for _, run in groupby(enumerate(own), key=lambda item: item[1] - item[0]):
                consecutive = [order for _, order in run]
                yield _between(consecutive[0], consecutive[-1])
        yield one_of("source", whole)

    def verify(self, folder: Path) -> None:
        """Read all of it, and refuse any damage."""
        with _reading(self._name):
            segments.verify(folder)

    def last_source(self) -> int:
        with _reading(self._name):
            hits = self._searcher.search(_between(1, _LAST), 1, False, "order", order=tantivy.Order.Desc).hits
        return hits[0][0] >> 32 if hits else 0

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
        """What was last given to `Writer.describe`, or None."""
        with _reading(self._name):
            return next(map(self._stored, self._manifests()), None)

    def _manifests(self) -> list[tantivy.DocAddress]:
        return [address for _, address in self._searcher.search(one_of("source", [_MANIFEST]), 1).hits]

    def in_order(self, source: int | None = None) -> Iterator[tuple[int, Passage]]:
        """Every passage, or those of one source, each with its source's number."""
        query = Query.all_query() if source is None else one_of("source", [source])
        return ((order >> 32, passage) for order, passage in self._ordered(query))

    def _ordered(self, query: Query) -> Iterator[tuple[int, Passage]]:
        last = 0
        while True:
            with _reading(self._name):
                later = Query.boolean_query([(Occur.Must, query), (Occur.Must, _between(last + 1, _LAST))])
                hits = self._searcher.search(later, _PAGE, False, "order", order=tantivy.Order.Asc).hits
                found = [(order, self._passage(address, order)) for order, address in hits]
            yield from found
            if len(hits) < _PAGE:
                return
            last = hits[-1][0]

    def count(self, field: str, term: str) -> int:
        """How many passages have it in that field."""
        with _reading(self._name):
            return self._searcher.doc_freq(field, term)

    def known(self, field: str, terms: Iterable[str]) -> list[str]:
        """Those that some passage has in that field, sorted."""
        with _reading(self._name):
            return sorted(filter(partial(self._searcher.doc_freq, field), set(terms)))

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


def copy_passages(index: Index, writer: Writer) -> None:
    """Replace what the writer's index holds with the passages of `index`, under today's terms."""
    writer.keep_only([])
    for source, group in groupby(index.in_order(), key=lambda item: item[0]):
        for position, (_, passage) in enumerate(group, 1):
            writer.add(passage, source, position)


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
