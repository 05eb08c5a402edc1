"""Running the hub tagger over the training texts: shared among ranks, and kept on disk as it goes."""

from collections.abc import Iterable, Iterator

import pyarrow
import pyarrow.compute

from amgn.text.hub_tagger import HubTagger
from amgn.text.words import Span
from amgn.utils.progress import progress
from amgn_train.data.cache import Cache, fingerprint
from amgn_train.ranks import Ranks

# Characters between saves. One core tags the first in about ten seconds.
CPU_CHUNK, GPU_CHUNK = 20_000, 500_000

_TAGGED = pyarrow.schema([("text", pyarrow.string()), ("edges", pyarrow.list_(pyarrow.int32()))])


def tag_texts(tagger: HubTagger, texts: Iterable[str], cache: Cache, ranks: Ranks) -> dict[str, list[Span]]:
    """The mentions of every text, on every rank. `cache` holds this tagger's earlier work and no other."""
    mine = sorted(set(texts), key=lambda text: (len(text), text))[ranks.rank :: ranks.world_size]
    found = _cached(mine, cache)
    missing = [text for text in mine if text not in found]
    with progress("tagging sentences", len(mine), done=len(found), show=ranks.is_main) as bar:
        for chunk in _chunks(missing, GPU_CHUNK if ranks.device.type == "cuda" else CPU_CHUNK):
            found.update(zip(chunk, tagger.tag(chunk), strict=True))
            rows = [
                {"text": text, "edges": [edge for span in found[text] for edge in span]} for text in chunk
            ]
            cache.table(fingerprint(chunk), _TAGGED, [rows].copy)
            bar.update(len(chunk))
    return {text: spans for share in ranks.gather(found) for text, spans in share.items()}


def _cached(texts: list[str], cache: Cache) -> dict[str, list[Span]]:
    # Copied, since a process may map only so many files.
    tables = (table.take(list(range(len(table)))) for table in cache.tables())
    table = pyarrow.concat_tables([_TAGGED.empty_table(), *tables])
    table = table.filter(pyarrow.compute.is_in(table["text"], pyarrow.array(texts, pyarrow.string())))
    rows = zip(table["text"].to_pylist(), table["edges"].to_pylist(), strict=True)
    return {text: list(zip(edges[::2], edges[1::2], strict=True)) for text, edges in rows}


def _chunks(texts: list[str], characters: int) -> Iterator[list[str]]:
    chunk, size = [], 0
    for text in texts:
        chunk.append(text)
        if (size := size + len(text)) >= characters:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
