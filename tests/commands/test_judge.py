"""A model whose judge settles yes or no, from training to each way of asking it."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from amgn import Pipeline
from amgn.config import SCRATCH, EncoderConfig, Rules
from amgn.data.records import parse_unlabelled
from amgn.errors import UserError
from amgn.features.question import conjuncts
from amgn.features.tokens import PairEncoder
from amgn.nn.calibration import calibrated
from amgn.nn.encoder import load_architecture
from amgn.readers.judge import Judge
from amgn_train.data.prepare import Preparation
from amgn_train.data.questions import Questions
from amgn_train.ranking import choose_paragraphs
from amgn_train.ranks import Ranks
from amgn_train.recipe_loading import load_recipe
from tests import samples

SHOPS = {"mill": True, "bank": False, "pool": True, "farm": False}
JUDGE = (
    "judge.encoder=scratch",
    "judge.max_length=64",
    "judge_training.batch_size=8",
    "judge_training.epochs=40",
    "judge_training.learning_rate=3e-3",
)


def _settings(*settings):
    return [part for setting in settings for part in ("--set", setting)]


def _text(shop):
    return f"The {shop} is {'open' if SHOPS[shop] else 'shut'}."


def _boolq(path, spaces):
    rows = [
        {"title": shop, "passage": _text(shop), "question": f"is the {shop} open{' ' * n}?", "answer": answer}
        for n in spaces
        for shop, answer in SHOPS.items()
    ]
    path.write_text(json.dumps(rows))
    return path


@pytest.fixture(scope="module")
def folder(train, tmp_path_factory):
    """Its reader has seen few of the questions, and its judge all of them."""
    folder = tmp_path_factory.mktemp("judged")
    data = ["--train", _boolq(folder / "train.json", range(0, 12, 2))]
    data += ["--calibrate", _boolq(folder / "held_out.json", range(1, 17, 2))]
    train(*data, "--out", folder / "model", *_settings(*JUDGE, "reader_yes_no=8", "reader_training.epochs=4"))
    return folder


def _ask_all(pipeline):
    return pipeline.batch((f"Is the {shop} open?", [(shop, [_text(shop)])]) for shop in SHOPS)


def test_the_judge_gives_the_answer_and_its_calibrated_confidence(folder):
    pipeline = Pipeline.from_pretrained(folder / "model")
    said, alone = _ask_all(pipeline), _ask_all(replace(pipeline, judge=None))
    assert [p.answer for p in said] == ["yes", "no", "yes", "no"] != [p.answer for p in alone]
    assert [(p.evidence, p.chain) for p in said] == [(p.evidence, p.chain) for p in alone]
    judge, curve = pipeline.judge(), pipeline.config.reader.calibration.yes_no
    example = parse_unlabelled("", {"question": "Is the bank open?", "context": [["bank", [_text("bank")]]]})
    (yes,) = judge.weigh([judge.case(example, [0])])
    assert curve and said[1].confidence == pytest.approx(calibrated(1 - yes, curve), abs=1e-4)


def test_the_commands_use_it(amgn_command, folder, tmp_path):
    amgn_command("predict", folder / "train.json", "--model", folder / "model", "--out", tmp_path / "out")
    scores = amgn_command("evaluate", tmp_path / "out", folder / "train.json", "--json").stdout
    assert json.loads(scores)["em"] == 1


def test_it_is_loaded_only_for_a_yes_or_no(folder):
    pipeline = Pipeline.from_pretrained(folder / "model")
    assert pipeline("Which shop is open?", [("mill", [_text("mill")])]).source
    assert pipeline.judge.cache_info().currsize == 0


@pytest.mark.parametrize(("content", "message"), [(None, "lacks judge/tokenizer"), ("{}", "is damaged")])
def test_its_files_are_checked_as_the_model_opens(folder, tmp_path, content, message):
    path = shutil.copytree(folder / "model", tmp_path / "model") / "judge/tokenizer.json"
    path.write_text(content) if content else path.unlink()
    with pytest.raises(UserError, match=message):
        Pipeline.from_pretrained(tmp_path / "model")


def test_going_on_keeps_a_judge_that_has_nothing_to_learn_and_can_add_or_drop_one(train, folder, tmp_path):
    def judge(model):
        return {k: v for k, v in load_file(model / "model.safetensors").items() if k.startswith("judge.")}

    spans = tmp_path / "spans.json"
    spans.write_text(json.dumps([r for r in samples.records() if r["answer"] not in ("yes", "no")][:2]))

    def go_on(start, out, *settings, **options):
        return train(
            "--init", start, "--train", spans, "--out", tmp_path / out, *_settings(*settings), **options
        )

    go_on(folder / "model", "kept")
    torch.testing.assert_close(judge(tmp_path / "kept"), judge(folder / "model"), rtol=0, atol=0)
    go_on(folder / "model", "dropped", "judge=null")
    assert not judge(tmp_path / "dropped") and Pipeline.from_pretrained(tmp_path / "dropped").judge is None
    go_on(folder / "model", "dropped", fails="holds a different run (judge.encoder is None there")
    assert "the judge stays untrained" in go_on(tmp_path / "dropped", "added", *JUDGE).stderr
    assert judge(tmp_path / "added").keys() == judge(folder / "model").keys()


@pytest.mark.parametrize(
    ("question", "each"),
    [
        ("Are Ulm and Bonn both towns?", "Is {} towns?"),
        ("Do both Ulm and Bonn have a river?", "Does {} have a river?"),
        ("Did Ada see both Ulm and Bonn?", "Did Ada see {}?"),
        ("Are Ulm and Bonn both on the same river?", None),
        ("Are Ulm and Bonn both near each other?", None),
        ("Are Ulm and Bonn twins?", None),
        ("Is Ulm both older and larger than Bonn?", None),
        ("Are Ulm and Pisa both towns?", None),
    ],
)
def test_only_what_both_must_be_is_asked_of_each(question, each):
    example = parse_unlabelled("", {"question": question, "context": [["Bonn", ["A."]], ["Ulm", ["B."]]]})
    expected = [(each.format("Ulm"), [1]), (each.format("Bonn"), [0])] if each else [(question, [0, 1])]
    assert conjuncts(example, [0, 1]) == expected


def test_both_is_yes_only_if_each_is(folder):
    context = [[shop, [_text(shop)]] for shop in SHOPS]
    asked = [
        (parse_unlabelled("", {"question": f"Are both the {a} and the {b} open?", "context": context}), cited)
        for a, b, cited in [("mill", "bank", [0, 1]), ("mill", "pool", [0, 2]), ("bank", "pool", [1, 2])]
    ]
    assert [yes > 0.5 for yes in Pipeline.from_pretrained(folder / "model").judge().rule(asked, Rules())] == [
        False,
        True,
        False,
    ]


def test_an_inference_models_own_labels_say_which_way_is_yes():
    config, tokenizer = EncoderConfig(encoder=SCRATCH), samples.tokenizer().backend_tokenizer
    architecture = load_architecture(config)
    architecture.id2label = dict(enumerate(["ENTAILMENT", "NEUTRAL", "CONTRADICTION"]))
    judge = Judge(config, architecture, pretrained=False).eval()
    judge.tokenizer = tokenizer
    judge.classifier.classifier.bias.data = torch.tensor([20.0, 40, 0])
    assert judge.weigh([judge.case(samples.examples()[0], [0])])[0] > 0.99


@given(context=samples.messy_context, max_length=st.integers(32, 96))
def test_the_question_can_follow_its_paragraphs(context, max_length):
    example = parse_unlabelled("", {"question": "Is Rome old?", "context": context})
    usual, turned = (
        PairEncoder(samples.tokenizer().backend_tokenizer, max_length, question_last=last)(
            example.question, example.paragraphs
        )
        for last in (False, True)
    )
    assert turned.question.start > turned.paragraphs[-1].stop and len(turned.ids) == len(usual.ids)
    for one, other in zip(
        [usual.question, *usual.paragraphs], [turned.question, *turned.paragraphs], strict=True
    ):
        assert [usual.ids[i] for i in one] == [turned.ids[i] for i in other]


def test_the_reader_gets_a_sample_of_yes_and_no_and_a_repeated_file_is_ranked_once(tmp_path):
    recipe = load_recipe("tiny", ["reader_yes_no=50", f"cache_dir={tmp_path}"])
    sources = [samples.TRAIN, str(_boolq(tmp_path / "boolq.json", range(100))), samples.TRAIN]
    questions, selector, ranked = Questions(sources, None, unique_ids=False), samples.selector(recipe), []
    select = selector.select
    selector.select = lambda examples, rules: ranked.extend(examples) or select(examples, rules)
    preparation = Preparation(questions, recipe)
    chosen = choose_paragraphs(lambda: selector, preparation, recipe, "key", Ranks(samples.CPU))
    kept = [example.labels.answer for example, reads in zip(questions, chosen, strict=True) if reads]
    spans = [e.labels.answer for e in samples.examples() if e.labels.answer not in ("yes", "no")]
    assert [answer for answer in kept if answer not in ("yes", "no")] == 2 * spans
    assert len(kept) - 2 * len(spans) == pytest.approx(50, abs=20)
    assert len(spans) <= len(ranked) == len(set(ranked))
