import json

import pytest

from amgn.errors import UserError
from amgn.features.featurize import Featurizer
from amgn.text.hub_tagger import HubTagger
from amgn_train.data import choices, tagging
from amgn_train.data.prepare import Preparation
from amgn_train.data.questions import Questions
from amgn_train.recipe_loading import load_recipe
from tests import samples


@pytest.fixture
def prepared(tmp_path):
    def prepared(*settings, records=None, cache="cache", paragraphs=3):
        (tmp_path / "data.json").write_text(json.dumps(records or samples.records()))
        questions = Questions(str(tmp_path / "data.json"), None, unique_ids=False)
        recipe = load_recipe("tiny", [f"cache_dir={tmp_path / cache}", *settings])
        tokenizer = samples.tokenizer().backend_tokenizer
        chosen = [(example.gold() + example.distractors())[:paragraphs] for example in questions]
        reader = samples.reader(recipe)
        spec, choice = reader.dataset_spec("", tokenizer), choices.shuffled(chosen, recipe.seed)
        return Preparation(questions, recipe).rows("reader", reader, spec, choice)

    return prepared


def test_workers_keep_the_order_and_the_content(prepared):
    records = samples.records() * 11
    one, two = (prepared(f"workers={n}", records=records, cache=str(n)) for n in (1, 2))
    assert len(one.table) == len(records) and one.table.equals(two.table)
    assert one.take([140, 0]) == two.take([140, 0])


def test_the_distractor_has_no_fixed_place(prepared):
    rows = prepared(records=samples.records()[:1] * 20).take(range(20))
    assert len({row.token_paragraph[-2] for row in rows}) == 3


def test_the_cache_is_reused_only_for_the_same_data_and_settings(prepared, tmp_path):
    def tables():
        return {path.name: path.stat().st_mtime_ns for path in (tmp_path / "cache").glob("*.arrow")}

    prepared()
    first = tables()
    prepared("reader.hops=1", "workers=2")
    assert tables() == first
    for setting in ("graph.plus=false", "graph.max_entities=5", "reader.max_length=64", "seed=1"):
        prepared(setting)
    prepared(paragraphs=2)
    prepared(records=[record | {"answer": "no"} for record in samples.records()])
    assert len(tables()) == 7


@pytest.mark.parametrize("damage", ["zeroed", "cut", "cut, with no checksum", "none, with no checksum"])
def test_a_damaged_table_is_prepared_again(prepared, tmp_path, capsys, damage):
    expected = prepared().table.to_pylist()
    (path,) = (tmp_path / "cache").glob("*.arrow")
    content = path.read_bytes()
    spoilt = {"zero": content[:4096] + bytes(4096) + content[8192:], "cut": content[:-100], "none": content}
    path.write_bytes(next(value for key, value in spoilt.items() if damage.startswith(key)))
    if "no checksum" in damage:
        path.with_suffix(".checksum").unlink()
    assert prepared().table.to_pylist() == expected and path.read_bytes() == content
    assert ("is damaged" in capsys.readouterr().err) != damage.startswith("none")


@pytest.mark.parametrize("error", [UserError, ZeroDivisionError])
def test_a_workers_failure_is_raised_and_leaves_no_table(prepared, tmp_path, monkeypatch, error):
    def fail(*_):
        raise error("the cause")

    monkeypatch.setattr(Featurizer, "__call__", fail)
    with pytest.raises(error, match="the cause"):
        prepared("workers=2", records=samples.records() * 11)
    assert [path for path in (tmp_path / "cache").iterdir() if path.suffix != ".lock"] == []


def test_no_text_is_tagged_twice_even_after_a_stop_or_with_other_paragraphs(prepared, tmp_path, monkeypatch):
    setting, tag, tagged = f"graph.mentions={samples.save_tagger(tmp_path / 'tagger')}", HubTagger.tag, []
    monkeypatch.setattr(tagging, "CPU_CHUNK", 500)
    expected = prepared(setting, cache="other").table

    def stop_once(self, texts):
        tagged.append(None if len(tagged) == 2 else texts)
        if tagged[-1] is None:
            raise KeyboardInterrupt
        return tag(self, texts)

    monkeypatch.setattr(HubTagger, "tag", stop_once)
    with pytest.raises(KeyboardInterrupt):
        prepared(setting)
    assert prepared(setting).table.equals(expected)
    texts = [text for chunk in tagged for text in chunk or ()]
    assert len(tagged) > 4 and len(texts) == len(set(texts))
    tagged.clear()
    assert any(row.entity_start for row in prepared(setting, paragraphs=2).take(range(13))) and not tagged
