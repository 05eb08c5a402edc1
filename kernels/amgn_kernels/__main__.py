"""Check, time and tune the fused kernels on this machine."""

import argparse
import sys
from pathlib import Path

import torch

from amgn_kernels import doctor
from amgn_kernels.backends import refusal
from amgn_kernels.bench import graphs, quick
from amgn_kernels.bench.contest import fused_backends
from amgn_kernels.bench.timing import DEVICE


def _bench(args: argparse.Namespace) -> None:
    if not fused_backends(getattr(torch, quick.PAPER.dtype)):
        raise ValueError("no fused backend runs here. `python -m amgn_kernels doctor` says why.")
    saved = args.graphs and graphs.load(args.graphs)
    quick.run(
        saved, args.results, headline=args.headline, compiled=not args.no_compile, rehearse=args.rehearse
    )


def _tune(args: argparse.Namespace) -> None:
    if reason := refusal("triton", DEVICE, torch.float32 if args.rehearse else torch.bfloat16):
        raise ValueError(f"only the Triton backend has tiles to tune, and it cannot run: {reason}")
    from amgn_kernels.bench.tune import tune

    tune(wide=args.grid, rehearse=args.rehearse, folder=args.results)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m amgn_kernels", description=__doc__)
    commands = parser.add_subparsers(required=True)
    check = commands.add_parser("doctor", help="say which backends run here, and check each one")
    check.set_defaults(run=lambda _: doctor.report() or sys.exit(1))
    bench = commands.add_parser(
        "bench", help="time the ops and fuse, on a GPU if there is one, and draw a chart"
    )
    bench.add_argument("--graphs", type=Path, help="a uint8 (B, N, N) bitmask in .npy, or `edges` in .npz")
    bench.add_argument("--headline", action="store_true", help="only one hop at the paper's shape")
    bench.add_argument("--no-compile", action="store_true", help="leave out the baselines that compile")
    bench.set_defaults(run=_bench)
    tune = commands.add_parser("tune", help="time Triton's tiles, and save the fastest for this GPU")
    tune.add_argument("--grid", action="store_true", help="a wide search of the paper's shape in 16 bits")
    tune.set_defaults(run=_tune)
    for command in (bench, tune):
        command.add_argument("--results", type=Path, help="a folder for the timings, as CSV")
        command.add_argument("--rehearse", action="store_true", help="tiny sizes, to try the command itself")
    args = parser.parse_args(arguments)
    try:
        args.run(args)
    except (OSError, ValueError, EOFError, ModuleNotFoundError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
