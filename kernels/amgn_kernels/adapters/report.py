"""Counting how each layer ran, and showing it."""

import logging
from collections import Counter
from typing import Any, NamedTuple

import torch

log = logging.getLogger("amgn_kernels")


class Calls:
    """One fused layer's calls."""

    def __init__(self, label: str) -> None:
        self.label, self.fused = label, 0
        self.original: Counter[str] = Counter()

    @torch.compiler.assume_constant_result
    def count(self, reason: str | None) -> None:
        """Count a fused call, or one that ran the original code for `reason`.

        torch.compile runs this while it traces, and not again. A counter in its graph would recompile each
        call.
        """
        if reason is None:
            self.fused += 1
            return
        if reason not in self.original:
            log.warning("%s ran its original code: %s", self.label, reason)
        self.original[reason] += 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Calls, (self.label,)  # A copy of the layer starts from zero.


class LayerReport(NamedTuple):
    name: str  # As in `named_modules()`.
    kind: str  # The name of its class.
    fused_calls: int
    original_calls: int | None  # None for a layer that is not fused, whose calls are not seen.
    reasons: tuple[str, ...]  # Why it, or some of its calls, ran the original code.


class FusionReport(list[LayerReport]):
    """A list of `LayerReport` that prints as a table."""

    def __str__(self) -> str:
        rows = [("layer", "class", "fused", "original", "why")]
        for name, kind, fused, original, reasons in self:
            rows.append(
                (
                    name or "(model)",
                    kind,
                    str(fused),
                    "all" if original is None else str(original),
                    "; ".join(reasons),
                )
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
