"""`python -m jax_gradops`: reports on the installation, or runs a script under `enable()`."""

import argparse
import runpy
import sys
from pathlib import Path

import jax

from jax_gradops._backend.backends import Cuda
from jax_gradops._backend.native import HOW_TO_BUILD_CUDA, cpu, cuda
from jax_gradops._version import __version__
from jax_gradops.memory import keep_freed_memory
from jax_gradops.switch import enable


def _cuda_state() -> str:
    if cuda is None:
        return f"no kernels in this build, so GPUs take the XLA route; {HOW_TO_BUILD_CUDA}"
    platform = jax.export.default_export_platform()
    if platform != "cuda":
        return f"kernels built, but JAX's default platform is {platform}"
    if obstacle := Cuda(cuda).obstacle():
        return f"kernels built, but GPUs take the XLA route, since {obstacle}"
    return f"kernels built, for use on {jax.devices()[0].device_kind}"


def _report() -> None:
    print(f"jax_gradops {__version__} (jax {jax.__version__})")
    print(f"instruction set: {cpu.isa()} (this host can run {', '.join(cpu.isas())})")
    print(f"CUDA: {_cuda_state()}")


def _run(script: str, arguments: list[str], as_module: bool) -> None:
    """As `python SCRIPT` or `python -m SCRIPT` would. JAX's backends have not started yet."""
    sys.argv = [script, *arguments]
    if as_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(script).resolve().parent)
    runpy.run_path(script, run_name="__main__")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jax_gradops",
        description="Prints the version, the instruction set in use and the state of CUDA.",
    )
    purpose = "run a Python script under jax_gradops.enable()"
    run = parser.add_subparsers(dest="command").add_parser(
        "run", help=purpose, description=purpose, usage="%(prog)s [OPTIONS] SCRIPT [ARGS ...]"
    )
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
    options = parser.parse_args()
    if options.command is None:
        _report()
        return
    if not options.line:
        run.error("name the script to run")
    script, *arguments = options.line
    if not (options.m or Path(script).exists()):
        run.error(f"there is no file {script!r}")
    if options.keep_memory:
        keep_freed_memory()
    enable(winograd=options.winograd, fuse=options.fuse)
    _run(script, arguments, options.m)


if __name__ == "__main__":
    main()
