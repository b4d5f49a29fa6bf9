"""Finding what a user names: a module, a file, something in either, or a shared library."""

import importlib
import importlib.util
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from trtconform._util.user_code import refusing_exit
from trtconform.errors import InputError, TrtconformError
from trtconform.plugins.plugin import Library

_LIBRARY = re.compile(r"(?P<path>.*?\.(?:so(?:\.\d+)*|dll))(?::(?P<init>\w*)(?::(?P<namespace>.*))?)?", re.IGNORECASE)


def resolve(text: str, folder: Path | None = None) -> Any:
    """``lib.so[:INIT[:NAMESPACE]]``, ``module[:NAME]`` or ``file.py[:NAME]``. Paths are relative to `folder`."""
    folder = folder or Path.cwd()
    if library := library_in(text, folder):
        return library
    where, _, name = text.rpartition(":") if ":" in text else (text, "", "")
    found: Any = _import(where, folder)
    for part in filter(None, name.split(".")):
        if not hasattr(found, part):
            own = [each for each, value in vars(found).items() if each[0] != "_" and not inspect.ismodule(value)]
            raise InputError(f"{where} has no {name!r}. It has: {', '.join(own) or 'nothing'}.")
        found = getattr(found, part)
    return found


def library_in(text: str, folder: Path | None = None) -> Library | None:
    """The shared library that a text names, if it names one."""
    match = _LIBRARY.fullmatch(text)
    if match is None:
        return None
    path = (folder or Path.cwd()) / Path(match["path"]).expanduser()
    return Library(path, match["init"] or None, match["namespace"] or "")


def _import(where: str, folder: Path) -> ModuleType:
    try:
        with refusing_exit():
            if where.lower().endswith(".py"):
                return _import_file((folder / Path(where).expanduser()).resolve())
            return importlib.import_module(where)
    except TrtconformError:
        raise
    except Exception as error:  # the user's code
        raise InputError(
            f"cannot import {where}: {type(error).__name__}: {error}. Name a module, a .py file or a .so library."
        ) from error


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"there is no file {path}. Check the path.")
    for module in list(sys.modules.values()):
        if vars(module).get("__file__") == str(path) if isinstance(module, ModuleType) else False:
            return module
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(sys.modules)}"
    spec = importlib.util.spec_from_loader(name, importlib.machinery.SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for the modules beside it
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def locate(kind: type) -> str:
    """The text by which another process finds a class."""
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    if "<locals>" in kind.__qualname__ or not file:
        raise InputError(
            f"a fresh process cannot import {kind.__qualname__}. Define it at the top level of a module or file."
        )
    parts = kind.__module__.split(".")
    relative = Path(*parts, "__init__.py") if Path(file).stem == "__init__" else Path(*parts[:-1], f"{parts[-1]}.py")
    importable = any(Path(entry, relative).absolute() == Path(file).absolute() for entry in sys.path)
    return f"{kind.__module__ if importable else file}:{kind.__qualname__}"
