"""The platforms that have kernels: which kernel a call gets there, and how it is launched."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import jax

from jax_gradops._backend import (
    cuda_defaults,
    ffi,
    native,
    partition,
    stand_ins,
    thread_pool,
    transposes,
)
from jax_gradops._core.spec import Attributes, Call


class Plan(NamedTuple):
    """What a handler would do with a call. `_cpu.pyi` describes the fields."""

    kernel: str
    workspace_bytes: int | None
    tasks: int
    scratch_bytes: int
    nanoseconds: float
    work: dict[str, float]


@dataclass(frozen=True)
class Backend:
    extension: ModuleType
    name: ClassVar[str]
    # Whether its handlers can give a sum over the batch in float32, from operands of a half type.
    has_wide_sums: ClassVar[bool] = False

    @cached_property
    def targets(self) -> frozenset[str]:
        return frozenset(self.extension.targets())

    def obstacle(self) -> str | None:
        """Why this machine's devices cannot run the kernels, or None."""
        return None

    def reason_to_decline(self, call: Call) -> str | None:
        """Why XLA's route is the default for this call, or None if ours is."""
        return None

    def attributes(self, call: Call) -> Attributes:
        return call.target.attributes(call.options)

    def plan(self, call: Call, threads: int | None = None) -> Plan:
        """For XLA's pool, or that many threads. Their number never changes the kernel."""
        threads = threads or thread_pool.count_threads()
        operands, results = stand_ins.shapes_and_dtypes(call)
        attributes = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in self.attributes(call).items()
        }
        return Plan(*self.extension.plan(call.target.name, operands, results, attributes, threads))

    def launch_of(self, call: Call) -> ffi.Launch:
        # A CPU's scratch depends on the host, which an exported program must not, so it has no
        # workspace: the handlers own it.
        return ffi.Launch(call.spec.name, call.target.name, tuple(self.attributes(call).items()))

    def run(self, call: Call, *operands: jax.Array) -> Sequence[jax.Array]:
        return partition.run(self.launch_of(call), call, *operands, wide_sums=self.has_wide_sums)


class Cpu(Backend):
    name = "cpu"

    def attributes(self, call: Call) -> Attributes:
        own = call.target.cpu_attributes(call.options)
        return super().attributes(call) | own | call.spec.layout_flags(call.options)


class Cuda(Backend):
    """Most of its kernels take only the standard layout."""

    name = "cuda"
    has_wide_sums = True

    def obstacle(self) -> str | None:
        return next(filter(None, (_probe(self.extension, gpu) for gpu in local_gpus())), None)

    def reason_to_decline(self, call: Call) -> str | None:
        reason = call.target.slower_on_cuda
        reason = reason or cuda_defaults.reason_to_decline(call, self.plan(call).kernel)
        return reason and f"the default on cuda: {reason}"

    def attributes(self, call: Call) -> Attributes:
        flags = call.spec.layout_flags(call.options)
        return super().attributes(call) | {name: True for name in flags if flags[name]}

    def _arranged(self, call: Call) -> transposes.Transposed:
        """The call as it is, unless its plan refuses the layout."""
        if any(call.spec.layout_flags(call.options).values()):
            with suppress(ValueError):
                super().plan(call)
                return transposes.unchanged(call)
        return transposes.to_standard_layout(call)

    def plan(self, call: Call, threads: int | None = None) -> Plan:
        return super().plan(self._arranged(call).call, threads)

    def launch_of(self, call: Call) -> ffi.Launch:
        return super().launch_of(call)._replace(workspace_bytes=self.plan(call).workspace_bytes)

    def run(self, call: Call, *operands: jax.Array) -> Sequence[jax.Array]:
        adapter = call.target.cuda_adapter
        launch = super().run if adapter is None else partial(adapter, super().run)
        return self._arranged(call).run(launch, *operands)


def local_gpus() -> Sequence[Any]:
    """Empty on a machine that only lowers for CUDA."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return ()


@cache
def _probe(extension: ModuleType, gpu: Any) -> str | None:
    cause = extension.probe(gpu.local_hardware_id)
    return f"the CUDA kernels cannot run on {gpu.device_kind}: {cause}" if cause else None


CPU = Cpu(native.cpu)
# By platform. None where the extension was not built.
BACKENDS: dict[str, Backend | None] = {
    "cpu": CPU,
    "cuda": None if native.cuda is None else Cuda(native.cuda),
}
