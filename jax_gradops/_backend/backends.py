"""The platforms that have kernels: which kernel a call gets there, and how it is launched."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import jax

from jax_gradops._backend import ffi, native, partition, stand_ins, thread_pool, transposes
from jax_gradops._core.spec import Attributes, BackendSpec, Call, DefaultRoute


class Plan(NamedTuple):
    """What a handler would do with a call. `_cpu.pyi` describes the fields."""

    kernel: str
    workspace_bytes: int | None
    tasks: int
    scratch_bytes: int
    nanoseconds: float
    work: dict[str, float]


@dataclass(frozen=True)
class Backend(abc.ABC):
    extension: ModuleType
    name: ClassVar[str]
    # Whether its handlers can give a sum over the batch in float32, from operands of a half type.
    has_wide_sums: ClassVar[bool] = False

    @abc.abstractmethod
    def spec_for(self, call: Call) -> BackendSpec: ...

    @abc.abstractmethod
    def in_own_layout(self, call: Call) -> transposes.Transposed:
        """The call in a layout that this backend's handlers take."""

    @abc.abstractmethod
    def workspace_bytes(self, call: Call) -> int | None: ...

    @cached_property
    def targets(self) -> frozenset[str]:
        return frozenset(self.extension.targets())

    def obstacle(self) -> str | None:
        """Why this machine's devices cannot run the kernels, or None."""
        return None

    def attributes(self, call: Call) -> Attributes:
        return call.target.attributes(call.options) | self.spec_for(call).attributes(call.options)

    def plan(self, call: Call, threads: int | None = None) -> Plan:
        """For XLA's pool, or that many threads. Their number never changes the kernel."""
        threads = threads or thread_pool.count_threads()
        call = self.in_own_layout(call).call
        operands, results = stand_ins.shapes_and_dtypes(call)
        attributes = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in self.attributes(call).items()
        }
        return Plan(*self.extension.plan(call.target.name, operands, results, attributes, threads))

    def reason_to_decline(self, call: Call) -> str | None:
        """Why XLA's route is the default for this call, or None if ours is."""
        own = self.spec_for(call)
        default = own.default
        if not isinstance(default, DefaultRoute):
            default = default[self.plan(call).kernel]
        if not default.reason_for_xla and own.exception:
            default = own.exception(call) or default
        return default.reason_for_xla and f"the default on {self.name}: {default.reason_for_xla}"

    def run(self, call: Call, *operands: jax.Array) -> Sequence[jax.Array]:
        adapter = self.spec_for(call).adapter
        launch = self._launch if adapter is None else partial(adapter, self._launch)
        return self.in_own_layout(call).run(launch, *operands)

    def launch_of(self, call: Call) -> ffi.Launch:
        attributes = tuple(self.attributes(call).items())
        return ffi.Launch(call.spec.name, call.target.name, attributes, self.workspace_bytes(call))

    def _launch(self, call: Call, *operands: jax.Array) -> Sequence[jax.Array]:
        return partition.run(self.launch_of(call), call, *operands, wide_sums=self.has_wide_sums)


class Cpu(Backend):
    name = "cpu"

    def spec_for(self, call: Call) -> BackendSpec:
        return call.target.cpu

    def in_own_layout(self, call: Call) -> transposes.Transposed:
        return transposes.unchanged(call)

    def attributes(self, call: Call) -> Attributes:
        return {**super().attributes(call), **call.spec.layout_flags(call.options)}

    def workspace_bytes(self, call: Call) -> None:
        # Its scratch depends on the host, which an exported program must not, so handlers own it.
        return None


class Cuda(Backend):
    name = "cuda"
    has_wide_sums = True

    def obstacle(self) -> str | None:
        return next(filter(None, (_probe(self.extension, gpu) for gpu in local_gpus())), None)

    def reason_to_decline(self, call: Call) -> str | None:
        reason = super().reason_to_decline(call)
        if reason is None and any(call.spec.layout_flags(call.options).values()):
            return "the default on cuda: our kernels would transpose channels-first arrays"
        return reason

    def spec_for(self, call: Call) -> BackendSpec:
        return call.target.cuda

    def in_own_layout(self, call: Call) -> transposes.Transposed:
        return transposes.to_standard_layout(call)

    def workspace_bytes(self, call: Call) -> int | None:
        return self.plan(call).workspace_bytes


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
