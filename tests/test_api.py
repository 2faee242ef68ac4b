"""Programs written against a release must keep working. `python -m tests.test_api` prints today's API."""

import argparse
import enum
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

from ignite.engine import State as IgniteState

from camshaft import Events, State
from camshaft.cli import build_parser

MODULES = ["camshaft", "camshaft.handlers", "camshaft.sinks", "camshaft.ensemble", "camshaft.checks", "camshaft.kit"]


def public_objects():
    modules = map(importlib.import_module, MODULES)
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


def signature(function):
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"
    ]
    return re.sub(" at 0x[0-9a-f]+", "", str(inspect.Signature(parameters)))


def members(cls):
    """Our own public methods. Listeners are the engine's to call."""
    for name, member in inspect.getmembers(cls, inspect.isfunction):
        ours = member.__module__.startswith("camshaft") and not hasattr(member, "camshaft_events")
        if ours and not name.startswith("_"):
            yield name, member


def api():
    for name, value in public_objects().items():
        if value is Events or isinstance(value, enum.EnumType):
            yield from (f"{name}.{member.name}" for member in value)
        elif isinstance(value, type) and value.__name__ == name.split(".")[-1]:
            own = value.__init__.__module__.startswith("camshaft") if inspect.isfunction(value.__init__) else False
            yield name + (signature(value.__init__) if own else "")
            yield from (f"{name}.{method}{signature(function)}" for method, function in members(value))
            if ".kit." in name:
                properties = [key for key, member in vars(value).items() if isinstance(member, property)]
                yield from (f"{name}.{key}" for key in (*getattr(value, "_fields", ()), *properties))
        else:
            yield name + signature(value)
    state = State()
    for label, value in (("state", state), ("state.window", state.window), ("state.layout", state.layout)):
        yield from (
            f"{label}.{name}" for name in dir(value) if not name.startswith("_") and name not in vars(IgniteState)
        )
    (_, own), *commands = arguments_by_command().items()
    yield " ".join(["$ camshaft", *(flag for action in own for flag in action.option_strings)])
    for command, actions in commands:
        yield " ".join([f"$ {command}", *(f"{(a.option_strings or [a.dest])[-1]}={a.default}" for a in actions[1:])])


def arguments_by_command():
    found, add_argument = {}, argparse.ArgumentParser.add_argument

    def record(parser, *args, **kwargs):
        found.setdefault(parser.prog, []).append(add_argument(parser, *args, **kwargs))

    with patch.object(argparse.ArgumentParser, "add_argument", record):
        build_parser()
    return found


def test_the_api_is_the_recorded_one():
    recorded = Path(__file__).with_name("api.txt").read_text().splitlines()
    today = subprocess.check_output([sys.executable, "-m", "tests.test_api"], text=True, cwd=Path(__file__).parents[1])
    assert today.splitlines() == recorded


if __name__ == "__main__":
    print(*api(), sep="\n")
