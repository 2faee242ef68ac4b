"""Loads a model for `mlflow.pyfunc.load_model`. It is copied into the model, so it must not import camshaft."""

import base64
import dataclasses
import importlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open


class Predictor:
    """Takes and returns numpy arrays: one, or a dict of them."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        with torch.random.fork_rng([]):
            built = importlib.import_module(config["factory"]).build_the_model()
        in_dict = isinstance(built, Mapping) or type(built) is torch.nn.ModuleDict
        self.model: torch.nn.Module = next(iter(built.values())) if in_dict else built
        #: The model's arguments in training, and the names of the tensors among them that a caller gives.
        self.call, self.inputs = config["call"], list(config["inputs"])

    def get_raw_model(self) -> torch.nn.Module:
        return self.model

    def predict(self, data: Any, params: Any = None) -> Any:
        if isinstance(data, Mapping):
            given = {name: self._tensor(array) for name, array in data.items()}
        else:
            given = {next(iter(self.inputs), ""): self._tensor(data)}
        if self.call is None:
            args, kwargs = ([], given) if isinstance(data, Mapping) else (list(given.values()), {})
        else:
            args, kwargs = _fill(self.call["args"], given), _fill(self.call["kwargs"], given)
        with torch.no_grad():
            output = self.model(*args, **kwargs)
        arrays = dict(_arrays(output, ""))
        is_named = isinstance(output, Mapping) or dataclasses.is_dataclass(output) or hasattr(output, "_fields")
        if not arrays:
            return output
        return arrays if is_named or len(arrays) > 1 else next(iter(arrays.values()))

    def _tensor(self, array: Any) -> torch.Tensor:
        tensor = torch.from_numpy(np.array(array, order="C"))
        weight = next((each for each in self.model.parameters() if each.is_floating_point()), torch.zeros(()))
        is_narrower = tensor.dtype == torch.float32 and weight.itemsize == 2  # numpy has no bfloat16
        return tensor.to(weight.device, weight.dtype if is_narrower else None)


def _fill(node: Mapping[str, Any], given: Mapping[str, torch.Tensor]) -> Any:
    """Rebuild an argument. A tensor that is not given, such as the labels, is left out."""
    if "tensor" in node:
        return given.get(node["tensor"])
    if "value" in node:
        return node["value"]
    if "dict" in node:
        present = {key: each for key, each in node["dict"].items() if "tensor" not in each or each["tensor"] in given}
        return {key: _fill(each, given) for key, each in present.items()}
    items = [_fill(each, given) for each in node["items"]]
    return tuple(items) if node["is_tuple"] else items


def _arrays(output: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(output, torch.Tensor):
        yield name, (output.float() if output.dtype == torch.bfloat16 else output).detach().cpu().numpy()
        return
    parts: Any = ()
    if isinstance(output, Mapping):
        parts = output.items()
    elif dataclasses.is_dataclass(output):
        parts = [(field.name, getattr(output, field.name)) for field in dataclasses.fields(output)]
    elif isinstance(output, tuple | list):
        parts = zip(getattr(output, "_fields", range(len(output))), output, strict=True)
    for key, part in parts:
        yield from _arrays(part, f"{name}.{key}" if name else str(key))


def _load_pyfunc(folder: str) -> Predictor:
    config = json.loads(Path(folder, "serving.json").read_bytes())
    predictor = Predictor(config)
    with safe_open(Path(folder, "model.safetensors"), "pt") as file:
        stored, weights = set(file.keys()), {}
        left_out = json.loads((file.metadata() or {}).get("camshaft.left_out", "{}"))
        for key, own in predictor.model.state_dict().items():
            # A tied weight is stored under one of its names only.
            names = [config["prefix"] + key, *config["ties"].get(key, ())]
            if found := [name for name in names if name in stored]:
                weights[key] = file.get_tensor(found[0])
            elif names[0] in left_out:
                _, dtype, fingerprint = left_out[names[0]]["<left out>"]
                checksum = importlib.import_module(config["checksum"]).checksum
                if int(checksum(own, (), getattr(torch, dtype))) % 2**64 != fingerprint:
                    raise ValueError(
                        f"The run did not save its frozen weights, and model_factory makes another {key} than the run "
                        "had. Have the factory load the same base weights."
                    )
                weights[key] = own
    predictor.model.load_state_dict(weights)
    for name, saved in config.get("unsaved", {}).items():  # such as a random buffer that is not persistent
        path, _, attribute = name.rpartition(".")
        module = predictor.model.get_submodule(path)
        values = torch.frombuffer(bytearray(base64.b64decode(saved["base64"])), dtype=getattr(torch, saved["dtype"]))
        setattr(module, attribute, values.view(saved["shape"]).to(getattr(module, attribute)))
    predictor.model.eval()
    return predictor
