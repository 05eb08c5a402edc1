"""The examples of docs/extending.md and docs/ablations.md, run as they are written there."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from amgn import Pipeline
from amgn.data.records import parse_unlabelled
from amgn.errors import UserError
from amgn.explain.page import render
from amgn.graph import register_node_kind, register_relation, relation
from amgn.graph.schema import NODE_KINDS, RELATIONS
from amgn.readers import READER_TYPES, READERS, register_reader
from amgn.utils.plugins import digest_plugin
from amgn_train.recipe_loading import load_recipe
from tests import samples
from tests.pages import Page

pytestmark = pytest.mark.xdist_group("plugins")
DOCS = Path(__file__).parents[2] / "docs"
QUICK = ["--set", "selector_training.max_steps=1", "--set", "reader_training.max_steps=2"]
NOTES = "The European Space Agency builds rockets.\n\nESA sits in Paris.\n"


def block(opening, page="extending.md"):
    """The page's block of code that opens with this text."""
    blocks = re.findall(r"^```\w+\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    return next(code for code in blocks if code.startswith(opening))


def write(name, folder):
    (folder / name).write_text(block(f"# {name}"))
    return folder / name


def forget():
    """As a new process would."""
    for registry in (RELATIONS, NODE_KINDS, READER_TYPES):
        registry._added.clear()
    for module in ("acronyms", "plain_reader"):
        sys.modules.pop(module, None)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    forget()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    write("acronyms.py", source), write("pyproject.toml", source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source], check=True
    )
    return site


@pytest.fixture
def site(installed, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(shutil.copytree(installed, tmp_path / "site"))
    return tmp_path / "site"


def test_an_installed_relation_trains_saves_loads_and_is_on_the_page(site, train, amgn_command):
    shutil.copy(samples.TRAIN, "train.json")
    Path("notes").mkdir()
    Path("notes/agencies.txt").write_text(NOTES)
    training, asking = (shlex.split(line)[1:] for line in block("amgn-train").splitlines())
    train(*training, *QUICK)
    saved = json.loads(Path("runs/acronyms/config.json").read_text())
    assert saved["schema"]["groups"]["alias"] == ["acronym"] and "acronyms" not in json.dumps(saved)

    forget()
    amgn_command(*asking)
    page = Page(Path("why.html").read_text())
    assert page.texts("figcaption").count("ALIAS: entities attend to each other (acronym)") == 2
    assert any("ESA" in tip and ": acronym, " in tip for tip in page.texts("path"))

    forget()
    code = site / "acronyms.py"
    code.write_text(code.read_text().replace('"entity", "entity"', '"entity", "entity", directed=True'))
    amgn_command(*asking, fails="the relation 'acronym' was 'entity <-> entity' in training")
    forget()
    code.write_text("import a_package_that_is_gone")
    amgn_command(*asking, fails="cannot load the relation 'acronym' from acronyms:acronym")
    # Its module can still be imported, but no package declares it.
    shutil.rmtree(next(site.glob("*.dist-info")))
    amgn_command(*asking, fails="the relation 'acronym' is not installed")


def test_the_cache_notices_a_changed_plugin(site, train, tmp_path):
    def tables(run):
        forget()
        train("--out", run, *QUICK, "--set", "graph.groups.alias=acronym", "--set", "cache_dir=cache")
        return len(list(tmp_path.glob("cache/reader-*.arrow")))

    assert (tables("first"), tables("again")) == (1, 1)
    (site / "acronyms.py").write_text(block("# acronyms.py").replace("len(name) > 1", "len(name) > 2"))
    assert tables("changed") == 2


def test_functions_that_were_made_with_other_values_have_other_digests():
    def within(distance):
        return lambda nodes: distance

    made = [within(1), within(2), partial(within, 1), partial(within, 2)]
    assert len(set(map(digest_plugin, made))) == 4 and digest_plugin(within(1)) == digest_plugin(made[0])


def test_a_kind_of_node_by_a_call(train, tmp_path):
    runpy.run_path(write("quotations.py", tmp_path))
    train("--out", "model", *QUICK, "--set", "graph.groups.quotes=quoted_in")
    record = {"question": "What did Caesar say?", "context": [["Caesar", ['He said "the die is cast".']]]}
    (shown,) = Pipeline.from_pretrained("model").explain([parse_unlabelled("id", record)])
    page = Page(render(shown))
    assert "quotation: the die is cast" in page.texts("title")
    assert any(": quoted_in, " in tip for tip in page.texts("path"))
    del NODE_KINDS._added["quotation"]
    with pytest.raises(UserError, match="the node kind 'quotation' is not installed"):
        Pipeline.from_pretrained("model")


def test_a_reader_by_a_call_an_entry_point_or_a_line(site, train, amgn_command, monkeypatch):
    runpy.run_path(code := write("plain_reader.py", site))
    train(
        "--out",
        "model",
        "--dev",
        samples.DEV,
        *QUICK,
        "--set",
        "reader.kind=plain",
        "--set",
        "reader.width=5",
    )
    asking = ["ask", "Where is the Louvre?", samples.NOTES, "--model", "model", "--html", "why.html"]
    expected = amgn_command(*asking).stdout
    assert Page(Path("why.html").read_text()).texts("bdi", "fact")

    forget()
    amgn_command(*asking, fails="got 'plain'. If another package adds that reader, install it")
    code.write_text(code.read_text().replace('register_reader("plain", PlainReader)', ""))
    with monkeypatch.context() as patch:
        patch.setitem(READERS, "plain", "plain_reader:PlainReader")
        assert amgn_command(*asking).stdout == expected
    next(site.glob("*.dist-info/entry_points.txt")).write_text(
        "[amgn.readers]\nplain = plain_reader:PlainReader"
    )
    assert amgn_command(*asking).stdout == expected


def test_the_recipe_of_the_page_on_graphs_trains_and_loads(train):
    Path("wide.toml").write_text(block("extends", "ablations.md"))
    train("--recipe", "wide.toml", "--out", "model", *QUICK)
    pipeline = Pipeline.from_pretrained("model")
    assert pipeline.config.reader == load_recipe("wide.toml").reader
    (shown,) = pipeline.explain(samples.examples()[:1])
    assert any(": in_paragraph, " in tip for tip in Page(render(shown)).texts("path"))


def test_a_plugins_mistakes_are_named(train):
    wrong = relation("entity", "sentence")(lambda nodes: np.ones((1, 1), dtype=bool))
    for register, name, thing, cause in [
        (register_relation, "earlier", wrong, "is built in"),
        (register_relation, "My Links", wrong, "use lower-case letters"),
        (register_relation, "bare", wrong.links, "must be a function under @amgn.graph.relation"),
        (register_reader, "mine", dict, "must be a subclass of Reader"),
    ]:
        with pytest.raises(UserError, match=cause):
            register(name, thing)
    register_relation("wrong", wrong)
    train("--out", "a", *QUICK, "--set", "graph.groups.mine=wrong", fails="the relation 'wrong' must return")
    register_node_kind("word", lambda nodes: nodes.question.split())
    register_relation("wrong", relation("word", "word")(wrong.links))
    train("--out", "b", *QUICK, "--set", "graph.groups.mine=wrong", fails="kind 'word' must give Nodes")
