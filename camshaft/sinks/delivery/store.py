"""Opening the tracking store, and finding or making the run in it."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run, ViewType

from camshaft.sinks.delivery.destination import sqlite_file
from camshaft.sinks.delivery.lifeline import Lifeline
from camshaft.sinks.delivery.views import experiment_tags
from camshaft.sinks.values import encodable

RUN_TAG = "camshaft.run_id"


def connect(uri: str, scratch: Path, lifeline: Lifeline) -> MlflowClient:
    database = sqlite_file(uri)
    with lifeline.working_on("opening the store", seconds=300 if database else 20):
        # A URI with escapes names a file that only SQLAlchemy can be sure of.
        if database is not None and "%" not in uri and not os.path.lexists(database):
            _create_database(database, scratch)
        return MlflowClient(uri)


def _create_database(database: Path, scratch: Path) -> None:
    """Build the database elsewhere, since one that is half made, or made by two processes at once, never opens."""
    with tempfile.TemporaryDirectory(prefix="camshaft-") as folder:
        MlflowClient(f"sqlite:///{folder}/mlflow.db").search_experiments(max_results=1)
        database.parent.mkdir(parents=True, exist_ok=True)
        draft = database.with_name(f"{database.name}.{scratch.name}")
        try:
            shutil.copyfile(Path(folder, "mlflow.db"), draft)
            with suppress(FileExistsError):
                try:
                    os.link(draft, database)  # unlike a rename, this never replaces another's database
                except OSError:
                    if not database.exists():  # a file system without hard links
                        draft.rename(database)
        finally:
            draft.unlink(missing_ok=True)


def open_run(client: MlflowClient, header: Mapping[str, Any], lifeline: Lifeline) -> Run:
    run = _find_or_create_run(client, header)
    if run.info.lifecycle_stage == "active":
        return run
    client.restore_run(run.info.run_id)  # a new run would lack the params and the points so far
    lifeline.say(f"The MLflow run {run.info.run_name!r} was deleted, and is restored because there is more to record.")
    return client.get_run(run.info.run_id)


def _find_or_create_run(client: MlflowClient, header: Mapping[str, Any]) -> Run:
    if header.get("mlflow_run_id"):
        return client.get_run(header["mlflow_run_id"])
    # A resumed run stays where it began, whichever experiment is named now.
    if header.get("resumed") and (run := _find(client, header["run_id"], _all_experiments(client))):
        return run
    experiment_id = _experiment_id(client, header)
    if run := _find(client, header["run_id"], [experiment_id]):
        return run
    tags = {RUN_TAG: header["run_id"]}
    if header.get("parent_run_id"):
        tags["mlflow.parentRunId"] = header["parent_run_id"]
    if header.get("rewound_from"):
        tags["camshaft.rewound_from"] = header["rewound_from"]
        tags["camshaft.rewound_to_step"] = str(header["step"])
        if earlier := _find(client, header["rewound_from"], _all_experiments(client)):
            tags["camshaft.rewound_from_mlflow_run"] = earlier.info.run_id
    name = encodable(header["run_name"]) if header.get("run_name") else None
    return client.create_run(experiment_id, int(header["time"] * 1000), tags, name)


def _find(client: MlflowClient, run_id: str, experiment_ids: list[str]) -> Run | None:
    query = f"tags.`{RUN_TAG}` = '{run_id}'"
    for view in (ViewType.ACTIVE_ONLY, ViewType.DELETED_ONLY):
        for start in range(0, len(experiment_ids), 100):
            for run in client.search_runs(experiment_ids[start : start + 100], query, view, max_results=1):
                return client.get_run(run.info.run_id)
    return None


def _all_experiments(client: MlflowClient) -> list[str]:
    ids: list[str] = []
    token = None
    while True:
        page = client.search_experiments(page_token=token)
        ids += [experiment.experiment_id for experiment in page]
        if not (token := page.token):
            return ids


def _experiment_id(client: MlflowClient, header: Mapping[str, Any]) -> str:
    if header.get("experiment_id"):
        return str(header["experiment_id"])
    if header.get("parent_run_id") and not header.get("experiment"):
        return str(client.get_run(header["parent_run_id"]).info.experiment_id)
    name = encodable(header.get("experiment") or "Default")
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        return client.create_experiment(name, tags=experiment_tags())
    if experiment.lifecycle_stage != "active":
        remedy = f"mlflow experiments restore --experiment-id {experiment.experiment_id}"
        raise ValueError(f"The experiment {name!r} was deleted. Bring it back with: {remedy}")
    return str(experiment.experiment_id)
