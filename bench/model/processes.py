"""A process's time and memory, as Linux reports them."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

STATUS = Path("/proc/self/status")


def status_bytes(field: str) -> int:
    """A field of this process, such as VmHWM, the peak that has been resident."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", STATUS.read_text())[0])


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_mb: float


def run_module(module: str, *arguments: object) -> Finished:
    """Run a command, start-up included. Its peak is at least this process's own."""
    start = time.perf_counter()
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return Finished(output, time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)
