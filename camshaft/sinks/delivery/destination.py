"""Which store, experiment and run a training belongs to, decided without importing mlflow."""

import os
import sys
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from camshaft.common.credentials import without_credentials
from camshaft.common.notices import notify

_DEFAULT_URI = "sqlite:///mlflow.db"


def choose_uri(given: str | None) -> str:
    # mlflow.set_tracking_uri and mlflow.set_experiment set their environment variables too.
    uri = given or os.environ.get("MLFLOW_TRACKING_URI") or _DEFAULT_URI
    check_uri(uri)
    return uri


def check_uri(uri: object) -> None:
    if isinstance(uri, str):
        if uri.rstrip("/") in ("sqlite:", "sqlite:///:memory:"):
            raise ValueError(f"A database in memory would vanish with the run. Use {_DEFAULT_URI}.")
        if ("://" in uri and not uri.startswith("file:")) or uri.startswith(("databricks", "arn:")):
            return
        if os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("true", "1"):
            return
    shown = without_credentials(f"://{uri}")[3:]
    raise ValueError(
        f"The tracking URI must name a server (http://host:5000) or a database ({_DEFAULT_URI}), "
        f"not {shown!r}. MLflow no longer keeps runs in a plain folder."
    )


def sqlite_file(uri: str) -> Path | None:
    prefix = "sqlite:///"
    return Path(uri.removeprefix(prefix).partition("?")[0]) if uri.startswith(prefix) else None


def choose_run(uri: str, experiment: str | None, parent_run_id: str | None) -> dict[str, Any]:
    """The fields of a spool's header that say which run to log to."""
    experiment_id = None if experiment else os.environ.get("MLFLOW_EXPERIMENT_ID")
    active = None if parent_run_id else _active_run_id(uri)
    fields = {
        "experiment": experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME"),
        "experiment_id": experiment_id,
        "parent_run_id": parent_run_id,
        "mlflow_run_id": None if parent_run_id else active or os.environ.get("MLFLOW_RUN_ID"),
        # Whoever opened a run with mlflow.start_run() also ends it.
        "sets_status": active is None,
    }
    if uri.partition("://")[0] == "databricks":
        _check_for_databricks(fields)
    return fields


def _check_for_databricks(fields: dict[str, Any]) -> None:
    """Check the name now. Databricks would refuse it only when the sender asks, leaving a spool that is never sent."""
    name = fields["experiment"]
    if fields["mlflow_run_id"] or fields["experiment_id"] or (fields["parent_run_id"] and not name):
        return
    if not (name or "").startswith("/"):
        raise ValueError(
            f"On Databricks an experiment's name must be a path in the workspace, not {name or 'Default'!r}. "
            "Give a path, as in MLflowSink(experiment='/Shared/demo')."
        )


def _active_run_id(uri: str) -> str | None:
    mlflow = sys.modules.get("mlflow")
    run = mlflow.active_run() if mlflow else None
    if mlflow is None or run is None:
        return None
    if _store(mlflow.get_tracking_uri()) != _store(uri):
        notify(f"The active MLflow run is not in {without_credentials(uri)}, so a new run is made there.")
        return None
    return str(run.info.run_id)


def _store(uri: str) -> Path | str:
    file = sqlite_file(uri)
    return Path(unquote(str(file))).resolve() if file else without_credentials(uri).rstrip("/")
