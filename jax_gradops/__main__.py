"""`python -m jax_gradops`: reports on the installation, checks it, or runs a script."""

import argparse
import sys
from pathlib import Path

from jax_gradops._commands import report
from jax_gradops._commands.check import check
from jax_gradops._commands.families import families
from jax_gradops._commands.run import run_script, switch_on


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jax_gradops",
        description="Prints the version, the instruction set in use and the state of CUDA.",
    )
    commands = parser.add_subparsers(dest="command")
    purpose = "verify and time our kernels on the default device; exit with 1 if any is wrong"
    checking = commands.add_parser("check", help=purpose, description=purpose)
    checking.add_argument("families", nargs="*", metavar="FAMILY", help="(default: all)")
    purpose = "run a Python script, and its multiprocessing workers, under jax_gradops.enable()"
    running = commands.add_parser(
        "run", help=purpose, description=purpose, usage="%(prog)s [OPTIONS] SCRIPT [ARGS ...]"
    )
    _add_run_options(running)
    options = parser.parse_args()
    if options.command == "check":
        _check(checking, options.families)
    elif options.command == "run":
        _run(running, options)
    else:
        print(*report.installation(), sep="\n")


def _check(parser: argparse.ArgumentParser, names: list[str]) -> None:
    known = families()
    for name in names:
        if name not in known:
            parser.error(f"there is no family {name!r}; choose from {', '.join(known)}")
    if not check(names):
        sys.exit(1)


def _add_run_options(run: argparse.ArgumentParser) -> None:
    run.add_argument("-m", action="store_true", help="SCRIPT is a module's name, as in python -m")
    run.add_argument(
        "--no-winograd", dest="winograd", action="store_false", help="enable(winograd=False)"
    )
    run.add_argument("--no-fuse", dest="fuse", action="store_false", help="enable(fuse=False)")
    run.add_argument("--keep-memory", action="store_true", help="call keep_freed_memory() first")
    # One positional, so that argparse passes on everything after the script, even "--".
    run.add_argument(
        "line", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script, then its arguments"
    )


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if not options.line:
        parser.error("name the script to run")
    script, *arguments = options.line
    if not (options.m or Path(script).exists()):
        parser.error(f"there is no file {script!r}")
    switch_on(winograd=options.winograd, fuse=options.fuse, keep_memory=options.keep_memory)
    run_script(script, arguments, options.m)


if __name__ == "__main__":
    main()
