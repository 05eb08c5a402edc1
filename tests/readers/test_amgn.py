from itertools import combinations

import pytest
import torch
import transformers
from torch.nn import functional as F

from amgn.errors import UserError
from amgn.features.batch import collate
from amgn.nn.encoder import load_architecture
from amgn.readers.amgn.model import AMGNReader
from amgn_kernels import group_update
from amgn_kernels.backends import cpp
from amgn_train.recipe_loading import load_recipe
from tests import samples

AS_PUBLISHED = ["reader.normalize_nodes=false", "reader.encoder_heads=false", "graph.plus=false"]
# The rows of the paper's Tables 2 and 3.
ABLATIONS = [
    *(f"update_order={order}" for order in ("ee,es", "es,ss", "ee,ss")),
    *(f"update_order={order}" for order in ("ss,ee,es", "es,ss,ee", "ee,ss,es", "ss,es,ee", "es,ee,ss")),
    *("hops=0", "hops=1", "projection=global", "projection=none", "simultaneous=true"),
    *(f"reformulate={source}" for source in ("entities", "all", "none")),
]


def assert_batch_equals_single(reader):
    rows = samples.features()[:6]
    together = reader.eval()(collate(rows, reader.graph, samples.CPU))
    for i, row in enumerate(rows):
        for batched, alone in zip(together, reader(collate([row], reader.graph, samples.CPU)), strict=True):
            torch.testing.assert_close(batched[i, : alone.shape[1]], alone[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("settings", [[], AS_PUBLISHED, ["reader.heads=mlp"]])
def test_logits_do_not_depend_on_padding_or_companions(settings):
    assert_batch_equals_single(samples.reader(load_recipe("tiny", settings)))


@pytest.mark.parametrize("simultaneous", [False, True])
def test_reasoning_follows_equations_5_to_15(simultaneous):
    recipe = load_recipe("tiny", [*AS_PUBLISHED, f"reader.simultaneous={simultaneous}"])
    reasoning = samples.reader(recipe).reasoning
    batch = collate(samples.features("graph.plus=false")[:1], recipe.graph, samples.CPU)
    real = batch.spans[..., 1] > batch.spans[..., 0]
    count, (edges,) = real.shape[1], batch.edges
    start, question = torch.randn(1, count, 32) * real[..., None], torch.randn(1, 32)

    nodes, q = start, question
    for hop in reasoning.hops:
        nodes = gated = nodes * F.elu(torch.cat([nodes[0], q.expand(count, 32)], 1) @ hop.gate.weight.T)
        for group, relations in (("ee", (0, 1)), ("es", (2, 3)), ("ss", (4, 5))):
            source, weights = gated if simultaneous else nodes, hop.updates[group].parameters()
            nodes = (
                nodes
                - source
                + group_update(source, edges, *weights, relations=relations, backend="reference")
            )
        sentences = nodes[0, batch.slots["sentence"]]
        q = reasoning.gru((q @ sentences.T).softmax(1) @ sentences, q)
    torch.testing.assert_close(reasoning(start, real, question, batch.edges, batch.slots), nodes)


def test_each_hop_is_one_call_of_the_fused_op(monkeypatch):
    calls, real = [], cpp.call
    monkeypatch.setattr(cpp, "call", lambda name, *rest: calls.append(name) or real(name, *rest))
    reader = samples.reader(load_recipe("tiny"))
    batch = collate(samples.features()[:2], reader.graph, samples.CPU)
    reader.loss(reader(batch), batch).sum().backward()
    assert calls == ["amgn_hop_forward"] * 2 + ["amgn_hop_backward"] * 2


def test_each_ablation_is_its_own_model_and_trains_every_parameter():
    """On yes/no questions alone, too: ZeRO needs a gradient for every parameter on every rank."""
    batch = collate(
        [row for row in samples.features() if row.answer[0]], load_recipe("tiny").graph, samples.CPU
    )
    whole, outputs = samples.reader(load_recipe("tiny")).state_dict(), {}
    for setting in ["hops=2", *ABLATIONS]:
        reader = samples.reader(load_recipe("tiny", [f"reader.{setting}"])).eval()
        reader.load_state_dict(whole, strict=False)
        output = reader(batch)
        reader.loss(output, batch).sum().backward()
        assert [
            name for name, p in reader.named_parameters() if p.grad is None or not p.grad.isfinite().all()
        ] == []
        outputs[setting.removeprefix("update_order=")] = output.support
    # ee and ss touch different nodes, so their order does not matter when they are adjacent.
    alike = [pair for pair in combinations(outputs, 2) if torch.equal(*map(outputs.get, pair))]
    assert alike == [("ss,ee,es", "ee,ss,es"), ("es,ss,ee", "es,ee,ss")]


def test_the_loss_of_one_question():
    reader = samples.reader(load_recipe("tiny")).eval()
    span, _, yes = rows = samples.features()[:3]
    batch = collate(rows, reader.graph, samples.CPU)
    output = reader(batch)
    for i, row in ((0, span), (2, yes)):
        support = F.binary_cross_entropy_with_logits(
            output.support[i, : len(row.support)], torch.tensor(row.support).float()
        )
        expected = 5 * support - output.answer_type[i].log_softmax(0)[row.answer[0]]
        if row is span:
            expected -= (
                output.start[i].log_softmax(0)[row.answer[1]] + output.end[i].log_softmax(0)[row.answer[2]]
            )
        torch.testing.assert_close(reader.loss(output, batch)[i], expected)


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "distilbert", "electra", "albert", "deberta-v2", "modernbert"]
)
@pytest.mark.parametrize("head", ["AutoModel", "AutoModelForQuestionAnswering"])
def test_any_hugging_face_encoder(tmp_path, family, head):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    special = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 1)
    config = transformers.AutoConfig.for_model(family, vocab_size=2000, pad_token_id=0, **shape, **special)
    saved = getattr(transformers, head).from_config(config).half()
    saved.save_pretrained(tmp_path)
    recipe = load_recipe("tiny", [f"reader.encoder={tmp_path}"])
    reader = AMGNReader(recipe.reader, recipe.graph, load_architecture(recipe.reader), pretrained=True)
    assert torch.equal(
        reader.encoder.get_input_embeddings().weight, saved.get_input_embeddings().weight.float()
    )
    if hasattr(saved, "qa_outputs"):
        assert torch.equal(reader.encoder_heads.span.weight, saved.qa_outputs.weight.float())
    assert_batch_equals_single(reader)
    batch = collate(samples.features()[:2], recipe.graph, samples.CPU)
    reader.loss(reader(batch), batch).sum().backward()
    assert [name for name, parameter in reader.named_parameters() if parameter.grad is None] == []


def test_a_window_longer_than_the_encoders_is_refused(tmp_path):
    transformers.RobertaConfig(max_position_embeddings=514).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="at most 512"):
        load_architecture(load_recipe("tiny", [f"reader.encoder={tmp_path}", "reader.max_length=513"]).reader)
