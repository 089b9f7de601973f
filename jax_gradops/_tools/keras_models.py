"""Keras's methods that run a model, such as `fit`, cannot be traced. This stops them in time."""

import contextlib
import functools
import gc
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_LOOPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
# A loop that was looked up beforehand calls one of these before it starts a callback or takes the
# weights away.
_FIRST_CALLS = ("make_train_function", "make_test_function", "make_predict_function")
_REFUSAL = """\
Keras's fit, evaluate, predict and their _on_batch forms run the model and read its results, so
they cannot be traced. The model is unchanged.
For a forward pass, pass `model, x`. For a training step, once the model has taken one, pass
`model.train_step, state, (x, y)` with
    groups = (model.trainable_variables, model.non_trainable_variables,
              model.optimizer.variables, model.metrics_variables)
    state = tuple([variable.value for variable in group] for group in groups)"""


def live_objects() -> list[Any]:
    """Every layer and variable, as a function may get at one in ways that cannot be followed.

    It misses those that `gc.freeze()` has hidden.
    """
    return _instances(gc.get_objects, "Layer", "Variable")


def _instances(find: Callable[[], list[Any]], *classes: str) -> list[Any]:
    """Of these classes of Keras's. Not by `isinstance`, which would run a proxy's code."""
    keras = sys.modules.get("keras")
    if not all(hasattr(keras, name) for name in classes):
        return []
    objects, wanted = find(), tuple(getattr(keras, name) for name in classes)
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, wanted)}
    return [value for value in objects if type(value) in kinds]


@contextlib.contextmanager
def refusing_loops(fn: Any, objects: list[Any]) -> Iterator[None]:
    """Makes the loops of the models among `objects` raise in this thread, and say what to pass."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    if _is_a_loop(fn):
        raise TypeError(_REFUSAL)
    stopped = [
        (model, name)
        for model in _instances(objects.copy, "Model")
        for name in (*_FIRST_CALLS, *(n for n in _LOOPS if _is_a_loop(getattr(model, n))))
        if name not in vars(model)
    ]
    for model, name in stopped:
        vars(model)[name] = _stopping(getattr(model, name))
    try:
        yield
    finally:
        for model, name in stopped:
            del vars(model)[name]


def _is_a_loop(fn: Any) -> bool:
    """False for a subclass's own `predict`, which may well be traceable."""
    return inspect.ismethod(fn) and fn.__name__ in _LOOPS and fn.__module__.startswith("keras.")


def _stopping(method: Callable[..., Any]) -> Callable[..., Any]:
    tracing_thread = threading.get_ident()

    def stop(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == tracing_thread:
            raise TypeError(_REFUSAL)
        return method(*args, **kwargs)

    return stop
