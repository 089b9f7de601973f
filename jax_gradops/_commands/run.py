"""Runs a script under `enable()`, and its `multiprocessing` workers too."""

import io
import multiprocessing.util
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from jax_gradops.memory import keep_freed_memory
from jax_gradops.switch import enable

# In the commands of a spawned worker and of the fork server, but not of the resource tracker.
_WORKERS = ("from multiprocessing.spawn ", "from multiprocessing.forkserver ")
# A worker is told its parent's path only later, and may start in another folder.
_PRELUDE = """\
import sys
own_path, sys.path = sys.path, {path!r}
from {module} import switch_on
switch_on(**{options!r})
sys.path = own_path
del own_path, switch_on
"""


def switch_on(*, winograd: bool, fuse: bool, keep_memory: bool) -> None:
    """For this process and all its workers. JAX's backends have not started yet."""
    if keep_memory:
        keep_freed_memory()
    enable(winograd=winograd, fuse=fuse)
    options = {"winograd": winograd, "fuse": fuse, "keep_memory": keep_memory}
    _start_workers_with(_PRELUDE.format(path=sys.path, module=__name__, options=options))


def _start_workers_with(prelude: str) -> None:
    """A forked worker inherits everything. All others come from a `python -c` that starts here.

    No public hook runs before the main script is imported, and a `sitecustomize` on PYTHONPATH
    would reach every other Python program that the script starts.
    """
    stock = multiprocessing.util.spawnv_passfds

    def spawn(path: Any, arguments: Sequence[Any], descriptors: Sequence[int]) -> int:
        line = [
            prelude + word if isinstance(word, str) and any(w in word for w in _WORKERS) else word
            for word in arguments
        ]
        return stock(path, line, descriptors)

    multiprocessing.util.spawnv_passfds = spawn  # type: ignore[assignment]


def run_script(script: str, arguments: list[str], as_module: bool) -> None:
    """As `python SCRIPT` or `python -m SCRIPT` would."""
    sys.argv = [script, *arguments]
    # `runpy.run_path` would put us back as `__main__` at the script's last line, and leave us as
    # `__mp_main__`. Pickle looks there for the script's classes, also from workers and at exit.
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if as_module:
        run_as_main(script)
        return
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(script).resolve().parent)
    if pkgutil.get_importer(script):  # A folder or a zip file.
        sys.path.insert(0, script)
        run_as_main("__main__", alter_argv=False)
        return
    main.__file__ = path = os.path.abspath(script)
    content = Path(script).read_bytes()
    exec(pkgutil.read_code(io.BytesIO(content)) or compile(content, path, "exec"), vars(main))
