"""`python -m jax_gradops`: what is installed, and which kernels it will run."""

import argparse

import jax

from jax_gradops._native import cpu
from jax_gradops._version import __version__


def main() -> None:
    argparse.ArgumentParser(
        prog="python -m jax_gradops",
        description="Prints the version, the instruction set in use and the state of CUDA.",
    ).parse_args()
    print(f"jax_gradops {__version__} (jax {jax.__version__})")
    print(f"instruction set: {cpu.isa()} (this host can run {', '.join(cpu.isas())})")
    print("CUDA: no kernels in this build; GPUs take the XLA route")


if __name__ == "__main__":
    main()
