"""Options, markers, XLA's flags, and what changes when JAX's default platform is a GPU."""

import gc
import math
import os
import weakref

# NumPy's and PyTorch's idle threads would spin, and take the cores from the other workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import jax
import pytest
from support.backends import cuda_kernels, on_gpu
from support.mlir_context import share_mlir_context

from jax_gradops._program import pipeline
from jax_gradops._program.ir.verifier import verify

MARKERS = {
    "gpu": "runs the CUDA kernels when JAX's default platform is a GPU, which skips the rest",
    "sanitize": "a few gpu tests that touch every CUDA kernel, for compute-sanitizer",
    "install": "builds and installs the package, so it runs only when asked for",
    "h100": "compiles for an H100, with the tools that `make test-h100` fetches",
}


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile as XLA does for users")
    parser.addoption("--long", action="store_true", help="run the size and load tests in full")
    parser.addoption("--cases", type=int, default=20, help="how many each property test draws")
    parser.addoption("--seed", type=int, default=0, help="from which the property tests draw")


def xla_flags(config):
    if config.getoption("markexpr") == "h100":
        return
    # A replayed command buffer calls no handler, and the tests count those calls.
    yield "--xla_gpu_enable_command_buffer="
    # Cutting a program up to compile it on many threads costs more than it saves on busy cores.
    yield "--xla_cpu_parallel_codegen_split_count=1"
    if config.getoption("optimized") or config.getoption("long"):
        return
    # Compiling takes most of the suite's time, and these halve it.
    yield "--xla_backend_optimization_level=0"
    yield "--xla_llvm_disable_expensive_passes"
    if jax.__version_info__ < (0, 11):
        yield "--xla_cpu_use_fusion_emitters=false"


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    # Workers and subprocesses share the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *xla_flags(config)])


def pytest_runtest_setup(item):
    if on_gpu() and not item.get_closest_marker("gpu"):
        pytest.skip("needs the CPU as JAX's default platform: set JAX_PLATFORMS=cpu")


@pytest.fixture(autouse=True, scope="session")
def verified_passes():
    """Runs the verifier on each graph that a pass has edited."""
    stock, seen = pipeline.after_pass, weakref.WeakKeyDictionary()

    def after_pass(name, program):
        stock(name, program)
        for graph in program.with_bodies():
            if seen.get(graph) != graph.edits:
                verify(graph)
                seen[graph] = graph.edits

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "after_pass", after_pass)
        yield


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Hides the millions of older objects from the collector, and from `explain`'s search."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _one_mlir_context():
    share_mlir_context()


@pytest.fixture
def cuda():
    """Makes "native" mean the CUDA kernels: on the GPU, or else emulated."""
    with cuda_kernels():
        yield


@pytest.fixture
def for_all(request):
    """Runs `check` on arguments drawn from Hypothesis strategies, `share` times --cases times."""
    # The GPU tests run without Hypothesis.
    import hypothesis

    def run(check, *strategies, share=1):
        @hypothesis.seed(f"{request.node.name} {request.config.getoption('seed')}")
        @hypothesis.settings(
            # Its first case is always the simplest.
            max_examples=1 + math.ceil(share * request.config.getoption("cases")),
            deadline=None,
            database=None,
            derandomize=False,
            report_multiple_bugs=False,
            suppress_health_check=[hypothesis.HealthCheck.too_slow],
        )
        @hypothesis.given(hypothesis.strategies.tuples(*strategies))
        def drawn(arguments):
            check(*arguments)
            request.node.user_properties.append(("case", 1))

        drawn()

    return run


def pytest_terminal_summary(terminalreporter):
    passed = terminalreporter.stats.get("passed", [])
    if cases := sum(report.user_properties.count(("case", 1)) for report in passed):
        terminalreporter.write_line(f"{cases} drawn cases held")
