"""Finding the Python object that a command line names as `file.py:name`."""

from __future__ import annotations

import difflib
import importlib.machinery
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

_modules: dict[Path, ModuleType] = {}


def load_object(target: str) -> Any:
    """The object that `"file.py:name"` names. The name may be dotted.

    The file runs once, however many of its names are asked for, and can import the files beside it.

    Raises:
        ValueError: The file or the name is missing, or running the file failed.
    """
    file, _, name = target.rpartition(":")
    if not file or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"{target!r} does not name a Python object. Write it as file.py:name.")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise ValueError(f"There is no file {file} (looked for {path}).")
    if path not in _modules:
        _modules[path] = _run(path, file)
    found: Any = _modules[path]
    for part in name.split("."):
        if not hasattr(found, part):
            names = [each for each in dir(found) if not each.startswith("_")]
            nearest = difflib.get_close_matches(part, names, n=1, cutoff=0)
            hint = f" The nearest is {nearest[0]!r}." if nearest else ""
            raise ValueError(f"{file} has nothing named {name!r}.{hint}")
        found = getattr(found, part)
    return found


def load_model(given: str | None) -> Any:
    """What `-m` names: a spec, as it is, or the object at `file.py:name`."""
    return load_object(given) if given and given.rpartition(":")[0].endswith(".py") else given


def _run(path: Path, shown: str) -> ModuleType:
    known = sys.modules.get(path.stem)
    if known is not None and Path(getattr(known, "__file__", None) or "").resolve() == path:
        return known  # A file beside it has imported it.
    # Use the file's own name, so that files beside it can import it. But if that name is taken, as by a file
    # called json.py, make up another.
    name = path.stem if known is None else f"_espy_{len(_modules)}_{path.stem}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f" at line {lines[-1]}" if lines else ""
        raise ValueError(f"{shown} failed to load{where}: {type(error).__name__}: {error}") from error
    return module
