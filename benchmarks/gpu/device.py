"""All that the benchmark asks of a GPU, so that the tests can have the CPU stand in."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import torch

Launch = Callable[[], Any]  # Queues work, and returns its results before they are complete.


class NoGpuError(Exception):
    """A library cannot reach a GPU."""


@dataclass(frozen=True)
class Device:
    name: str
    in_jax: Any
    in_torch: str
    tf32: bool  # Whether the peers may use it for float32.
    record_torch: Callable[[Launch], Launch]  # Makes the same work cheap to launch.
    wait_for_torch: Callable[[], None]
    # What one launch should move: many times any cache, and longer than the host takes to queue it.
    launch_bytes: int = 2**30


def open_gpu(tf32: bool) -> Device:
    # JAX would leave PyTorch little memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        gpu = jax.devices("cuda")[0]
    except RuntimeError as error:
        raise NoGpuError(f"JAX finds none ({error})") from error
    if not torch.cuda.is_available():
        raise NoGpuError(f"PyTorch {torch.__version__} finds none; it needs a CUDA build")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = tf32
    name = f"{gpu.device_kind}, cuDNN {torch.backends.cudnn.version()}"
    return Device(name, gpu, "cuda", tf32, _record_graph, torch.cuda.synchronize)


def _record_graph(launch: Launch) -> Launch:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        launch()  # cuDNN cannot try its algorithms during a capture.
    graph = torch.cuda.CUDAGraph()
    # XLA's threads may call CUDA meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        results = launch()

    # A graph does not keep its inputs alive, but `launch` does.
    def replay(recorded: Launch = launch) -> Any:
        graph.replay()
        return results

    return replay
