"""Tries a model's code in a fresh process, and finds its signature: `python -P trial.py FOLDER LOADER`.

The batch that training saw gives each input's type and sizes. Trying other sizes tells which may vary.
"""

import importlib
import json
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

Specs = dict[str, dict[str, Any]]

_TARGETS = {"label", "labels", "target", "targets", "y", "start_positions", "end_positions"}


def signature(predictor: Any, inputs: Specs) -> dict[str, Specs]:
    dtypes = {name: spec["dtype"] for name, spec in inputs.items()}

    def predict(shapes: Mapping[str, list[int]]) -> dict[str, np.ndarray]:
        torch.manual_seed(0)
        # Ones are valid as tokens, as classes, as lengths and as a mask.
        output = predictor.predict({name: np.ones(shape, dtypes[name]) for name, shape in shapes.items()})
        return output if isinstance(output, dict) else {"": output} if isinstance(output, np.ndarray) else {}

    def attempt(shapes: Mapping[str, list[int]]) -> dict[str, np.ndarray] | None:
        try:
            return predict(shapes)
        except Exception:
            return None

    first = shapes = {name: spec["shape"] for name, spec in inputs.items()}
    # Each size that works is kept for the later tries, so a large model never sees the whole batch.
    for axis, size in sorted({each for shape in first.values() for each in enumerate(shape)}):
        other = _resized(
            shapes, first, axis, size, 2 if axis == 0 and size > 2 else size // 2 if size > 3 else size + 1
        )
        shapes = other if attempt(other) is not None else shapes
    outputs = predict(shapes)

    needed = {name: shape for name, shape in shapes.items() if name.rpartition(".")[2] not in _TARGETS}
    if needed and needed != shapes and (without := attempt(needed)):
        has_loss = any(array.ndim == 0 for array in outputs.values())
        if has_loss or all(name in without and np.array_equal(without[name], a) for name, a in outputs.items()):
            shapes, outputs = needed, without

    larger = attempt({name: [s + (s != f) for s, f in zip(shapes[name], first[name], strict=True)] for name in shapes})
    others = larger or predict({name: first[name] for name in shapes})
    return {
        "inputs": {name: _spec(dtypes[name], shape, first[name]) for name, shape in shapes.items()},
        "outputs": {name: _spec(a.dtype.name, a.shape, others.get(name, a).shape) for name, a in outputs.items()},
    }


def _resized(
    shapes: dict[str, list[int]], first: dict[str, list[int]], axis: int, size: int, new: int
) -> dict[str, list[int]]:
    """Inputs that had the same size along an axis, as tokens and their mask have, change together."""
    return {
        name: [new if (at, first[name][at]) == (axis, size) else each for at, each in enumerate(shape)]
        for name, shape in shapes.items()
    }


def _spec(dtype: str, shape: Any, other: Any) -> dict[str, Any]:
    return {"dtype": dtype, "shape": [a if a == b else -1 for a, b in zip(shape, other, strict=False)]}


def not_rebuilt(model: torch.nn.Module, trained: Specs) -> list[str]:
    """The names of the run's unsaved tensors that have other values in a model that is newly built."""
    names, modules = [], dict(model.named_modules(remove_duplicate=False))
    for name, mark in trained.items():
        path, _, attribute = name.rpartition(".")
        own = getattr(modules.get(path), attribute, None)
        if isinstance(own, torch.Tensor) and list(own.shape) == mark["shape"]:  # any other is a cache
            cast = torch.empty(own.shape, dtype=getattr(torch, mark["dtype"])).copy_(own.detach())
            if zlib.crc32(cast.reshape(-1).view(torch.uint8).numpy().data) != mark["crc"]:
                names.append(name)
    return names


def main() -> None:
    folder, loader = Path(sys.argv[1]), sys.argv[2]
    sys.path.insert(0, str(folder / "code"))
    config = json.loads((folder / "serving.json").read_bytes())
    predictor = importlib.import_module(loader).Predictor(config)
    trained = json.loads((folder / "unsaved.json").read_bytes())
    (folder / "not_rebuilt.json").write_text(json.dumps(not_rebuilt(predictor.model, trained)))
    predictor.model.eval()
    found = signature(predictor, config["inputs"]) if config["call"] else {}
    (folder / "signature.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
