"""A whole prediction of @fast, beside ONNX Runtime running only two of its encoders, in int8."""

import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from amgn_kernels.bench.results import Results
from amgn_kernels.bench.timing import DEVICE, Run, interleave

_QUESTIONS = 64
_BATCH_SIZES = (1, 8)


class _Bare(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        hidden = (mask[:, None, None] - 1) * 1e4
        return self.encoder(input_ids=ids, attention_mask=hidden).last_hidden_state


def _inputs(sequences: Sequence[list[int]], size: int) -> list[dict[str, np.ndarray]]:
    """Batches of similar length."""
    ordered, batches = sorted(sequences, key=len), []
    for first in range(0, len(ordered), size):
        rows = [torch.tensor(row) for row in ordered[first : first + size]]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        batches.append({"ids": ids.clamp(min=0).numpy(), "mask": (ids >= 0).float().numpy()})
    return batches


def _session(name: str, sample: dict[str, np.ndarray], folder: Path) -> Callable[[Any], Any]:
    """The encoder with ONNX Runtime's fusions and dynamic quantisation, checked against PyTorch's."""
    from transformers import AutoModel

    runtime, optimizer, quantization = (
        importlib.import_module(f"onnxruntime{part}")
        for part in ("", ".transformers.optimizer", ".quantization")
    )
    model = _Bare(AutoModel.from_pretrained(name, attn_implementation="eager")).eval()
    tensors, path = tuple(map(torch.from_numpy, sample.values())), str(folder / "encoder.onnx")
    axes = {key: {0: "batch", 1: "length"} for key in sample}
    torch.onnx.export(model, tensors, path, input_names=list(sample), dynamic_axes=axes, dynamo=False)
    optimizer.optimize_model(path, "bert").save_model_to_file(path)
    quantization.quantize_dynamic(path, path, per_channel=True, extra_options={"DefaultTensorType": 1})
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle threads would slow ours.
    session = runtime.InferenceSession(path, options)
    with torch.no_grad():
        likeness = torch.cosine_similarity(
            torch.from_numpy(session.run(None, sample)[0]), model(*tensors), -1
        )
    assert likeness[tensors[1] > 0].mean() > 0.9
    return lambda batch: session.run(None, batch)


def test_against_onnx_runtime(
    benchmark: Any, results: Results, request: pytest.FixtureRequest, tmp_path: Path
) -> None:
    data = request.config.getoption("data")
    if not data or DEVICE.type != "cpu":
        pytest.skip("needs --data, and is for a CPU")
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    from amgn.data.files import read
    from amgn.data.records import parse_unlabelled
    from amgn.features.tokens import PairEncoder
    from amgn.pipeline import Pipeline
    from amgn.saving.checkpoint import load_tokenizer
    from amgn.saving.locate import locate
    from amgn.utils.process import keep_freed_memory

    keep_freed_memory()
    examples, folder = list(read(data, parse_unlabelled))[-_QUESTIONS:], locate("@fast")
    pipeline = Pipeline.from_pretrained(folder)
    selector, reader = pipeline.config.selector, pipeline.config.reader
    encode = PairEncoder(load_tokenizer(folder / "reader", reader).backend_tokenizer, reader.max_length)
    texts = {
        selector.encoder: [
            t.ids for e in examples for t in pipeline.selector.encode_pair.each(e.question, e.paragraphs)
        ],
        reader.encoder: [
            encode(e.question, [e.paragraphs[p] for p in selection.paragraphs]).ids
            for e, selection in zip(examples, pipeline.select(examples), strict=True)
        ],
    }
    runs: dict[str, Run] = {"amgn": lambda: list(pipeline.predict(examples, chains=False))}
    for name, sequences in texts.items():
        run = _session(name, _inputs(sequences, 2)[0], tmp_path)
        for size in _BATCH_SIZES:
            batches = _inputs(sequences, size)
            runs[f"{name} {size}"] = lambda run=run, batches=batches: list(map(run, batches))  # type: ignore[misc]
    timings = interleave(runs, benchmark)
    theirs = sum(min(timings[f"{name} {size}"].ms for size in _BATCH_SIZES) for name in texts)
    ours = f"amgn's whole prediction, {' and '.join(dict.fromkeys(pipeline.precisions))}"
    for contender, ms in ((ours, timings["amgn"].ms), ("ONNX Runtime's two encoders, int8", theirs)):
        results.add("onnx", contender=contender, questions_per_second=1e3 * len(examples) / ms)
    results.at_least("prediction against ONNX Runtime's bare encoders", theirs / timings["amgn"].ms, 1)
