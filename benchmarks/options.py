"""Command-line options that several benchmarks share."""

import argparse
from collections.abc import Sequence

from benchmarks.case import CHANNELS_LAST, LAYOUTS
from benchmarks.operators import SPLIT_PASSES, USUAL_PASSES

BOTH_LAYOUTS = "both"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def add_shared(parser: argparse.ArgumentParser, rounds: int) -> None:
    add = parser.add_argument
    add("--rounds", type=positive, default=rounds, help="turns each (default: %(default)s)")
    add("--page-faults", action="store_true", help="let malloc return freed memory, as usual")
    add("--markdown", action="store_true", help="print Markdown tables")


def add_passes(parser: argparse.ArgumentParser) -> None:
    choices = USUAL_PASSES + SPLIT_PASSES
    parser.add_argument(
        "--passes", nargs="+", choices=choices, default=USUAL_PASSES, help="time only these passes"
    )


def add_layout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--layout",
        choices=(*LAYOUTS, BOTH_LAYOUTS),
        default=CHANNELS_LAST,
        help="our layout and stock JAX's; PyTorch always gets its faster one",
    )


def chosen_layouts(options: argparse.Namespace) -> Sequence[str]:
    return LAYOUTS if options.layout == BOTH_LAYOUTS else [options.layout]
