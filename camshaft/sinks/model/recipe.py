"""All that a logged model needs beside its weights, as plain values for the spool."""

import hashlib
import json
import platform
import subprocess
import sys
import tempfile
from contextlib import AbstractContextManager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from camshaft.common import checksum
from camshaft.common.credentials import scrub
from camshaft.common.notices import notify
from camshaft.kit import Run
from camshaft.sinks.model import source, unsaved
from camshaft.sinks.model.calls import noting_the_training_call
from camshaft.sinks.model.fitting import fit

_TRIAL_SECONDS = 900
_ALWAYS_NEEDED = {"mlflow", "numpy", "safetensors", "torch"}


class Recipe:
    """Making one refuses a factory that does not fit. `notes` is saved with the run."""

    def __init__(self, factory: Any, run: Run, notes: dict[str, Any]) -> None:
        building = source.factory_module(factory)
        serving = Path(__file__).with_name("serving.py").read_text(encoding="utf-8")
        # Named after their contents, so that one process can load several models.
        self._factory, self._loader = f"camshaft_factory_{_digest(building)}", f"camshaft_serving_{_digest(serving)}"
        checking = Path(checksum.__file__).read_text(encoding="utf-8")
        self._checksum = f"camshaft_checksum_{_digest(checking)}"
        self._fit = fit(self._factory, building, run.state.model, run.state.device)
        # The files are read now, since they may be edited while the run trains.
        own, self._packages = source.imported_by(building, self._fit.modules)
        self._code = {
            **own,
            f"{self._factory}.py": building,
            f"{self._loader}.py": serving,
            f"{self._checksum}.py": checking,
        }
        self._run, self._notes, self._key = run, notes, f"call of {self._fit.prefix}"
        self._unsaved, key = unsaved.marks(self._fit.trained), f"unsaved tensors of {self._fit.prefix}"
        self._first_unsaved = notes[key] = notes.get(key, self._unsaved) if run.state.resumed else self._unsaved
        if "camshaft" in self._packages:
            notify("model_factory's code imports camshaft, so install camshaft wherever the logged model is loaded.")

    def watching(self) -> AbstractContextManager[None]:
        return noting_the_training_call(self._run, self._fit.trained, self._note)

    def _note(self, call: dict[str, Any]) -> None:
        if call["merit"] >= self._notes.get(self._key, {}).get("merit", 0):  # a resume may begin in another's turn
            self._notes[self._key] = call

    def finish(self) -> dict[str, Any]:
        """Try the code in a fresh process, and return the recipe. Call it once training is over."""
        noted = self._notes.get(self._key, {"problem": "no training step called it in this run"})
        config: dict[str, Any] = {"factory": self._factory, "prefix": self._fit.prefix, "ties": self._fit.ties}
        config |= {"call": noted.get("call"), "inputs": noted.get("inputs", {}), "checksum": self._checksum}
        signature, not_rebuilt = self._try(config)
        if logged := unsaved.for_the_log(self._fit.trained, self._first_unsaved, not_rebuilt):
            config["unsaved"] = logged
        if "problem" in noted:
            notify(f"The model in MLflow has no signature, since {noted['problem']}.")
        elif signature is None:  # then only the batch's size is taken to vary
            sized = config["inputs"].items()
            signature = {"inputs": {name: _any_batch(spec) for name, spec in sized}, "outputs": {}}
        if signature:
            config["inputs"] = signature["inputs"]
        return {
            "loader": self._loader,
            "code": self._code,
            "config": config,
            "signature": signature or None,
            "python": platform.python_version(),
            "requirements": _requirements(self._packages | _ALWAYS_NEEDED),
        }

    def _try(self, config: dict[str, Any]) -> tuple[Any, list[str]]:
        """Return the signature or None, and the unsaved tensors of which the factory makes other values."""
        with tempfile.TemporaryDirectory(prefix="camshaft-") as name:
            folder = Path(name)
            for path, text in self._code.items():
                (folder / "code" / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / "code" / path).write_text(text, encoding="utf-8")
            (folder / "serving.json").write_text(json.dumps(config))
            (folder / "unsaved.json").write_text(json.dumps(self._unsaved))
            why, found = _failure_of_trial(name, self._loader), folder / "not_rebuilt.json"
            not_rebuilt = json.loads(found.read_bytes()) if found.exists() else []
            if why is None:
                return json.loads((folder / "signature.json").read_bytes()), not_rebuilt
        notify(
            "The model is logged, but may not load or predict: model_factory's model failed in a fresh process, "
            f"on inputs filled with ones. {scrub(why)[:400]}"
        )
        return None, not_rebuilt


def _failure_of_trial(folder: str, loader: str) -> str | None:
    command = [sys.executable, "-P", str(Path(__file__).with_name("trial.py")), folder, loader]
    try:
        trial = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TRIAL_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return type(error).__name__
    if trial.returncode == 0:
        return None
    return trial.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {trial.returncode}"


def _any_batch(spec: dict[str, Any]) -> dict[str, Any]:
    return {**spec, "shape": [-1, *spec["shape"][1:]] if spec["shape"] else []}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _requirements(packages: set[str]) -> list[str]:
    by_package = metadata.packages_distributions() if packages - _ALWAYS_NEEDED else {}
    pins = set()
    for package in packages:
        for name in [package] if package in _ALWAYS_NEEDED else by_package.get(package, [package]):
            with suppress(metadata.PackageNotFoundError):
                installed = metadata.distribution(name)
                pin = f"{name}=={installed.version.partition('+')[0]}"  # no index has a version such as 2.9+cpu
                # What came from a clone or a URL may share its name with a stranger's package in the index.
                pins.add(f"# {pin} came from no index" if installed.read_text("direct_url.json") else pin)
    return sorted(pins)
