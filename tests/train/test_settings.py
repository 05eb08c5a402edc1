import sys
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amgn.errors import UserError
from amgn.saving.locate import STARTER
from amgn_train.data.batches import BatchOrder, accumulation_steps, epoch_batches, micro_batches
from amgn_train.hardware import for_device
from amgn_train.optimizers import BertAdam, build_optimizer, optimizer_class, rate_factor
from amgn_train.recipe_loading import load_recipe
from tests import samples


def test_the_papers_recipes():
    paper, plus = load_recipe("paper"), load_recipe("paper-plus")
    schedule = paper.reader_training
    assert (paper.selector.top_k, paper.reader.hops, schedule.epochs, schedule.batch_size) == (3, 2, 8, 32)
    assert (schedule.learning_rate, paper.optimizer, paper.graph.max_nodes) == (2e-5, "bertadam", 110)
    assert paper.selector.encoder == paper.reader.encoder == "FacebookAI/roberta-large"
    assert plus == load_recipe("paper", ["graph.plus=true"]) != paper
    assert (
        load_recipe("paper-fast") == load_recipe("paper", ["reader.heads=mlp", "batch_scale=auto"]) != paper
    )


def test_a_recipe_file_extends_a_packaged_one(tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "small"\r\n[reader]\r\nhops = 1\r\n', encoding="utf-8-sig")
    assert load_recipe(str(tmp_path / "mine.toml")) == load_recipe("small", ["reader.hops=1"])


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("reader.hop=1", "reader.hop: no such setting"),
        ("zero_stage=4", "zero_stage"),
        ("precision=fp8", "precision"),
        ("reader.update_order=ee,pp", "update_order names 'pp', and graph.groups has ee, es, ss"),
        ("graph.max_entities=500", "at most 512"),
        ("graph.mentions=bert", "graph.mentions"),
        ("reader_training.learning_rate=nan", "finite"),
        ("reader=1", "reader"),
        ("hops", "KEY=VALUE"),
        ("reader.hops=1000000000", "less than or equal to 16"),
        ("reader.node_dim=100000", "less than or equal to 2048"),
        ("selector.adapter_rank=100000", "less than or equal to 1000"),
        ("reader.max_length=1000000000", "less than or equal to 32768"),
        pytest.param("seed=" + "9" * 5000, "seed", id="a long number"),
        pytest.param("a." * 5000 + "b=1", "KEY=VALUE", id="a deep key"),
    ],
)
def test_an_unknown_or_impossible_setting_is_refused(setting, cause):
    with pytest.raises(UserError, match=cause):
        load_recipe("paper", [setting])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = " + "[" * 20_000, "100 levels"),
        ("a." * 500 + "b = 1", "100 levels"),
        ("a." * 40_000 + "b = 1", "1,000 dots"),
        ("seed = " + "9" * 5000, "not a valid TOML"),
        ("#" * 100_001, "100,000 bytes"),
    ],
    ids=["arrays", "tables", "dots", "number", "size"],
)
def test_a_recipe_file_is_limited(tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(UserError, match=cause):
        load_recipe(str(tmp_path / "mine.toml"))


def test_a_reused_selectors_settings_take_effect_or_are_refused(tmp_path):
    reuse, theirs = (
        f"selector_from={STARTER}",
        load_recipe("starter", ["selector.revision=233902d25c440f23af6f7d6e94d2946bac0bee0a"]).selector,
    )
    assert load_recipe("tiny", [reuse]).selector == theirs
    assert load_recipe("tiny", [reuse, "selector.kind=two-hop"]).selector == theirs
    adjusted = load_recipe("tiny", [reuse, "selector.top_k=5", "selector.coverage=0.5"]).selector
    assert adjusted == theirs.model_copy(update={"top_k": 5, "coverage": 0.5})
    assert load_recipe("starter-wide", [reuse]).selector.top_k == 5
    for setting in ("selector.encoder=scratch", "selector_training.epochs=3", "negatives=2"):
        (tmp_path / "mine.toml").write_text('extends = "tiny"\n{} = "{}"'.format(*setting.split("=")))
        for name, settings in (("tiny", [reuse, setting]), (str(tmp_path / "mine.toml"), [reuse])):
            with pytest.raises(UserError, match=f"{setting.partition('=')[0]} cannot take effect"):
                load_recipe(name, settings)


def test_no_other_setting_is_dropped_in_silence(capsys):
    assert load_recipe("paper", ["dev=mine.json"], train=["a", "b"]).dev == "mine.json"
    assert load_recipe("paper", train=["a"]).dev is None and not capsys.readouterr().err
    load_recipe(
        "tiny", ["seed=1", "seed=2", "selector.coverage=0.5", "reader.kind=cogqa", "graph.plus=false"]
    )
    notes = capsys.readouterr().err
    assert all(note in notes for note in ("seed twice", "coverage has no effect", "plus has no effect"))


@pytest.mark.parametrize("installed", [None, types.ModuleType("apex")], ids=["missing", "the web toolkit"])
def test_apex_must_be_nvidias(monkeypatch, installed):
    monkeypatch.setitem(sys.modules, "apex", installed)
    with pytest.raises(UserError, match="NVIDIA's apex"):
        optimizer_class(load_recipe("tiny", ["optimizer=apex"]), samples.CPU)


def test_apex_without_its_cuda_extensions_is_refused_at_once(monkeypatch):
    def fused_adam(_):
        raise RuntimeError("apex.optimizers.FusedAdam requires cuda extensions")

    monkeypatch.setitem(sys.modules, "apex.optimizers", types.SimpleNamespace(FusedAdam=fused_adam))
    with pytest.raises(UserError, match="built with its CUDA extensions"):
        optimizer_class(load_recipe("tiny", ["optimizer=apex"]), torch.device("cuda"))


def test_init_takes_the_models_settings_and_needs_no_recipe():
    recipe = load_recipe(None, {"reader_training.epochs": 2}, init="@starter")
    assert recipe.init == STARTER and recipe.reader_training.epochs == 2
    assert load_recipe("starter-wide", init="@fast").selector.top_k == 5
    with pytest.raises(UserError, match=r"selector.encoder cannot change"):
        load_recipe("paper", init="@starter")
    with pytest.raises(UserError, match="pass --recipe"):
        load_recipe(None)


@pytest.mark.parametrize(
    ("features", "precision"), [({"avx2": True}, "fp32"), ({"avx512_bf16": True}, "bf16")]
)
def test_the_starter_trains_in_bf16_only_where_the_processor_has_it(monkeypatch, features, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    recipe = for_device(load_recipe("starter"), samples.CPU)
    assert recipe.precision == precision


def test_bertadam_has_no_bias_correction():
    weight = torch.nn.Parameter(torch.randn(5, 3))
    optimizer = BertAdam([{"params": [weight], "lr": 0.1, "weight_decay": 0.01}])
    expected, mean, square = weight.detach().clone(), 0, 0
    for _ in range(4):
        weight.grad = torch.randn(5, 3)
        mean, square = 0.9 * mean + 0.1 * weight.grad, 0.999 * square + 0.001 * weight.grad**2
        expected -= 0.1 * (mean / (square.sqrt() + 1e-6) + 0.01 * expected)
        optimizer.step()
    torch.testing.assert_close(weight.detach(), expected)


def test_rates_and_decay_by_kind_of_parameter():
    recipe = load_recipe("tiny", ["reader_training.head_learning_rate=0.5"])
    reader = samples.reader(recipe)
    groups = build_optimizer(reader, recipe, recipe.reader_training, samples.CPU).param_groups
    found = {p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    for name, parameter in reader.named_parameters():
        decay = 0 if "bias" in name or "LayerNorm" in name else 0.01
        assert found[parameter] == (2e-3 if name.startswith("encoder.") else 0.5, decay), name


def test_the_rate_warms_up_and_decays():
    assert [rate_factor(step, 6, 1 / 3) for step in range(6)] == [0.5, 1, 1, 0.75, 0.5, 0.25]


@given(count=st.integers(1, 300), size=st.integers(1, 33), micro=st.integers(1, 9), ranks=st.integers(1, 9))
def test_every_example_is_taken_once_on_any_number_of_ranks(count, size, micro, ranks):
    lengths = np.random.default_rng(count).integers(10, 512, count)
    parts, seen = accumulation_steps(size, micro, ranks), []
    batches = epoch_batches(lengths, size, seed=0, epoch=0)
    assert len(batches) == -(-count // size)
    for batch in batches:
        for rank in range(ranks):
            pieces = micro_batches(batch, rank, ranks, parts)
            assert len(pieces) == parts and max(map(len, pieces)) <= micro
            seen += np.concatenate(pieces).tolist()
    assert sorted(seen) == list(range(count))


@given(count=st.integers(1, 200), size=st.integers(1, 5), start=st.integers(0, 300), more=st.integers(0, 300))
def test_a_run_can_start_at_any_step_without_making_the_earlier_epochs(count, size, start, more):
    lengths = np.random.default_rng(count).integers(10, 512, count)
    epochs = range((start + more) * size // count + 1)
    whole = [batch.tolist() for epoch in epochs for batch in epoch_batches(lengths, size, 7, epoch)]
    order = BatchOrder(lengths, size, 7)
    assert [batch.tolist() for batch in order.between(start, start + more)] == whole[start : start + more]
    assert order.examples_before(start) == sum(map(len, whole[:start]))


def test_batches_are_grouped_by_length_and_differ_by_epoch():
    lengths = np.random.default_rng(0).integers(100, 512, 4000)
    first, second = (epoch_batches(lengths, 32, seed=0, epoch=epoch) for epoch in (0, 1))
    assert sum(len(batch) * lengths[batch].max() for batch in first) < 1.05 * lengths.sum()
    assert not np.array_equal(np.concatenate(first), np.concatenate(second))
