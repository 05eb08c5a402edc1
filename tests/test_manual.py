"""Every example on the manual's pages runs and prints what the page says, and every link resolves.

A block under `<!-- checked, not run -->` needs a GPU, a network or other data. Its commands are only parsed.
"""

import importlib.util
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import amgn.cli
import amgn_train.cli
import amgn_train.study.cli
from amgn import Pipeline
from amgn_kernels import adapters
from amgn_train.recipe import flatten
from amgn_train.recipe_loading import load_recipe
from tests.environments import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "amgn/starter/README.md",
    ROOT / "bench/results/README.md",
]
PAGES += sorted((ROOT / "docs").rglob("*.md"))
APPS = {"amgn": amgn.cli.app, "amgn-train": amgn_train.cli.app, "amgn-study": amgn_train.study.cli.app}
BLOCK = re.compile(
    r"^(<!-- checked, not run -->\n)?```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S
)


def name(page):
    return str(page.relative_to(ROOT))


def commands(code):
    return filter(None, (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()))


def parse(words):
    """Fail unless the command exists and takes these arguments."""
    if words[0] in ("deepspeed", "torchrun", "sbatch"):
        words = ["amgn-train", *words[words.index("--recipe") :]]
    program, *rest = words
    if program in APPS:
        command = typer.main.get_command(APPS[program])
        command = command.commands[rest.pop(0)] if program == "amgn" else command
        given = command.make_context(program, rest).params
        if given.get("recipe") and not given["recipe"].endswith(".toml"):
            load_recipe(given["recipe"], given.get("settings") or given.get("own") or ())
    elif program == "make":
        subprocess.run(["make", "--dry-run", *rest], cwd=ROOT, check=True, capture_output=True)
    elif program == "python":
        assert rest[0] == "-m" and importlib.util.find_spec(rest[1])
    else:
        assert words[:2] == ["pip", "install"] and (ROOT / words[2].partition("[")[0] / "setup.py").exists()


def assert_says(printed, shown):
    """A line of dots stands for any lines. A decimal may be off by 0.05, as processors differ."""
    lines = ("(?:.*\n)*?" if line == "..." else re.escape(line) + "\n" for line in shown.splitlines())
    pattern = re.sub(r"\d+\\\.\d+", r"(\\d+\\.\\d+)", "".join(lines))
    assert (found := re.fullmatch(pattern, printed)), printed
    wanted = list(map(float, re.findall(r"\d+\.\d+", shown)))
    assert list(map(float, found.groups())) == pytest.approx(wanted, abs=0.05), printed


@pytest.fixture
def _among_the_samples(tmp_path, monkeypatch):
    """As in a clone. The default model is loaded once for all of a page's examples."""
    (tmp_path / "amgn").mkdir()
    (tmp_path / "amgn/sample").symlink_to(ROOT / "amgn/sample")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(adapters, "_registered", {})
    load, default = Pipeline.from_pretrained, []

    def once(folder=None, *more, **options):
        if folder is None and not default:
            default.append(load())
        return default[0] if folder is None else load(folder, *more, **options)

    monkeypatch.setattr(Pipeline, "from_pretrained", once)


# tests/extending installs and runs that page's examples.
@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "extending.md"], ids=name)
@pytest.mark.usefixtures("_among_the_samples")
def test_the_examples_print_what_the_page_says(page, capsys):
    names = {"__name__": "manual"}
    for unrun, language, code, shown in BLOCK.findall(page.read_text()):
        printed = ""
        if language == "python":
            capsys.readouterr()
            exec(code, names)
            printed = capsys.readouterr().out
        elif language == "toml":
            Path("recipe.toml").write_text(code)
            load_recipe("recipe.toml")
        for words in commands(code) if language == "sh" else ():
            if unrun:
                parse(words)
            else:
                result = CliRunner().invoke(APPS[words[0]], words[1:], catch_exceptions=False)
                assert result.exit_code == 0, result.output
                printed = result.stdout
        if shown:
            assert_says(printed, shown)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_resolve(page):
    links = re.findall(
        r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    )
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_reference_names_every_setting():
    pages = "".join((ROOT / f"docs/reference/{page}.md").read_text() for page in ("settings", "readers"))
    for recipe in ("general", "dfgn", "qfe", "cogqa", "decomprc"):
        keys = flatten(
            load_recipe(recipe).model_dump(exclude={"graph": {"groups"}, "reader": {"calibration"}})
        )
        assert [key for key in keys if not re.search(rf"[`.]{key.rpartition('.')[2]}`", pages)] == []
