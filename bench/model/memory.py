"""This process's memory, as Linux reports it."""

import re
from pathlib import Path

STATUS = Path("/proc/self/status")


def status_bytes(field: str) -> int:
    """A field such as VmHWM, the peak that has been resident."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", STATUS.read_text())[0])
