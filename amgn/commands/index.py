"""`amgn index`: making a saved index, or bringing one up to date."""

from collections.abc import Sequence
from pathlib import Path

from amgn.errors import printable
from amgn.retrieval.documents.files import describe_left_out, existing_paths, find_files
from amgn.retrieval.documents.limits import Allowance
from amgn.retrieval.folder import write_index
from amgn.retrieval.indexing import index_files
from amgn.utils.command import note
from amgn.utils.progress import progress


def index_documents(documents: Sequence[Path], out: Path) -> None:
    """Make `out` an index of just these files and folders, and say what that took."""
    paths = list(existing_paths(documents))
    found = find_files(paths, stream=True)
    with write_index(out) as (writer, previous), progress("indexing", None, unit="passages") as bar:
        update = index_files(writer, paths, found, previous, Allowance.on_disk(), bar.update)
        writer.commit(update.manifest.to_json(out))
    if found.left_out:
        note(describe_left_out(found.left_out))
    passages = sum(file.passages for file in update.manifest.files)
    files = f"{update.read:,} read, {update.kept:,} unchanged, {update.removed:,} removed"
    print(printable(f"{out} holds {passages:,} passages. Files: {files}."))
