"""Result rows: one CSV file for each suite, in one folder for each machine."""

import csv
import io
import platform
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from amgn_kernels.bench.timing import DEVICE
from amgn_kernels.doctor import versions
from amgn_kernels.files import write_text


def hardware() -> str:
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name(DEVICE)
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    name = re.sub(r"\((R|TM)\)", "", names[0]) if names else platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def machine_name() -> str:
    """The hardware, as a folder's name."""
    return re.sub(r"[^a-z0-9]+", "-", hardware().lower()).strip("-")


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    stamp = {"hardware": hardware(), "versions": " ".join(f"{k}={v}" for k, v in versions().items())}
    fields = [*dict.fromkeys(key for row in rows for key in row), *stamp]
    table = io.StringIO()
    writer = csv.DictWriter(table, fields, lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({k: f"{v:.4g}" if isinstance(v, float) else v for k, v in row.items()} | stamp)
    write_text(path, table.getvalue())


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.suites: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.targets: list[tuple[bool, str]] = []

    def add(self, suite: str, **row: Any) -> None:
        self.suites[suite].append(row)
        write_rows(self.folder / f"{suite}.csv", self.suites[suite])

    def at_least(self, what: str, measured: float, target: float) -> None:
        self.targets.append((measured >= target, f"{what}: {measured:.3g}, at least {target:g}"))

    def at_most(self, what: str, measured: float, target: float) -> None:
        self.targets.append((measured <= target, f"{what}: {measured:.3g}, at most {target:g}"))
