"""Registering kernels as torch operators.

Tracing goes through `torch.ops.amgn`. Plain eager calls may go straight to the backend, because the
dispatcher costs more than a GPU kernel takes.
"""

from collections.abc import Callable
from typing import Any

import torch


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register `torch.ops.amgn.NAME` and return it. `fake` gives results of the right shapes for tracing."""
    torch.library.define(f"amgn::{name}", schema)
    torch.library.impl(f"amgn::{name}", "CompositeExplicitAutograd", run)
    torch.library.register_fake(f"amgn::{name}", fake)
    return getattr(torch.ops.amgn, name).default
