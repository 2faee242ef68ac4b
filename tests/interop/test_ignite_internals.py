"""What camshaft relies on of ignite's private names is checked before its first use."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import ignite
import pytest
from ignite.engine import Engine

import camshaft
from camshaft.compat import ignite_internals

USED = sorted(set(re.findall(r"(?:engine|wrapper)\.(_[a-z][a-z_]+)", inspect.getsource(ignite_internals))))


def step(engine, batch):
    return batch


@pytest.mark.parametrize("name", [name for name in USED if name != "_internal_run_legacy"])  # that is only replaced
def test_a_release_that_renames_one_is_refused_by_name(name, monkeypatch):
    source, names = re.sub(rf"\b{name}\b", "_renamed", inspect.getsource(ignite.engine.engine)), {"__name__": "later"}
    exec(source, names)
    monkeypatch.setattr(ignite_internals, "Engine", names["Engine"])
    with pytest.raises(RuntimeError, match=rf'private .*{name}\b.*pip install "pytorch-ignite==0.5.5"'):
        ignite_internals.check_ignite.__wrapped__()


def test_the_check_comes_with_the_first_engine_and_not_with_the_import():
    code = "import ignite, camshaft; del ignite.engine.Engine._is_done; print('imported'); camshaft.Engine(max)"
    result = subprocess.run(
        [sys.executable, "-c", code.replace("max", "lambda e, b: 0")], capture_output=True, text=True
    )
    assert result.stdout == "imported\n" and "camshaft relies on the private" in result.stderr


def test_no_other_module_uses_them():
    names = {name for name in [*dir(Engine), *vars(Engine(step))] if re.fullmatch("_[a-z_]+[a-z]", name)} - {
        "_abc_impl"
    }
    pattern = re.compile(rf"\.({'|'.join(names)})\b")
    users = [path.name for path in Path(camshaft.__file__).parent.rglob("*.py") if pattern.search(path.read_text())]
    assert users == ["ignite_internals.py"]
