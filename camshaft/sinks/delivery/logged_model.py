"""A checkpoint as one of MLflow's logged models. It is staged as a folder in the spool, and then sent."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus, Metric, Run
from mlflow.exceptions import MlflowException

from camshaft.common.paths import Location
from camshaft.sinks.delivery.lifeline import Lifeline
from camshaft.sinks.delivery.remote import legal_key

NAME = "model"
_TAG = "camshaft.model"
_NOTE = "note.json"
_CODE = re.compile(r"(\w+/)*\w+\.py")


def stage(folder: Path, weights: Path, checkpoint: Location, record: Mapping[str, Any]) -> str:
    """Fill a folder with the model's files and a note for `send`. Returns what tells this model from others."""
    manifest, recipe = json.loads((checkpoint / "manifest.json").read_bytes()), record.get("recipe")
    files = {} if recipe is None else _files(recipe)
    for path, text in files.items():
        (folder / NAME / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / NAME / path).write_text(text, encoding="utf-8")
    (folder / NAME / "data").mkdir(parents=True, exist_ok=True)
    try:
        os.link(weights, folder / NAME / "data/model.safetensors")
    except OSError:  # a file system without hard links
        shutil.copyfile(weights, folder / NAME / "data/model.safetensors")
    with weights.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(json.dumps([manifest["step"], recipe and recipe["code"], recipe and recipe["signature"]]).encode())
    note = {
        "identity": digest.hexdigest()[:32],
        "step": manifest["step"],
        "weights": manifest["scored_weights"],
        "scores": dict.fromkeys(record.get("validated", ())) | manifest["scores"],
        "recipe": recipe and {key: recipe[key] for key in ("loader", "python", "signature")},
    }
    (folder / _NOTE).write_text(json.dumps(note))
    return str(note["identity"])


def _files(recipe: Mapping[str, Any]) -> dict[str, str]:
    if not all(map(_CODE.fullmatch, recipe["code"])):
        raise ValueError("A path of its code could leave the model's folder.")
    pip = recipe["requirements"]
    needs = [f"python={recipe['python']}", "pip", {"pip": pip}]
    conda = {"name": "mlflow-env", "channels": ["conda-forge"], "dependencies": needs}
    python = {"python": recipe["python"], "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    return {
        **{f"code/{path}": text for path, text in recipe["code"].items()},
        "data/serving.json": json.dumps(recipe["config"], indent=1),
        "requirements.txt": "".join(f"{line}\n" for line in pip),
        "conda.yaml": json.dumps(conda, indent=1),  # JSON is YAML
        "python_env.yaml": json.dumps(python, indent=1),
    }


def send(folder: Path, client: MlflowClient, run_id: str, lifeline: Lifeline) -> str | None:
    """Return the logged model's id. Each part first looks for what an earlier try has done, so none is done twice."""
    note, run = json.loads((folder / _NOTE).read_bytes()), client.get_run(run_id)
    try:
        model = _find_or_create(client, run, note)
    except MlflowException as error:
        if error.error_code != "ENDPOINT_NOT_FOUND":
            raise
        lifeline.say("This MLflow server has no logged models, so it gets only the weights. Upgrade it to MLflow 3.")
        return None
    if model.status == LoggedModelStatus.READY:
        return str(model.model_id)
    _describe(model, run_id, note["recipe"], folder / NAME)
    client.log_model_artifacts(model.model_id, str(folder / NAME))
    linked = {metric.key for metric in model.metrics or ()}
    for name, value in note["scores"].items():
        if legal_key(name) not in linked and legal_key(name) in run.data.metrics:
            _link(client, run_id, model, legal_key(name), value, note["step"])
            lifeline.progress()
    if all(each.model_id != model.model_id for each in (run.outputs.model_outputs if run.outputs else ())):
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, note["step"])])
    client.finalize_logged_model(model.model_id, "READY")
    return str(model.model_id)


def _find_or_create(client: MlflowClient, run: Run, note: Mapping[str, Any]) -> LoggedModel:
    experiment, run_id = run.info.experiment_id, run.info.run_id
    mark = hashlib.sha256(f"{run_id} {note['identity']}".encode()).hexdigest()[:32]
    for model in client.search_logged_models([experiment], f"tags.`{_TAG}` = '{mark}'", max_results=1):
        return client.get_logged_model(model.model_id)
    tags = {_TAG: mark, "camshaft.step": str(note["step"]), "camshaft.weights": note["weights"]}
    return client.create_logged_model(experiment, NAME, run_id, tags, dict(run.data.params))


def _link(client: MlflowClient, run_id: str, model: LoggedModel, key: str, value: float | None, step: int) -> None:
    """Log the run's own point again with the model's id, which adds no point to the run."""
    points = [point for point in client.get_metric_history(run_id, key) if point.step == step]
    # The checkpoint's value counts: after a resume, the run keeps the first attempt's values of a step.
    same = [point for point in points if value in (None, point.value)]
    if same:
        value, when = max(same, key=lambda point: point.timestamp).value, max(point.timestamp for point in same)
    elif value is None:
        return
    else:
        when = model.creation_timestamp
    client.log_batch(run_id, metrics=[Metric(key, value, when, step, model_id=model.model_id)], synchronous=True)


def _describe(model: LoggedModel, run_id: str, recipe: Mapping[str, Any] | None, folder: Path) -> None:
    """Write the file MLmodel."""
    from mlflow.models import Model, ModelSignature
    from mlflow.types import Schema, TensorSpec

    def schema(specs: Mapping[str, Any]) -> Schema | None:
        tensors = [TensorSpec(np.dtype(spec["dtype"]), spec["shape"], name or None) for name, spec in specs.items()]
        return Schema(list(tensors)) if tensors else None

    description = Model(model.artifact_location, run_id, model_uuid=model.model_id, model_id=model.model_id)
    description.model_size_bytes = (folder / "data/model.safetensors").stat().st_size
    description.add_flavor("camshaft", weights="data/model.safetensors")
    if recipe is not None:
        description.add_flavor(
            "python_function",
            loader_module=recipe["loader"],
            python_version=recipe["python"],
            data="data",
            code="code",
            env={"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        )
        if signature := recipe["signature"]:
            description.signature = ModelSignature(schema(signature["inputs"]), schema(signature["outputs"]))
    description.save(str(folder / "MLmodel"))
