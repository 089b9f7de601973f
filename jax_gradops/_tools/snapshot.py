"""Notes the Python state that a function can reach, and undoes what tracing it did there.

A trace runs the function's assignments, and a tracer that is left in a model breaks it for good.
"""

import functools
import os
import site
import sys
import sysconfig
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

_ABSENT = object()
_ATOMS = (type(None), int, float, complex, str, bytes, np.ndarray, np.generic)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event)
# OrderedDict is first, as dict's methods would corrupt one.
_CONTAINERS = (OrderedDict, dict, list, deque, set)
# The state of these packages' objects is their own affair, apart from that of _PLAIN_OBJECTS.
_MACHINERY = sys.stdlib_module_names | {"jax", "jaxlib", "jax_gradops"}
_PLAIN_OBJECTS = {"argparse", "collections", "types"}
_FOLDERS = (
    *(*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")),
    Path(jax.__file__).parents[1],  # PYTHONPATH may name another folder of packages.
)
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (*_FOLDERS, Path(__file__).parents[1]))


class _Container:
    """All that is in a list, a dict or the like. A subclass's own methods are not called."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._kind: Any = next(kind for kind in _CONTAINERS if issubclass(type(container), kind))

    def read(self) -> list[Any]:
        if issubclass(self._kind, dict):
            return [part for item in list(self._kind.items(self._container)) for part in item]
        return list(self._kind.__iter__(self._container))

    def write(self, values: list[Any]) -> None:
        self._kind.clear(self._container)
        if issubclass(self._kind, dict):
            for key, value in zip(values[::2], values[1::2], strict=True):
                self._kind.__setitem__(self._container, key, value)
        else:
            (set.update if self._kind is set else self._kind.extend)(self._container, values)


class _Slot:
    """One of an object's `__slots__`, or a variable of a closure."""

    def __init__(self, owner: Any, descriptor: Any) -> None:
        self._owner, self._descriptor = owner, descriptor

    def read(self) -> list[Any]:
        try:
            return [self._descriptor.__get__(self._owner)]
        except (AttributeError, ValueError):
            return []

    def write(self, values: list[Any]) -> None:
        if values:
            self._descriptor.__set__(self._owner, *values)
        else:
            self._descriptor.__delete__(self._owner)


class _Global:
    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self._namespace, self._name = namespace, name

    def read(self) -> list[Any]:
        value = self._namespace.get(self._name, _ABSENT)
        # An import cannot be undone, so neither is the name that it binds.
        return [] if value is _ABSENT or issubclass(type(value), types.ModuleType) else [value]

    def write(self, values: list[Any]) -> None:
        if values:
            self._namespace[self._name] = values[0]
        else:
            del self._namespace[self._name]


class _ClassAttributes:
    def __init__(self, owner: type) -> None:
        self._owner = owner

    def read(self) -> list[Any]:
        items = list(vars(self._owner).items())
        return [part for item in items if item[0] not in ("__dict__", "__doc__") for part in item]

    def write(self, values: list[Any]) -> None:
        before = dict(zip(values[::2], values[1::2], strict=True))
        for name in {*self.read()[::2], *before}:
            if name not in before:
                type.__delattr__(self._owner, name)
            elif vars(self._owner).get(name, _ABSENT) is not before[name]:
                type.__setattr__(self._owner, name, before[name])


_Place = _Container | _Slot | _Global | _ClassAttributes


class Snapshot:
    """Of what `roots` lead to, through attributes, containers, closures and the user's globals.

    What other threads may be changing is put back only where it has got a tracer. That is whatever
    lies behind an object with a lock, or only behind `bystanders`.
    """

    def __init__(self, roots: Iterable[Any], bystanders: Iterable[Any]) -> None:
        # Holding the objects keeps their ids from being reused.
        self._seen: dict[int, Any] = {}
        guarded = list(bystanders)
        own = list(_walk(roots, self._seen, guarded))
        shared = list(_walk(guarded, self._seen))
        self._saved = [(*entry, False) for entry in own] + [(*entry, True) for entry in shared]

    @property
    def objects(self) -> list[Any]:
        """All that it has come upon."""
        return list(self._seen.values())

    def restore(self) -> list[jax.core.Tracer]:
        """Returns the tracers that had been stored."""
        changes = []
        for place, before, is_shared in self._saved:
            now = place.read()
            if len(now) != len(before) or any(a is not b for a, b in zip(now, before, strict=True)):
                changes.append((place, before, is_shared, self._new_tracers(now, before)))
        for place, before, is_shared, tracers in changes:
            if tracers or not is_shared:
                place.write(before)
        return [tracer for *_, tracers in changes for tracer in tracers]

    def _new_tracers(self, now: list[Any], before: list[Any]) -> list[jax.core.Tracer]:
        old, found = set(map(id, before)), dict[int, Any]()
        deque(_walk((v for v in now if id(v) not in old), found, known=self._seen), maxlen=0)
        return list(filter(_is_tracer, found.values()))


def _is_tracer(value: Any) -> bool:
    return issubclass(type(value), jax.core.Tracer)


def _walk(
    roots: Iterable[Any],
    seen: dict[int, Any],
    guarded: list[Any] | None = None,
    known: Container[int] = (),
) -> Iterator[tuple[_Place, list[Any]]]:
    """Each place with what it holds, short of `known` objects.

    Objects that have a lock go to `guarded` instead, if that is given.
    """
    pending = list(roots)
    while pending:
        value = pending.pop()
        if issubclass(type(value), _ATOMS) or id(value) in seen:
            continue
        if id(value) in known and not _is_tracer(value):
            continue
        if guarded is not None and _has_a_lock(value):
            guarded.append(value)
            continue
        seen[id(value)] = value
        places, others = _parts(value)
        pending += others
        for place in places:
            held = place.read()
            pending += held
            yield place, held


def _parts(value: Any) -> tuple[list[_Place], list[Any]]:
    """Where in `value` something can be stored, and what else it leads to."""
    # Not isinstance, which would run a proxy's code.
    kind = type(value)
    if kind is tuple:  # This and the next are shortcuts, for a data set's many rows.
        return [], list(value)
    if kind is list or kind is dict:
        return [_Container(value)], []
    if kind is types.CellType:
        return [_Slot(value, vars(kind)["cell_contents"])], []
    if kind is types.MethodType:
        return [], [value.__self__, value.__func__]
    if kind is types.BuiltinMethodType:
        return [], [value.__self__]
    if kind is types.FunctionType:
        defaults = value.__defaults__, value.__kwdefaults__
        return list(_globals_of(value)), [value.__closure__, *defaults, vars(value)]
    if kind in (staticmethod, classmethod):
        return [], [value.__func__]
    if kind is property:
        return [], [value.fget, value.fset]
    if issubclass(kind, type):
        is_users = _is_users(sys.modules.get(value.__module__))
        return ([_ClassAttributes(value)], list(value.__bases__)) if is_users else ([], [])
    if issubclass(kind, types.ModuleType | jax.core.Tracer):
        return [], []
    places: list[_Place] = [_Container(value)] if issubclass(kind, _CONTAINERS) else []
    others = list(value) if issubclass(kind, tuple | frozenset) else []
    if issubclass(kind, functools.partial):
        others += value.func, value.args, value.keywords
    package = str(kind.__module__).partition(".")[0]
    if package in _MACHINERY and package not in _PLAIN_OBJECTS:
        # Such as the function inside a jit or a custom_vjp.
        return places, [*others, *filter(callable, _attributes(value).values())]
    places += [_Slot(value, descriptor) for descriptor in _slots(kind)]
    return places, [*others, _attributes(value), kind]


def _attributes(value: Any) -> dict[str, Any]:
    if not type(value).__dictoffset__:
        return {}
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _slots(kind: type) -> Iterator[Any]:
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            yield from (d for d in vars(base).values() if type(d) is types.MemberDescriptorType)


def _has_a_lock(value: Any) -> bool:
    return not issubclass(type(value), types.ModuleType) and any(
        issubclass(type(attribute), _LOCKS) for attribute in list(_attributes(value).values())
    )


def _globals_of(function: types.FunctionType) -> Iterator[_Global]:
    """Those that its code names, in its module and in the user's modules that it names."""
    if function.__code__.co_filename.startswith((*_LIBRARIES, "<frozen")):
        return
    names, namespaces = set(_names(function.__code__)), [function.__globals__]
    for namespace in namespaces:
        for name in names:
            yield _Global(namespace, name)
            value = namespace.get(name)
            if _is_users(value) and not any(vars(value) is known for known in namespaces):
                namespaces.append(vars(value))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_users(module: Any) -> bool:
    if not issubclass(type(module), types.ModuleType):
        return False
    attributes = _attributes(module)
    file = attributes.get("__file__")
    return not file.startswith(_LIBRARIES) if file else attributes.get("__name__") == "__main__"
