"""The tags that tell MLflow's UI how to show an experiment that camshaft has created."""

import json
import time

_CHARTED = ("train/loss", "valid/loss", "train/lr")


def experiment_tags() -> dict[str, str]:
    return {
        # Without this tag, some versions of the UI guess between their pages for training and for traces.
        "mlflow.experimentKind": "custom_model_development",
        "mlflow.sharedViewState.losses": _losses_view(),
    }


def _losses_view() -> str:
    """A saved view that puts the losses first. The UI's own order is alphabetical, which puts them nearly last.

    MLflow does not document this format, so a test opens the view in a browser. The UI adds the other charts.
    """
    section = {"uuid": "losses", "name": "Losses", "display": True, "isReordered": True, "deleted": False}
    chart = {"type": "LINE", "metricSectionId": "losses", "deleted": False, "isGenerated": False}
    axes = {"xAxisKey": "step", "yAxisKey": "metric", "scaleType": "linear", "xAxisScaleType": "linear"}
    shared = {"runsCountToCompare": 10, "lineSmoothness": 0, "useGlobalXaxisKey": True, "useGlobalLineSmoothing": True}
    state = {
        "compareRunSections": [section],
        "compareRunCharts": [{"uuid": name, "metricKey": name, **chart, **axes, **shared} for name in _CHARTED],
        "isAccordionReordered": True,
        "selectedColumns": ["metrics.`train/loss`", "metrics.`valid/loss`", "params.`optimizer.lr`"],
    }
    return json.dumps({"name": "Losses", "createdAt": int(time.time() * 1000), "state": json.dumps(state)})
