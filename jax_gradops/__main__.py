"""`python -m jax_gradops`: what is installed, and which kernels it will run."""

import argparse

import jax

from jax_gradops._native import HOW_TO_BUILD_CUDA, cpu, cuda
from jax_gradops._version import __version__


def _cuda_state() -> str:
    if cuda is None:
        return f"no kernels in this build, so GPUs take the XLA route; {HOW_TO_BUILD_CUDA}"
    platform = jax.export.default_export_platform()
    if platform != "cuda":
        return f"kernels built, but JAX's default platform is {platform}"
    return f"kernels built, for use on {jax.devices()[0].device_kind}"


def main() -> None:
    argparse.ArgumentParser(
        prog="python -m jax_gradops",
        description="Prints the version, the instruction set in use and the state of CUDA.",
    ).parse_args()
    print(f"jax_gradops {__version__} (jax {jax.__version__})")
    print(f"instruction set: {cpu.isa()} (this host can run {', '.join(cpu.isas())})")
    print(f"CUDA: {_cuda_state()}")


if __name__ == "__main__":
    main()
