"""A model that learns to say "not found", from training to each way of asking it."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch

from amgn import Pipeline
from amgn.config import Calibration, Rules
from amgn.data.example import Labels, Selection
from amgn.data.files import read
from amgn.data.records import parse_labelled
from amgn.errors import UserError
from amgn.features.features import NO_ANSWER
from amgn.features.featurize import Featurizer
from amgn.features.labels import likeliest_fact, without_gold
from amgn.nn.calibration import calibrated
from amgn.saving.checkpoint import load_config
from amgn_train.data.borrowing import BorrowingQuestions
from amgn_train.data.prepare import Preparation
from amgn_train.data.questions import Questions
from amgn_train.ranking import choose_paragraphs
from amgn_train.ranks import Ranks
from amgn_train.recipe_loading import load_recipe
from bench.quality import scores as quality
from bench.quality.figures import calibration_error
from tests import samples

TOWNS = {"Ulm": "Danube", "Bonn": "Rhine", "Pisa": "Arno", "Lyon": "Rhone", "Cork": "Lee", "Bath": "Avon"}


def _text(town):
    return f"{town} is a town. The river of {town} is the {TOWNS[town]}."


def _squad(path, endings=("",), towns=3):
    """One article. Its paragraphs name each town's river, and no town's mayor."""
    asked = {"Which is the river of": True, "Who is the mayor of": False}
    rows = [
        {
            "title": "Towns",
            "context": _text(town),
            "question": f"{start} {town}{ending}?",
            "answers": [river] * known,
        }
        for ending in endings
        for town, river in list(TOWNS.items())[:towns]
        for start, known in asked.items()
    ]
    path.write_text(json.dumps(rows))
    return path


@pytest.fixture(scope="module")
def folder(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("abstaining")
    (folder / "towns.md").write_text("# Towns\n\n" + "\n\n".join(map(_text, list(TOWNS)[:3])))
    # Spaces make other questions of the same tokens, which a tiny model can answer.
    spaces = {"train": range(0, 24, 2), "squad2": [0], "held_out": range(1, 21, 2)}
    files = [_squad(folder / f"{name}.json", [" " * n for n in counts]) for name, counts in spaces.items()]
    data = (
        part for option in zip(("--train", "--dev", "--calibrate"), files, strict=True) for part in option
    )
    settings = "reader_training.epochs=4", "reader_training.learning_rate=5e-3", "eval_steps=999"
    result = train(*data, "--out", folder / "model", *(part for s in settings for part in ("--set", s)))
    assert "calibrated the confidence on 30 span, 30 not_found" in result.stderr  # None that it trained on.
    return folder


def test_ask_says_not_found_in_the_terminal_in_json_and_on_the_page(amgn_command, folder):
    asked = "ask", "Who is the mayor of Pisa?", folder / "towns.md", "--model", folder / "model"
    text = amgn_command(*asked, "--html", folder / "page.html").stdout
    assert text.startswith("Not found") and "Supporting" not in text and "Towns" in text
    page = (folder / "page.html").read_text()
    assert "Not found" in page and "Reasoning chain" not in page and 'class="fact">The' not in page
    said = json.loads(amgn_command(*asked, "--json").stdout)
    assert (said["found"], said["answer"], said["source"], said["evidence"], said["chain"]) == (
        False,
        "",
        None,
        [],
        [],
    )
    closest, forced = said["closest"], json.loads(amgn_command(*asked, "--json", "--no-abstain").stdout)
    assert forced["found"] and forced["closest"] is None
    assert all(closest[key] == forced[key] for key in ("answer", "confidence", "source", "evidence"))
    for shown in (text, page):
        assert (
            "Closest answer" in shown
            and closest["answer"] in shown
            and closest["evidence"][0]["text"] in shown
        )


def test_a_question_that_matches_no_passage_is_told_so(amgn_command, folder, tmp_path):
    (tmp_path / "a.txt").write_text("\n\n".join(f"Hall {n}." for n in range(60)))
    asked = "ask", "Zebras?", tmp_path / "a.txt", "--model", folder / "model"
    assert "no passage has any word" in amgn_command(*asked, "--html", tmp_path / "a.html").stdout
    assert "No passage has any word" in (tmp_path / "a.html").read_text()
    both = Pipeline.from_pretrained(folder / "model").ask_batch(
        ["Zebras?", "Hall 7?"], tmp_path / "a.txt", abstain=False
    )
    assert [(p.found, p.closest) for p in both] == [(False, None), (True, None)]


def test_python_gets_found_and_a_calibrated_confidence(folder):
    pipeline, curves = (
        Pipeline.from_pretrained(folder / "model"),
        load_config(folder / "model").reader.calibration,
    )
    questions = ["Which is the river of Pisa?", "Who is the mayor of Pisa?"]
    known, unknown = pipeline.batch((question, [("Towns", [_text("Pisa")])]) for question in questions)
    assert known.found and known.source and (unknown.found, unknown.answer) == (False, "")
    assert unknown.confidence == calibrated(unknown.no_answer_probability, curves.not_found)
    assert known.chain[-1].weight == known.confidence
    pipeline.reader.config = pipeline.reader.config.model_copy(update={"calibration": Calibration()})
    raw = pipeline(questions[0], [("Towns", [_text("Pisa")])]).confidence
    assert known.confidence == pytest.approx(calibrated(raw, curves.span), abs=1e-4) != raw


@pytest.mark.parametrize(
    ("reread", "retrieved", "count"), [(True, True, 2), (True, False, 3), (False, True, 3)]
)
def test_a_second_reading_keeps_what_was_cited_and_its_likeliest_pair(folder, reread, retrieved, count):
    pipeline = Pipeline.from_pretrained(folder / "model")
    changes = {"rules": Rules(reread=reread, cited_paragraphs=1)}
    pipeline.reader.config = pipeline.reader.config.model_copy(update=changes)
    example = replace(samples.examples()[0], retrieved=retrieved)
    pairs = {frozenset({0, 1}): 0.5, frozenset({0, 2}): 0.3, frozenset({1, 2}): 0.2}
    selection = Selection([1, 0, 2], pairs)
    assert len(pipeline.explain([example], [selection])[0].prediction.paragraph_indices) == count
    assert [selection.around(cited).paragraphs for cited in ([0], [2], [1, 2])] == [[1, 0], [0, 2], [1, 2]]


def test_predict_abstains_by_the_layout_and_never_by_the_labels(amgn_command, folder, tmp_path):
    def answers(rows, *options):
        (tmp_path / "in.json").write_text(json.dumps(rows))
        amgn_command(
            "predict", tmp_path / "in.json", "--out", tmp_path / "out", "--model", folder / "model", *options
        )
        return json.loads((tmp_path / "out").read_text())

    rows = json.loads((folder / "squad2.json").read_text())
    assert answers(rows) == json.loads((folder / "model/dev_predictions.json").read_text())
    assert list(answers(rows).values())[1::2] == [""] * 3
    assert (
        answers([row | {"answers": None} for row in rows])
        == answers([row | {"answers": ["Ulm"]} for row in rows])
        == answers(rows)
    )
    assert all(answers(rows, "--no-abstain").values())
    titled = [
        {
            "question": rows[1]["question"],
            "context": [["Towns", rows[1]["context"].replace(". ", ".|").split("|")]],
        }
    ]
    assert answers(titled)["answer"]["0"] and not answers(titled, "--abstain")["answer"]["0"]


def test_the_quality_report_asks_over_each_article(folder, capsys):
    quality.main([str(folder / "squad2.json"), str(folder / "model"), "--ask", "article"])
    printed = " ".join(capsys.readouterr().out.split())
    assert "unanswerable: not found 100.0" in printed and " answerable: not found 0.0" in printed
    rows = [{"confidence": c, "right": right} for c, right in [(0.9, 1), (1.0, 0), (0.25, 0), (0.25, 1)]]
    assert calibration_error(rows) == pytest.approx((0.9 + 0.5) / 4)


def test_going_on_from_a_model_keeps_abstaining_and_drops_its_calibration(folder):
    recipe = load_recipe(None, init=folder / "model")
    assert recipe.reader.can_abstain and recipe.reader.calibration == Calibration()
    assert not load_recipe("tiny", ["reader.abstain=false"]).for_unanswerable().reader.can_abstain
    assert not load_recipe("tiny", ["reader.kind=qfe"]).for_unanswerable().reader.can_abstain
    with pytest.raises(UserError, match=r"withhold needs reader\.abstain"):
        load_recipe("tiny", ["withhold=0.1"])


def test_the_number_of_paragraphs_says_nothing_of_the_answer(tmp_path):
    recipe = load_recipe("tiny", ["reader.abstain=true", "withhold=0.3", f"cache_dir={tmp_path}"])
    source = _squad(tmp_path / "squad2.json", [" now" * n for n in range(30)], towns=6)
    questions = BorrowingQuestions(Questions(str(source), None, unique_ids=False), 3)
    preparation, selector = Preparation(questions, recipe), samples.selector(recipe)
    chosen = choose_paragraphs(lambda: selector, preparation, recipe, "key", Ranks(torch.device("cpu")))
    counts = {kind: Counter() for kind in ("answerable", "unanswerable", "withheld")}
    for example, reads in zip(questions, chosen, strict=True):
        assert len({paragraph.sentences for paragraph in example.paragraphs}) == 4
        assert example.gold() == [0] * bool(example.labels.answer)  # Though all share one title.
        counts[example.labels.type if 0 in reads else "withheld"][len(reads)] += 1
    for by_count in counts.values():
        assert [by_count[n] / by_count.total() for n in (1, 2, 3)] == pytest.approx([1 / 3] * 3, abs=0.15)


@pytest.mark.parametrize("abstain", [False, True])
def test_only_a_reader_that_abstains_gets_no_answer_as_a_target(abstain):
    recipe, example = load_recipe("tiny"), samples.examples()[0]
    featurize = Featurizer(samples.tokenizer().backend_tokenizer, 256, recipe.graph, abstain=abstain)
    unanswerable = replace(example, labels=Labels("", (), convention="squad"))
    asked = (example, example.gold()), (example, example.distractors()), (unanswerable, example.gold())
    assert [featurize(*pair).answer[0] == NO_ANSWER for pair in asked] == [False, abstain, abstain]


def test_what_stands_in_for_the_gold_paragraphs_cannot_answer():
    example = samples.examples()[0]
    gold, other = example.gold()[0], example.distractors()[0]
    assert without_gold(example, [gold]) in [[index] for index in example.distractors()]
    leaky = [replace(p, sentences=(*p.sentences, example.labels.answer)) for p in example.paragraphs]
    assert without_gold(replace(example, paragraphs=tuple(leaky)), [gold, other]) == [gold, other]


def test_the_target_is_the_span_at_answer_start():
    (example,) = read(samples.INPUTS / "records/two-dates.json", parse_labelled)
    features = Featurizer(samples.tokenizer().backend_tokenizer, 256, load_recipe("tiny").graph)(example, [0])
    text = example.paragraphs[0].layout()[0]
    assert text[features.char_start[features.answer[1]] :].strip() == "1850 too."
    assert likeliest_fact(example.question, example.labels, example.paragraphs[0]) == (("Harlow Manor", 1),)


def test_the_likeliest_fact_has_the_answer_and_most_of_the_question():
    paragraph = replace(
        samples.examples()[0].paragraphs[0],
        title="T",
        sentences=("Leeds has a mayor.", "Lee is long.", "The river is the Lee."),
    )
    assert likeliest_fact("Which river has a mayor?", Labels("Lee", ()), paragraph) == (("T", 2),)
    assert likeliest_fact("Is there a mayor?", Labels("yes", ()), paragraph) == (("T", 0),)
    assert likeliest_fact("Who is the mayor?", Labels("", ()), paragraph) == ()
