import pytest
from transformers import TokenClassificationPipeline

from amgn.data.example import Selection
from amgn.text.hub_tagger import HubTagger
from amgn.text.mentions import load_hub_tagger
from amgn.utils.pretrained import load_tokenizer
from amgn_train.recipe_loading import load_recipe
from tests import samples


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return samples.save_tagger(tmp_path_factory.mktemp("tagger"))


def test_batches_give_the_entities_that_transformers_finds_one_text_at_a_time(source):
    tagger = load_hub_tagger(source)
    texts = [s for example in samples.examples()[:3] for p in example.paragraphs for s in p.sentences]
    texts += ["Romeville-Tiberish, unheardof!", " "]
    theirs = TokenClassificationPipeline(
        model=tagger.model, tokenizer=load_tokenizer(source[3:]), aggregation_strategy="first", device="cpu"
    )
    expected = [[(entity["start"], entity["end"]) for entity in found] for found in theirs(texts)]
    assert sum(map(len, expected)) > 50
    assert list(map(sorted, tagger([*texts, ""]))) == [*expected, []]


def test_prediction_tags_its_questions_together_and_each_text_once(source, monkeypatch):
    calls, tag = [], HubTagger.tag
    monkeypatch.setattr(HubTagger, "tag", lambda self, texts: calls.append(texts) or tag(self, texts))
    reader = samples.reader(load_recipe("tiny", [f"graph.mentions={source}"])).eval()
    answer, examples = reader.answerer(samples.tokenizer().backend_tokenizer), samples.examples()[:4]
    for _ in range(2):
        answer(examples, [Selection(example.gold()) for example in examples], 2)
    (texts,) = calls
    assert len(texts) == len(set(texts)) and {example.question for example in examples} < set(texts)


@pytest.mark.parametrize("kind", ["qfe", "cogqa", "decomprc"])
def test_a_reader_that_uses_no_mentions_loads_no_tagger(kind):
    reader = samples.reader(load_recipe("tiny", [f"reader.kind={kind}", "graph.mentions=hf:/no/such/folder"]))
    assert reader.answerer(samples.tokenizer().backend_tokenizer) and reader.tagger is None
