"""`amgn index`: making a saved index, or bringing one up to date."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from amgn.errors import printable
from amgn.retrieval.access import barred
from amgn.retrieval.documents.files import describe_left_out, existing_paths, find_files
from amgn.retrieval.documents.limits import Allowance
from amgn.retrieval.folder import write_index
from amgn.retrieval.indexing import index_files
from amgn.utils.command import note
from amgn.utils.progress import progress


def index_documents(documents: Sequence[Path], out: Path, *, prune: bool = False) -> None:
    """Add these files and folders to the index `out`, or bring them up to date, and say what that took.

    With `prune`, all else that it holds is removed.
    """
    paths = list(existing_paths(documents))
    found = find_files(paths, stream=True)
    with (
        write_index(out, partial(barred, found.documents)) as (index, previous),
        progress("indexing", None, unit="passages") as bar,
        index.writing() as writer,
    ):
        update = index_files(
            index, writer, paths, found, previous, Allowance.on_disk(), bar.update, prune=prune
        )
        if index.manifest() is None:
            writer.commit()  # The manifest is replaced by each update, and its segment is then written anew.
        if update.manifest != previous or prune:
            writer.describe(update.manifest.to_json(out))
            writer.commit()
    if found.left_out:
        note(describe_left_out(found.left_out))
    files = f"{update.read:,} read, {update.kept:,} unchanged, {update.removed:,} removed"
    gone = f" {update.removed_passages:,} passages were removed." if update.removed_passages else ""
    print(printable(f"{out} holds {len(index):,} passages. Files: {files}.{gone}"))
