import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from amgn import Pipeline
from amgn.errors import UserError
from amgn.features.batch import collate
from amgn.saving import checkpoint
from amgn_train import trainer
from amgn_train.recipe_loading import load_recipe
from tests import samples

pytestmark = pytest.mark.xdist_group("adapters")


@pytest.fixture(scope="module")
def adapted(train, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapted")
    samples.save_encoder(root / "encoder")
    settings = ["selector.kind=two-hop", "checkpoint_steps=2"]
    for part in ("selector", "reader"):
        settings += [f"{part}.encoder={root / 'encoder'}", f"{part}.adapter_rank=2"]

    def run(out, *more, **options):
        train("--out", root / out, *(x for s in [*settings, *more] for x in ("--set", s)), **options)
        return root / out

    return run, run("model"), settings


def test_only_what_was_learnt_is_saved_and_merging_keeps_the_logits(adapted):
    _, model, settings = adapted
    weights = load_file(model / "model.safetensors")
    assert not any("embeddings" in name or "base_layer" in name for name in weights)
    learnt = [value.any() for name, value in weights.items() if "lora_B" in name]
    assert len(learnt) == 24 and all(learnt)
    recipe = load_recipe("tiny", settings)
    unmerged, batch = samples.reader(recipe).eval(), collate(samples.features(), recipe.graph, samples.CPU)
    checkpoint.load_weights(unmerged, model / "model.safetensors", "reader.")
    merged = Pipeline.from_pretrained(model, "cpu", "fp32").reader
    assert not any("lora" in name for name in merged.state_dict())
    torch.testing.assert_close(merged(batch), unmerged(batch), rtol=1e-4, atol=1e-4)


def test_resuming_recomputing_and_sharing_the_selector_change_nothing(adapted, monkeypatch):
    run, model, _ = adapted
    step = trainer.Trainer.step

    def stopping(self, number, *args, **kwargs):
        if number == 3:
            raise OSError("the disk is full")
        return step(self, number, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "step", stopping)
        run("resumed", fails="the disk is full")
    for out in (run("resumed", "gradient_checkpointing=true"), run("shared", f"selector_from={model}")):
        found, expected = (load_file(folder / "model.safetensors") for folder in (out, model))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_adapters_refuse_other_weights_beneath_them(adapted, tmp_path):
    _, model, _ = adapted
    encoder = shutil.copytree(model.parent / "encoder", tmp_path / "encoder")
    weights = load_file(encoder / "model.safetensors")
    weights["embeddings.word_embeddings.weight"][5, 0] += 1e-3
    save_file(weights, encoder / "model.safetensors")
    config = shutil.copytree(model, tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace(str(model.parent), str(tmp_path)))
    with pytest.raises(UserError, match="not those that the model was trained on"):
        Pipeline.from_pretrained(tmp_path / "model")


def test_a_model_keeps_the_revision_that_it_was_trained_on_when_the_hub_moves_on(
    train, tmp_path, monkeypatch
):
    first, second = (tmp_path / "hub" / (digit * 40) for digit in "12")
    newest = [first]
    for folder in (first, second):
        samples.save_encoder(folder)
    save_file(
        {k: v + 1 for k, v in load_file(first / "model.safetensors").items()}, second / "model.safetensors"
    )

    def download(name, revision, allow_patterns, dry_run=False):
        return [] if dry_run else str(tmp_path / "hub" / revision if revision else newest[0])

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    settings = "reader.encoder=owner/encoder", "reader.adapter_rank=2", "reader_training.max_steps=1"
    command = "--out", tmp_path / "model", *(part for setting in settings for part in ("--set", setting))
    train(*command)
    newest[0] = second
    assert Pipeline.from_pretrained(tmp_path / "model").config.reader.revision == first.name
    assert "already finished" in train(*command).stderr
    config = tmp_path / "model/config.json"
    config.write_text(config.read_text().replace(f'"{first.name}"', "null"))
    with pytest.raises(UserError, match="not those that the model was trained on"):
        Pipeline.from_pretrained(tmp_path / "model")
    newest[0] = first
    Pipeline.from_pretrained(tmp_path / "model")
