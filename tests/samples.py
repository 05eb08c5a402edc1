"""Small inputs and models that several test modules use."""

import json
from collections import Counter
from functools import cache
from importlib.resources import files
from pathlib import Path
from string import ascii_lowercase

import torch
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModel, BertForTokenClassification, BertModel, BertTokenizer

from amgn.data.records import parse_labelled
from amgn.features.featurize import Featurizer
from amgn.nn.encoder import load_architecture
from amgn.nn.scratch import scratch_tokenizer
from amgn.readers import reader_type
from amgn.selectors import SELECTORS
from amgn_train.recipe_loading import load_recipe

TRAIN, DEV = (str(files("amgn") / f"sample/{name}.json") for name in ("train", "dev"))
INPUTS = Path(__file__).parent / "inputs"
NOTES = str(files("amgn") / "sample/notes")
CPU = torch.device("cpu")
# Every built-in relation and kind of node, in three planes, with a group that is updated twice.
WIDE_SCHEMA = [
    "graph.groups.order=earlier,later,smaller,larger",
    "graph.groups.up=in_paragraph,names_title,title_entity",
    "graph.groups.top=other_paragraph,question_paragraph,in_question",
    "reader.update_order=order,ee,es,ss,es,up,top",
    "reader.flow_back=true",
]


def records(path=TRAIN):
    with open(path) as file:
        return json.load(file)


def examples(path=TRAIN):
    return [parse_labelled(record["_id"], record) for record in records(path)]


def columnar(record):
    titles, sentences = zip(*record["context"], strict=True)
    fact_titles, indices = zip(*record["supporting_facts"], strict=True)
    return {
        **{key: record[key] for key in ("question", "answer", "type")},
        "id": record["_id"],
        "context": {"title": list(titles), "sentences": list(sentences)},
        "supporting_facts": {"title": list(fact_titles), "sent_id": list(indices)},
    }


@cache
def tokenizer():
    return scratch_tokenizer(
        text for e in examples() for text in (e.question, *(p.layout()[0] for p in e.paragraphs))
    )


@cache
def featurizer(*settings):
    recipe = load_recipe("tiny", settings)
    return Featurizer(tokenizer().backend_tokenizer, recipe.reader.max_length, recipe.graph)


def features(*settings):
    return [
        featurizer(*settings)(e, (e.gold() + e.distractors())[: 2 + i % 3]) for i, e in enumerate(examples())
    ]


def reader(recipe):
    return _component(reader_type(recipe.reader.kind), recipe.reader, recipe.graph)


def selector(recipe):
    return _component(SELECTORS[recipe.selector.kind], recipe.selector)


def _component(kind, config, *more):
    torch.manual_seed(0)
    component = kind(config, *more, load_architecture(config), pretrained=False)
    component.tokenizer = tokenizer().backend_tokenizer
    return component


def save_encoder(folder, seed=0):
    """A random encoder that stands in for a pretrained one."""
    torch.manual_seed(seed)
    for part in (BertModel(load_architecture(load_recipe("tiny").reader)), tokenizer()):
        part.save_pretrained(folder)


# What each family's published configurations have beyond BERT's settings, at a tiny size.
FAMILIES = {
    "roberta": {"type_vocab_size": 1},
    "bert": {},
    "albert": {"embedding_size": 8, "classifier_dropout_prob": 0.0},
    "electra": {"embedding_size": 8},
    "deberta-v2": {  # DeBERTa-v3 is of this type.
        "relative_attention": True,
        "position_buckets": 16,
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_biased_input": False,
        "type_vocab_size": 0,
        "pooler_hidden_size": 16,
    },
    "modernbert": {
        "local_attention": 16,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "cls_token_id": 1,
        "sep_token_id": 2,
    },
}


def save_family(folder, family):
    """A random encoder of that family. Returns the settings that make it both selector and reader."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    architecture = AutoConfig.for_model(
        family, vocab_size=2000, max_position_embeddings=260, pad_token_id=0, **sizes, **FAMILIES[family]
    )
    for part in (AutoModel.from_config(architecture), tokenizer()):
        part.save_pretrained(folder)
    return family_settings(folder)


def family_settings(folder):
    values = f"encoder={folder}", "hidden_dropout=0", "attention_dropout=0"
    return [f"{part}.{value}" for part in ("selector", "reader") for value in values]


_pieces = st.sampled_from(
    [
        *"  \xa0\n.,(",
        "Rome",
        "the Tiber",
        "1889",
        "é",
        "東京",
        "\u200b",
        "[SEP]",
        "&amp;",
        "<b>",
        "river",
        "\x00",
        "🙂",
    ]
)
messy_text = st.lists(_pieces, max_size=12).map("".join)
messy_context = st.lists(st.tuples(messy_text, st.lists(messy_text, max_size=4)), max_size=4).map(
    lambda paragraphs: [*paragraphs, ("Rome", ["", " Rome is a city."])]
)


def save_tagger(folder):
    """A random entity tagger, which reads most words a letter at a time. Returns its `graph.mentions`."""
    torch.manual_seed(0)
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "is", *".,"]
    pieces += [prefix + letter for prefix in ("", "##") for letter in ascii_lowercase]
    architecture = load_architecture(load_recipe("tiny").reader)
    architecture.id2label = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    BertForTokenClassification(architecture).save_pretrained(folder)
    BertTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}).save_pretrained(folder)
    return f"hf:{folder}"


def assert_cells_are_the_chains(walked, chain):
    """The heat maps outline one cell for each link, and two where a step has two in a row."""
    links = [step for step in chain if step.relation]
    assert len(walked) == sum(1 + step.relation.count("+") for step in links)
    assert Counter(f"{step.weight:.2f}" for step in links if "+" not in step.relation) <= Counter(walked)
