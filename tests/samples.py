"""Small inputs and models that several test modules use."""

import json
from functools import cache
from importlib.resources import files

import torch
from hypothesis import strategies as st

from amgn.data.example import parse_labelled
from amgn.data.featurize import Featurizer
from amgn.nn.encoder import load_architecture, scratch_tokenizer
from amgn.readers.amgn import AMGNReader
from amgn_train.recipe import load_recipe

TRAIN, DEV = (str(files("amgn") / f"sample/{name}.json") for name in ("train", "dev"))
CPU = torch.device("cpu")


def records(path=TRAIN):
    with open(path) as file:
        return json.load(file)


def examples(path=TRAIN):
    return [parse_labelled(record["_id"], record) for record in records(path)]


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
    torch.manual_seed(0)
    return AMGNReader(recipe.reader, recipe.graph, load_architecture(recipe.reader), pretrained=False)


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
