"""A fresh clone of the working tree, and Pythons that see only some of this one's packages."""

import shutil
import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
BRIEF = ROOT / "tests/brief"  # For PYTHONPATH.


def fresh_clone(folder):
    """A repository of the files that git does not ignore, committed or not."""
    listing = ["git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, text=True).split("\0")[:-1]:
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    git += ["-c", "core.compression=0"]  # The packaged weights would take seconds, and hardly shrink.
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *command], check=True)
    return folder


def _with_dependencies(requirements):
    found, waiting = {}, list(map(Requirement, requirements))
    while waiting:
        wanted = waiting.pop()
        distribution = metadata.distribution(wanted.name)
        for extra in ("", *wanted.extras):
            if (distribution.name, extra) not in found:
                found[distribution.name, extra] = distribution
                needs = map(Requirement, distribution.requires or ())
                waiting += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return found.values()


def python_with(requirements, folder):
    """A virtual environment that links to these packages and their dependencies. Returns its Python."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    links = {
        top: distribution.locate_file(top)
        for distribution in _with_dependencies(requirements)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
    }
    for name, target in links.items():
        (site / name).symlink_to(target)
    return folder / "bin/python"
