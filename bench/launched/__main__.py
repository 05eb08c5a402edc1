"""Trains `paper`'s shape from random weights under the `deepspeed` launcher, on all the GPUs present.

Each run's losses are held to a plain float32 loop's. The first is also killed, resumed, and asked questions.
"""

import argparse
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel

from amgn.data.files import read
from amgn.data.records import parse_labelled
from amgn.nn.scratch import scratch_tokenizer
from amgn_kernels.bench.results import Results
from bench.launched.curves import curve
from bench.model import synthetic

_STEPS, _KILL_AFTER = 8, 4
_QUESTIONS, _PREDICTED = 256, 16
_ROUNDING = 0.02  # Of the first loss, which no update has touched.
_DRIFT = 0.25  # Of all the losses, as a share of how far training has moved them.
_SAMPLE = Path(str(files("amgn") / "sample"))
# Without dropout, so that the losses do not depend on how a batch is divided.
_SETTINGS = [
    *("graph.mentions=rules", "reader.dropout=0", "dev=null"),
    *(
        f"{part}_training.{key}={_STEPS}"
        for part in ("selector", "reader")
        for key in ("epochs", "max_steps")
    ),
]
_TINY = [
    *("selector.max_length=64", "reader.max_length=128", "workers=1"),
    *("pad_lengths=true", "prefetch=true", "log_steps=50"),  # As on a GPU.
    *(
        "selector_training.batch_size=4",
        "selector_training.learning_rate=1e-3",
        "reader_training.batch_size=4",
    ),
]


@dataclass
class Check:
    work: Path
    data: str
    results: Results
    rehearse: bool

    @property
    def ranks(self) -> int:
        return torch.cuda.device_count() or 2

    def save_encoder(self) -> None:
        examples = read(self.data, parse_labelled, limit=_QUESTIONS, unique_ids=False)
        texts = (text for e in examples for text in (e.question, *(p.layout()[0] for p in e.paragraphs)))
        tokenizer = scratch_tokenizer(texts, synthetic.VOCABULARY)
        architecture = synthetic.architecture("tiny" if self.rehearse else "paper")
        architecture.update(
            {"pad_token_id": 0, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        )
        if self.rehearse:
            architecture.vocab_size = len(tokenizer)
        torch.manual_seed(0)
        for part in (AutoModel.from_config(architecture), tokenizer):
            part.save_pretrained(self.work / "encoder")

    def command(self, name: str, *settings: str) -> list[str]:
        """The arguments of `amgn-train` for the run STAGE-PRECISION."""
        stage, precision = name.split("-")
        own = [f"zero_stage={stage}", f"precision={precision}", f"cache_dir={self.work / 'cache'}"]
        own += [f"{part}.encoder={self.work / 'encoder'}" for part in ("selector", "reader")]
        options = [
            part for s in (*_SETTINGS, *_TINY * self.rehearse, *own, *settings) for part in ("--set", s)
        ]
        source = ["--train", self.data, "--limit", str(_QUESTIONS)]
        return ["--recipe", "paper", *source, "--out", str(self.work / name), *options]

    def launch(self, module: str, *arguments: str) -> int:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = ["--master_addr", "127.0.0.1", "--master_port", str(probe.getsockname()[1])]
        ranks = [] if torch.cuda.is_available() else ["--num_gpus", str(self.ranks)]
        launcher = [
            sys.executable,
            "-m",
            "deepspeed.launcher.runner",
            "--hostfile",
            os.devnull,
            *ranks,
            *address,
        ]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.run([*launcher, "--module", module, *arguments], env=environment).returncode

    def compare(self, name: str) -> list[str]:
        """Record a finished run's rows, and return what is wrong with it."""
        if not (self.work / name / "config.json").exists():
            return [f"ZeRO-{name} did not finish"]
        faults = []
        for stage in ("selector", "reader"):
            logs = self.work / name / "logs" / stage
            expected, losses = json.loads(logs.with_suffix(".json").read_text()), curve(logs, "loss")
            ours, plain = (
                np.array([losses[step] for step in range(1, _STEPS + 1)]),
                np.array(expected["plain"]),
            )
            first = abs(ours[0] / plain[0] - 1)
            drift = np.linalg.norm(ours - plain) / np.linalg.norm(plain - expected["untrained"])
            self.results.add(
                "training",
                run=f"ZeRO-{name}",
                ranks=self.ranks,
                stage=stage,
                first_loss_error=first,
                drift=float(drift),
                skipped_steps=_STEPS - len(curve(logs, "gradient_norm")),
                tokens_per_second=statistics.median(curve(logs, "tokens_per_second").values()),
            )
            if not (first <= _ROUNDING and drift <= _DRIFT):
                faults.append(f"the {stage} of ZeRO-{name} has the losses {ours}, and the plain loop {plain}")
        return faults

    def killed_and_resumed(self, name: str) -> list[str]:
        command = self.command(name, f"checkpoint_steps={_KILL_AFTER}")
        self.launch("bench.launched.rank", json.dumps([(command, _KILL_AFTER)]))
        saved = sorted((self.work / name).glob("checkpoints/reader/step-*"))
        if [int(path.stem.removeprefix("step-")) for path in saved] != [_KILL_AFTER]:
            return [f"ZeRO-{name} did not get as far as its kill"]
        if self.launch("amgn_train", *command):
            return [f"ZeRO-{name} did not resume"]
        starts = len(list((self.work / name).glob("logs/selector/events*")))
        return (
            self.compare(name)
            + self.answers(name)
            + ["the finished selector was trained again"] * (starts != 1)
        )

    def answers(self, name: str) -> list[str]:
        amgn, out = [sys.executable, "-m", "amgn"], self.work / "predictions.json"
        model = ["--model", str(self.work / name)]
        limit = ["--limit", str(_PREDICTED)]
        predicted = subprocess.run([*amgn, "predict", self.data, *limit, "--out", str(out), *model])
        question = "Which river flows through Paris?"
        asked = subprocess.run(
            [*amgn, "ask", question, str(_SAMPLE / "notes"), "--json", *model], stdout=subprocess.PIPE
        )
        faults = ["predict failed"] * bool(predicted.returncode or not out.stat().st_size)
        return faults + ["ask failed"] * bool(asked.returncode or not json.loads(asked.stdout)["answer"])

    def in_one_launch(self, names: Sequence[str]) -> list[str]:
        self.launch("bench.launched.rank", json.dumps([(self.command(name), None) for name in names]))
        return [fault for name in names for fault in self.compare(name)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=str(_SAMPLE / "train.json"), help="labelled questions")
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--rehearse", action="store_true", help="at a tiny size, on two CPU ranks")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        check = Check(Path(work), args.data, Results(args.results), args.rehearse)
        check.save_encoder()
        faults = check.killed_and_resumed("2-bf16")
        shutil.rmtree(check.work / "2-bf16", ignore_errors=True)
        faults += check.in_one_launch(["2-fp16", "3-bf16"])
    sys.exit("\n".join(f"error: {fault}" for fault in faults) or 0)


if __name__ == "__main__":
    main()
