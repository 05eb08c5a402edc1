"""Loading a model runs nothing that it names, and refuses a missing or damaged part by name."""

import json
import pickle
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest
import spacy
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto.configuration_auto import model_type_to_module_name

from amgn import Pipeline
from amgn.errors import UserError
from amgn.nn import encoder
from amgn.saving import checkpoint
from amgn.saving.locate import model_files
from amgn.text.mentions import MentionFinder
from amgn.utils import pretrained
from amgn_train.recipe_loading import load_recipe
from tests import samples


@pytest.fixture(autouse=True)
def _tripwires(monkeypatch):
    for owner, name in (("builtins", "input"), (torch, "load"), (pickle, "load"), (socket.socket, "connect")):
        target = (f"{owner}.{name}",) if isinstance(owner, str) else (owner, name)
        monkeypatch.setattr(*target, lambda *_, name=name, **__: pytest.fail(f"{name} was called"))


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "saved/format-1/model", tmp_path / "model")


@pytest.fixture
def base(tmp_path):
    """A folder that serves both as an encoder and as a tagger."""
    architecture = encoder.load_architecture(load_recipe("tiny").reader)
    for part in (transformers.BertForTokenClassification(architecture), samples.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_as_encoder(folder):
    config = load_recipe("tiny", [f"reader.encoder={folder}"]).reader
    encoder.load_tokenizer(config.encoder)
    return encoder.build_reader(config, encoder.load_architecture(config), pretrained=True)


BASE_LOADERS = [load_as_encoder, lambda folder: MentionFinder(f"hf:{folder}")]
CODE = {"AutoConfig": "mine.Config", "AutoModel": "mine.Model", "AutoTokenizer": [None, "mine.Tokenizer"]}


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config.json", {"auto_map": CODE}, "auto_map"),
        ("config.json", {"auto_map": CODE, "model_type": "mine"}, "auto_map"),
        ("tokenizer_config.json", {"auto_map": CODE}, "auto_map"),
        ("tokenizer_config.json", {"tokenizer_class": "AutoModel"}, "not a tokenizer"),
        ("config.json", {"custom_pipelines": {"ner": {"impl": "mine.Pipeline"}}}, "custom_pipelines"),
        ("config.json", {"attn_implementation": "owner/kernel"}, "attn_implementation"),
        ("config.json", {"_attn_implementation": "flash_attention_2"}, "attn_implementation"),
        ("config.json", {"per_layer_config": {"0": {"attn_implementation": "a/b"}}}, "attn_implementation"),
        ("config.json", {"quantization_config": {"quant_method": "mxfp4"}}, "quantization_config"),
        ("config.json", {"transformers_weights": "adapter_model.bin"}, "transformers_weights"),
        ("config.json", {"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ("config.json", {"model_type": "yoso"}, "no text encoder"),
        ("config.json", {"model_type": "timm_backbone"}, "no text encoder"),
        ("config.json", {"num_hidden_layers": 10**9}, "limit of 2,000"),
        ("config.json", {"num_labels": 10**9}, "limit of 2,000"),
        ("config.json", {"num_hidden_layers": 1000}, "2,000 tensors"),
        ("config.json", {"vocab_size": 10**10}, "2,000,000,000 parameters"),
        ("config.json", {"vocab_size": 10}, "tokenizer.json has|does not fit"),
        ("config.json", {"hidden_size": "wide"}, "hidden_size"),
        ("config.json", {"num_attention_heads": 0}, "cannot load the encoder"),
    ],
)
def test_what_an_encoders_files_may_not_ask_for(saved, base, file, changes, cause):
    for folder in (saved / "reader", base):
        (folder / "mine.py").write_text("raise SystemExit('the code ran')")
        edit(folder / file, **changes)
    for load, folder in ((Pipeline.from_pretrained, saved), *((load, base) for load in BASE_LOADERS)):
        with pytest.raises(UserError, match=cause):
            load(folder)


@pytest.mark.parametrize("load", BASE_LOADERS, ids=["encoder", "tagger"])
def test_weights_come_only_from_whole_safetensors(base, load):
    edit(base / "config.json", attn_implementation="sdpa")
    edit(base / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    assert load(base)
    weights = load_file(base / "model.safetensors")
    (base / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match=r"adapter_config\.json"):
        load(base)
    (base / "adapter_config.json").unlink()

    save_file({name: value for name, value in weights.items() if ".1." not in name}, base / "part")
    (base / "part").replace(base / "model.safetensors")
    with pytest.raises(UserError, match="lacks 16 weights"):
        load(base)

    (base / "model.safetensors").unlink()
    torch.save(weights, base / "pytorch_model.bin")
    with pytest.raises(UserError, match="never unpickles"):
        load(base)
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "pytorch_model.bin")}
    (base / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="never unpickles"):
        load(base)


def test_an_encoder_with_no_vocabulary_is_refused(base):
    (base / "tokenizer.json").unlink()
    edit(base / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    with pytest.raises(UserError, match=r"tokenizer\.json is missing"):
        load_as_encoder(base)


def test_no_family_that_we_run_fetches_a_kernel():
    def fetches(family):
        folder = Path(transformers.__file__).parent / "models" / model_type_to_module_name(family)
        return any(
            re.search(r"(get|lazy_load)_kernel\(", p.read_text()) for p in folder.glob("modeling_*.py")
        )

    assert fetches("yoso") and not list(filter(fetches, pretrained.FAMILIES))


def test_only_a_spacy_pipeline_is_imported(tmp_path, monkeypatch):
    for name, points in (("stranger", ""), ("en_mine", "[spacy_models]\nen_mine = en_mine")):
        (tmp_path / f"{name}.py").write_text("def load(**_):\n    raise ValueError('it was imported')")
        (info := tmp_path / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1")
        (info / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="it was imported"):
        MentionFinder("spacy:en_mine")
    with pytest.raises(UserError, match="neither an installed spaCy pipeline"):
        MentionFinder("spacy:stranger")

    nlp = spacy.blank("en")
    nlp.add_pipe("ner")
    nlp.initialize()
    nlp.to_disk(tmp_path / "folder")
    assert MentionFinder(f"spacy:{tmp_path}/folder")(["In Oslo."], ["Oslo"]) == [[(3, 7)]]
    callback = {"@callbacks": "spacy.copy_from_base_model.v1", "vocab": "stranger"}
    for changes in ({"components": {"ner": {"source": "stranger"}}}, {"nlp": {"after_creation": callback}}):
        config = nlp.config.copy()
        for section, values in changes.items():
            config[section].update(values)
        config.to_disk(tmp_path / "folder/config.cfg")
        with pytest.raises(UserError, match="may load other code"):
            MentionFinder(f"spacy:{tmp_path}/folder")
    assert "stranger" not in sys.modules


@pytest.mark.parametrize("name", model_files(["selector", "reader"]))
@pytest.mark.parametrize("damage", ["missing", "cut", "nested"])
def test_a_missing_or_damaged_part_is_named(saved, name, damage):
    path = saved / name
    content = path.read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes(content[: len(content) // 2] if damage == "cut" else b'{"a":' + b"[" * 40_000)
    with pytest.raises(UserError, match=".*".join(map(re.escape, name.split("/")))):
        Pipeline.from_pretrained(saved)


def test_checksums_notice_damage_that_leaves_a_file_readable(train, tmp_path):
    train("--out", model := tmp_path / "model")
    tokenizer, weights = model / "selector/tokenizer.json", model / "model.safetensors"
    tokenizer.write_bytes(tokenizer.read_bytes().replace(b"\n", b"\r\n"))
    checkpoint.load_config(model)
    tokenizer.write_bytes(tokenizer.read_bytes().replace(b'"[SEP]"', b'"[SEQ]"'))
    with pytest.raises(UserError, match=r"selector/tokenizer\.json is damaged"):
        checkpoint.load_config(model)
    content = weights.read_bytes()
    weights.write_bytes(content[:-9000] + bytes(4096) + content[-9000 + 4096 :])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged: its checksum"):
        checkpoint.load_config(model)


@pytest.mark.parametrize(
    ("change", "cause"), [({"hops": 10**9}, r"reader\.hops"), ({"max_length": 9000}, "reads at most")]
)
def test_a_models_own_settings_are_limited(saved, change, cause):
    edit(saved / "config.json", reader=json.loads((saved / "config.json").read_text())["reader"] | change)
    with pytest.raises(UserError, match=cause):
        Pipeline.from_pretrained(saved)
