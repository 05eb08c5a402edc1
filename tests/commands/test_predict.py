import json
import os
import shutil
import subprocess
import sys

import pytest

from amgn import Pipeline
from amgn.commands import predict as predict_file
from amgn.data import journal
from amgn.data.files import read
from amgn.readers import READERS
from amgn.text.words import is_blank
from amgn_kernels.ops.hop import cpp
from bench.quality import scores as quality
from tests import samples

pytestmark = pytest.mark.xdist_group("model")


@pytest.fixture
def predict(amgn_command, model, tmp_path):
    def predict(records, *options, folder=model, fails=None):
        (tmp_path / "in.json").write_text(json.dumps(records))
        out = tmp_path / "out.json"
        amgn_command("predict", tmp_path / "in.json", "--out", out, "--model", folder, *options, fails=fails)
        return json.loads(out.read_text()) if out.exists() else None

    return predict


def test_train_predict_evaluate_learns_the_training_questions(predict, amgn_command, tmp_path):
    assert set(predict(samples.records())) == {"answer", "sp"}
    scores = json.loads(amgn_command("evaluate", tmp_path / "out.json", samples.TRAIN, "--json").stdout)
    assert scores["f1"] > 0.6 and scores["sp_f1"] > 0.6
    table = amgn_command("evaluate", tmp_path / "out.json", samples.TRAIN).stdout
    assert f"{100 * scores['joint_f1']:.2f}" in table and "comparison" in table


def test_labels_batches_and_order_do_not_change_predictions(predict):
    records = samples.records()
    expected = predict(records)
    assert (
        predict([{k: r[k] for k in ("_id", "question", "context")} for r in records[::-1]], "--batch-size", 1)
        == expected
    )
    assert (
        predict([r | {"answer": 5, "supporting_facts": "?", "context": r["context"][::-1]} for r in records])
        == expected
    )
    assert list(predict(records, "--limit", 2)["answer"]) == ["train-1", "train-2"]


def test_the_python_api_agrees_with_the_command(predict, model):
    record = samples.records()[0]
    prediction, expected = (
        Pipeline.from_pretrained(model)(record["question"], record["context"]),
        predict([record]),
    )
    assert prediction.answer == expected["answer"]["train-1"] and len(prediction.paragraphs) == 3
    assert list(map(list, prediction.supporting_facts)) == expected["sp"]["train-1"]


def test_a_failure_keeps_the_earlier_output(predict, tmp_path):
    before = predict(samples.records())
    assert predict([*samples.records(), {"question": "q"}], fails="record 14") == before
    assert predict(samples.records(), folder=tmp_path / "nothing", fails="not a finished model") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.json", "out.json"]


def test_it_never_overwrites_a_file_that_is_not_predictions(amgn_command, model, tmp_path):
    data = shutil.copy(samples.TRAIN, tmp_path)
    amgn_command("predict", data, "--out", data, "--model", model, fails="not a prediction file")
    assert samples.records(data) == samples.records()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", "junk", "damaged"),
        ("config.json", '{"format_version": 99}', "Upgrade amgn"),
        ("config.json", "{}", "not an amgn model"),
        ("reader/config.json", "{", "cannot load the encoder"),
    ],
)
def test_a_damaged_model_is_named(predict, model, tmp_path, name, content, cause):
    (shutil.copytree(model, tmp_path / "copy") / name).write_text(content)
    assert predict(samples.records(), folder=tmp_path / "copy", fails=cause) is None


def test_evaluate_refuses_the_wrong_files_and_prints_users_text_as_text(predict, amgn_command, tmp_path):
    records = [record | {"type": "\x1b[2J[red]"} for record in samples.records()]
    predict(records, "--limit", 3)
    result = amgn_command("evaluate", tmp_path / "out.json", tmp_path / "in.json")
    assert "\\x1b[2J[red]" in result.stdout and "10 of 13 questions lack a prediction" in result.stderr
    amgn_command("evaluate", samples.TRAIN, tmp_path / "out.json", fails="must be a prediction file")
    amgn_command("evaluate", tmp_path / "out.json", samples.DEV, fails="no id in")
    amgn_command("evaluate", tmp_path / "absent.json", samples.DEV, fails="No such file")


@pytest.mark.parametrize("kind", READERS)
def test_every_odd_real_question_trains_and_predicts(real_data, train, predict, tmp_path, kind):
    ids = {id for group in json.loads((real_data / "oddities.json").read_text()).values() for id in group}
    records = [
        r for name in ("train_2251", "dev_1000") for r in samples.records(real_data / f"hotpot_{name}.json")
    ]
    odd = [record for record in records if record["_id"] in ids]
    assert len(odd) == len(ids)
    # Some are dev questions. This model only shows that nothing breaks: it is never scored or kept.
    (tmp_path / "odd.json").write_text(json.dumps(odd))
    once = ["--set", "selector_training.epochs=1", "--set", "reader_training.max_steps=10"]
    train("--train", tmp_path / "odd.json", "--out", tmp_path / "odd", "--set", f"reader.kind={kind}", *once)
    found = predict(odd, folder=tmp_path / "odd")
    for record in odd:
        real = [
            [title, i]
            for title, texts in record["context"]
            for i, text in enumerate(texts)
            if not is_blank(text)
        ]
        cited = found["sp"][record["_id"]]
        assert found["answer"][record["_id"]] and cited and all(fact in real for fact in cited)


def test_doctor_passes_a_right_backend_and_fails_a_wrong_one(amgn_command, monkeypatch):
    from typer.testing import CliRunner

    from amgn.cli import app
    from amgn_kernels import doctor

    monkeypatch.setattr(doctor, "BACKENDS", ("cuda", "cpp"))  # The interpreter is slow at the paper's shape.
    assert "cpp        ok" in amgn_command("doctor").stdout
    right = cpp.hop_backward
    monkeypatch.setattr(cpp, "hop_backward", lambda grad, *args: right(grad * 1.01, *args))
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 1 and "cpp        FAILED" in result.stdout


def test_help_and_evaluate_do_not_load_torch():
    code = "import sys, amgn.cli, amgn.data.metrics, amgn.data.gold, amgn_train.cli\n"
    code += "print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_stopped_run_keeps_its_work_but_never_stale_answers(predict, model, tmp_path, monkeypatch):
    records, answer, seen = samples.records(), Pipeline.predict, []
    changed = [records[0] | {"context": [["Other", ["Only this."]]]}, *records[1:]]
    expected = predict(changed)
    (tmp_path / "out.json").unlink()

    def stop_once(self, examples, *more, **options):
        seen.append([example.id for example in examples])
        if len(seen) == 2:
            raise KeyboardInterrupt
        return answer(self, examples, *more, **options)

    monkeypatch.setattr(Pipeline, "predict", stop_once)
    assert predict(records, "--batch-size", 1, fails="stopped after 8 questions") is None
    journal = (tmp_path / "out.json.unfinished").read_bytes()
    assert predict(changed) == expected and seen[2] == ["train-1", *seen[1]]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.json", "out.json"]

    (tmp_path / "out.json.unfinished").write_bytes(journal)
    other = shutil.copytree(model, tmp_path / "other") / "config.json"
    other.write_text(other.read_text().replace('"top_k": 3', '"top_k": 2'))
    predict(records, folder=other.parent)
    assert len(seen[3]) == len(records)


@pytest.fixture
def stopped(predict, tmp_path, monkeypatch):
    """The journal of a run that was stopped after eight questions, and the whole run's predictions."""
    expected, answer = predict(samples.records()), Pipeline.predict
    (tmp_path / "out.json").unlink()

    def stopping(self, examples, *more, **options):
        if examples[0].id != "train-1":
            raise KeyboardInterrupt
        return answer(self, examples, *more, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "predict", stopping)
        predict(samples.records(), "--batch-size", 1, fails="stopped after 8 questions")
    return tmp_path / "out.json.unfinished", expected


def test_other_runs_on_one_output_keep_a_stopped_runs_work(
    stopped, amgn_command, model, tmp_path, monkeypatch
):
    path, expected = stopped
    out, data = tmp_path / "out.json", tmp_path / "in.json"
    options = ["--out", out, "--model", model]
    for other in ([data, "--limit", 1], [data, "--limit", 8], [samples.DEV]):
        assert "still keeps 8 answers" in amgn_command("predict", *other, *options).stderr
    monkeypatch.setattr(journal, "LOCK_SECONDS", 0)
    with journal.hold_journal(out):
        amgn_command("predict", data, *options, fails="another command is predicting")
    assert "resuming: 8 of 13" in amgn_command("predict", data, *options).stderr
    assert json.loads(out.read_text()) == expected and not path.exists()


def test_a_damaged_journal_never_gives_an_answer(stopped, predict):
    path, expected = stopped
    content, entry = path.read_bytes(), json.dumps([expected["answer"]["train-1"]]).encode()[:-1]
    assert entry in content
    path.write_bytes(content[:50] + bytes(4096) + content[4146:])
    assert predict(samples.records(), fails="is damaged") is None
    path.write_bytes(content.replace(entry, entry[:2] + b"#" + entry[3:]))
    assert predict(samples.records()) == expected


def test_a_file_is_parsed_once_unless_it_is_large(predict, monkeypatch):
    parse, parsed = predict_file.parse_unlabelled, []
    monkeypatch.setattr(
        predict_file, "parse_unlabelled", lambda id, r, **k: parsed.append(id) or parse(id, r, **k)
    )
    expected = predict(samples.records())
    assert len(parsed) == 13
    monkeypatch.setattr(predict_file, "_KEPT_CHARS", 2000)
    assert predict(samples.records()) == expected and len(parsed) == 3 * 13


def test_a_private_output_stays_private(predict, tmp_path):
    (tmp_path / "out.json").touch(0o600)
    assert predict(samples.records()) and (tmp_path / "out.json").stat().st_mode & 0o777 == 0o600


def test_a_repeated_option_is_pointed_out(amgn_command, model, tmp_path):
    options = ["--out", tmp_path / "out", "--model", model, "--limit", 1, "--limit", 2]
    assert "--limit is given 2 times" in amgn_command("predict", samples.DEV, *options).stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("helped", [None, [], ["ask"]])
def test_a_full_disk_under_stdout_is_one_line(tmp_path, helped):
    (tmp_path / "out").write_text(json.dumps({"answer": {"train-1": "a"}, "sp": {}}))
    command = [sys.executable, "-m", "amgn", "evaluate", tmp_path / "out", samples.TRAIN, "--json"]
    command = command if helped is None else [*command[:3], *helped, "--help"]
    with open("/dev/full", "w") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (
        result.returncode == 1
        and result.stderr.splitlines()[-1] == "error: [Errno 28] No space left on device"
    )


def test_a_hub_name_is_fetched_but_a_mistyped_folder_is_not(model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"owner/name": model}[name])
    monkeypatch.chdir(tmp_path)
    assert Pipeline.from_pretrained("owner/name").config.reader.encoder == "scratch"
    (tmp_path / "owner").mkdir()
    with pytest.raises(ValueError, match="not a finished model"):
        Pipeline.from_pretrained("owner/name")


@pytest.mark.parametrize("name", ["2wiki_{}.json", "musique_{}.jsonl"])
def test_other_data_sets_train_predict_and_score(real_data, train, amgn_command, tmp_path, name):
    dev, out = tmp_path / "dev.json", tmp_path / "out.json"
    dev.write_text(json.dumps(list(read(real_data / name.format("dev"), lambda _, r: r, limit=6))))
    options = [
        "--train",
        real_data / name.format("train"),
        "--dev",
        dev,
        "--limit",
        8,
        "--out",
        tmp_path / "model",
    ]
    trained = json.loads(
        train(
            *options,
            "--set",
            "selector.kind=two-hop",
            "--set",
            "reader.rules.support_threshold=0",
            "--set",
            "selector.top_k=20",
        ).stdout
    )
    for _ in range(2):  # The second run replaces the first's file.
        amgn_command("predict", dev, "--model", tmp_path / "model", "--out", out)
    assert out.read_text() == (tmp_path / "model/dev_predictions.json").read_text()
    assert ('"evidence"' if "2wiki" in name else '"predicted_support_idxs"') in out.read_text()
    scores = json.loads(amgn_command("evaluate", out, dev, "--json").stdout)
    # This model cites all that it reads, and reads every paragraph.
    assert scores["sp_f1"] == trained["sp_f1"] and scores["sp_recall"] > 0.7 and scores["by_type"]


def test_an_ascii_terminal_gets_escapes(tmp_path):
    (tmp_path / "gold").write_text(json.dumps({"answer": "a", "supporting_facts": [], "type": "pont \u00e9"}))
    (tmp_path / "out").write_text(json.dumps({"answer": {"0": "a"}, "sp": {"0": []}}))
    command = [sys.executable, "-m", "amgn", "evaluate", tmp_path / "out", tmp_path / "gold"]
    assert b"pont \\xe9" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_the_quality_report_agrees_with_evaluate(predict, amgn_command, model, train, tmp_path, capsys):
    other, scores = tmp_path / "other", []
    train("--out", other, "--set", f"selector_from={model}", "--set", "reader_training.epochs=1")
    for folder in (model, other):
        predict(samples.records(), folder=folder)
        printed = amgn_command("evaluate", tmp_path / "out.json", samples.TRAIN, "--json").stdout
        scores.append(100 * json.loads(printed)["joint_f1"])
    quality.main([samples.TRAIN, str(model), str(other)])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "  joint F1" in line]
    assert [row[2] for row in rows] == [f"{score:.1f}" for score in scores]
    gap, low, high = (float(figure.strip("[,]")) for figure in rows[1][-3:])
    assert gap == pytest.approx(scores[1] - scores[0], abs=0.06) and low < gap < high < 0
    quality.main([samples.TRAIN, str(model), "--pooled"])
    assert "among the candidates 100.0" in capsys.readouterr().out


def test_a_record_with_no_paragraph_is_counted_and_the_others_are_answered(amgn_command, model, tmp_path):
    source, out = samples.INPUTS / "records/empty-context.json", tmp_path / "out.json"
    said = amgn_command("predict", source, "--out", out, "--model", model).stderr
    found = json.loads(out.read_text())
    assert "1 questions had no paragraph to read, such as 'b'" in said
    assert (
        found["answer"]["a"] == found["answer"]["c"] != found["answer"]["b"] == "" and found["sp"]["b"] == []
    )
    amgn_command("evaluate", out, source)
