"""The code that another process needs in order to call a model's factory."""

import ast
import os
import symtable
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib.util import decode_source, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from camshaft.common.credentials import scrub_settings

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LAZY = "from __future__ import annotations\n"
_SCRIPTS = ("__main__", "__mp_main__")
_USE_PARTIAL = "To give it settings, pass functools.partial(build_model, width=args.width)."


def check_factory(factory: Any) -> None:
    """Refuse what no other process could call."""
    function, args, kwargs = _parts(factory)
    name = getattr(function, "__qualname__", None)
    if isinstance(function, torch.nn.Module) or not callable(function) or name is None:
        raise TypeError(f"model_factory must be a function that builds the model, not a {type(function).__name__}.")
    found: Any = sys.modules.get(function.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    if found != function:
        raise ValueError(
            f"model_factory is {name}, which another process cannot import. "
            f"Define it with `def` at the top level of your script or of a module. {_USE_PARTIAL}"
        )
    for key, value in (*enumerate(args), *kwargs.items()):
        if _literal(str(key), value) is None:
            raise ValueError(
                f"model_factory's argument {key} is a {type(value).__name__}, which cannot be written down as code. "
                "Give it numbers, text, or lists and dicts of them, and make anything else within the function."
            )
    if function.__module__ in _SCRIPTS and not os.path.isfile(getattr(sys.modules["__main__"], "__file__", "")):
        raise ValueError(
            f"model_factory is {name}, which has no source file, as in a notebook. "
            "Put it and the model's classes in a .py file, and import it from there."
        )


def factory_module(factory: Any) -> str:
    """The source of a module whose `build_the_model()` calls the factory.

    Of a script, it has only the definitions that the factory needs, so that importing it trains nothing.
    """
    function, args, kwargs = _parts(factory)
    name, top = function.__qualname__, function.__qualname__.partition(".")[0]
    if function.__module__ in _SCRIPTS:
        definitions = _Script(sys.modules[function.__module__]).needed_by(top)
    else:
        definitions = f"from {function.__module__} import {top}"
    arguments = [*(_literal("", each) for each in args), *(f"{k}={_literal(k, each)}" for k, each in kwargs.items())]
    call = f"{name}({', '.join(map(str, arguments))})"
    future = _LAZY if definitions.startswith(_LAZY) else ""  # which must come first
    body = definitions.removeprefix(_LAZY)
    return f"{future}import torch as _torch\n{body}\n\n\ndef build_the_model():\n    return {call}\n"


def _parts(factory: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    return (factory.func, factory.args, factory.keywords) if isinstance(factory, partial) else (factory, (), {})


def _literal(name: str, value: Any) -> str | None:
    """Code that makes the value, or None."""
    if isinstance(value, torch.dtype | torch.device):
        return f"_{value}" if isinstance(value, torch.dtype) else f"_torch.{value!r}"
    try:
        again = ast.literal_eval(code := repr(value))
    except (ValueError, SyntaxError, TypeError):
        return None
    if "***" in str(scrub_settings({name: value})) and "***" not in code:
        raise ValueError(
            f"model_factory needs {name or 'an argument'}, which looks like a secret and would be uploaded with the "
            "model's code. Read it from the environment within the function."
        )
    return code if type(again) is type(value) else None


class _Script:
    def __init__(self, module: ModuleType) -> None:
        self._values, self._package = vars(module), module.__package__
        self._statements = list(_top_level(ast.parse(Path(module.__file__ or "").read_bytes())))

    def needed_by(self, name: str) -> str:
        lines: list[str] = []
        definitions: list[ast.stmt] = []
        waiting, seen = [name], {name}
        is_lazy = any(isinstance(each, ast.ImportFrom) and each.module == "__future__" for each in self._statements)
        while waiting:
            name = waiting.pop()
            if (definition := self._definition(name)) is None:
                lines += self._bindings(name)
                continue
            definitions.append(definition)
            used = _globals_of(symtable.symtable(_LAZY * is_lazy + ast.unparse(definition), "<factory>", "exec"))
            new = {each for each in used if each in self._values and not each.startswith("__")} - seen
            waiting += sorted(new)
            seen |= new
        ordered = sorted(definitions, key=lambda each: each.lineno)
        return _LAZY * is_lazy + "\n\n\n".join(["\n".join(sorted(set(lines))), *map(ast.unparse, ordered)])

    def _definition(self, name: str) -> ast.stmt | None:
        value = self._values[name]
        if getattr(value, "__module__", None) not in _SCRIPTS or getattr(value, "__qualname__", None) != name:
            return None
        found = [each for each in self._statements if isinstance(each, _DEFINITIONS) and each.name == name]
        if len(found) > 1:
            raise ValueError(f"model_factory needs {name}, which the script defines twice. Give each its own name.")
        return next(iter(found), None)

    def _bindings(self, name: str) -> list[str]:
        """Statements that give a global name its present value."""
        value = self._values[name]
        if isinstance(value, ModuleType) and value.__name__ not in _SCRIPTS:
            imports = [alias.name for each in self._statements if isinstance(each, ast.Import) for alias in each.names]
            inner = [each for each in imports if each.startswith(f"{name}.") and each in sys.modules]
            return [
                f"import {value.__name__}" + f" as {name}" * (value.__name__ != name),
                *(f"import {m}" for m in inner),
            ]
        if (code := _literal(name, value)) is not None:
            return [f"{name} = {code}"]
        places = [
            (resolve_name("." * each.level + (each.module or ""), self._package), alias.name.replace("*", name))
            for each in self._statements
            if isinstance(each, ast.ImportFrom) and (self._package or not each.level)
            for alias in each.names
        ]
        for module, inner_name in (*places, (getattr(value, "__module__", ""), getattr(value, "__qualname__", ""))):
            if module not in _SCRIPTS and getattr(sys.modules.get(module), "__dict__", {}).get(inner_name) is value:
                return [f"from {module} import {inner_name}" + f" as {name}" * (inner_name != name)]
        raise ValueError(
            f"model_factory uses the script's variable {name}, a {type(value).__name__}, which another process would "
            f"not have. Make it within the function. {_USE_PARTIAL}"
        )


def _top_level(node: ast.AST) -> Iterator[ast.stmt]:
    """The statements outside functions and classes, also those within `if` or `try`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, (*_DEFINITIONS, ast.expr)):
            yield from _top_level(child)


def _globals_of(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced())
    for child in table.get_children():
        yield from _globals_of(child)


def imported_by(source: str, more: Iterable[str]) -> tuple[dict[str, str], set[str]]:
    """Follow the imports of a module's source, and of `more` modules, through the user's own files.

    Returns those files by their paths, and the installed packages that they import.
    """
    files: dict[str, str] = {}
    packages: set[str] = set()
    waiting, seen = [*_imports(source, ""), *more], set(_SCRIPTS)
    while waiting:
        name = waiting.pop()
        module = sys.modules.get(name)
        if name in seen or module is None:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        file = getattr(module, "__file__", None)
        if file and file.endswith(".py") and _is_users(name, Path(file)):
            path = name.replace(".", "/") + ("/__init__.py" if hasattr(module, "__path__") else ".py")
            files[path] = decode_source(Path(file).read_bytes())
            waiting += _imports(files[path], module.__package__ or "")
        elif file and name.partition(".")[0] not in sys.stdlib_module_names:
            packages.add(name.partition(".")[0])
    return files, packages


def _is_users(name: str, file: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & set(file.parts) or file.is_relative_to(
        sysconfig.get_path("stdlib")
    )
    return not installed and name.partition(".")[0] not in ("camshaft", "torch")  # which may run from a clone


def _imports(source: str, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package, in a branch that never runs
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
