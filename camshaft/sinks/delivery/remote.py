"""One run in MLflow, and the rules under which it accepts things."""

import re
import sys
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from camshaft.sinks.delivery.lifeline import Lifeline
from camshaft.sinks.delivery.reader import Point
from camshaft.sinks.delivery.store import RUN_TAG, open_run
from camshaft.sinks.incidents import NEVER_REPEATED, PREFIX
from camshaft.sinks.values import encodable, file_name, fingerprint

_ATTEMPT_TAG = "camshaft.attempt_started"
_TALLIED = {PREFIX + kind for kind in NEVER_REPEATED}
_LONGEST_KEY = 220  # of MLflow's 250; the rest is for our prefixes and suffixes
_LONGEST_VALUE = {"params": 6000, "tags": 8000}
_SETTINGS_PER_REQUEST = 10  # long values in wide characters must stay under a megabyte


@lru_cache(maxsize=4096)
def legal_key(name: str) -> str:
    """A key that MLflow takes. A changed one ends in a checksum, so that no two names merge."""
    parts = re.sub(r"[^\w/.\- :]", "_", name)[:_LONGEST_KEY].split("/")
    key = re.sub(r"^\.\.", "_", "/".join(part for part in parts if part not in ("", ".", "..")))
    return name if name and key == name else f"{key[: _LONGEST_KEY - 9]}-{fingerprint(name)}"


def _stored(metric: Metric) -> str:
    """The value as MLflow keeps it, in a form in which NaN equals NaN."""
    return repr(min(max(float(metric.value), -sys.float_info.max), sys.float_info.max))


class RemoteRun:
    """The run as one segment of the spool sees it. Discard it after any failure."""

    def __init__(self, client: MlflowClient, header: Mapping[str, Any], lifeline: Lifeline) -> None:
        self.client, self._header, self._lifeline = client, header, lifeline
        run = open_run(client, header, lifeline)
        self.id: str = run.info.run_id
        self._params: dict[str, str] = dict(run.data.params)
        self._tags: dict[str, str] = dict(run.data.tags)
        self._new_params: dict[str, str] = {}
        self._new_tags: dict[str, str] = {}
        self._begun = False
        # A spool from another node may come after the attempt that followed it. It fills the gaps then,
        # and leaves the status and the tags alone.
        self.superseded = float(self._tags.get(_ATTEMPT_TAG, 0)) > header["time"]
        self._sets_status = header.get("sets_status", True) and not self.superseded
        self._latest: dict[str, Metric] = {}
        self._recorded: dict[str, set[int]] = {}
        self._tallies: dict[str, dict[int, float]] = {}
        # A run that the user hands us may hold another training's steps, which are no repeats of ours.
        self._continues = header.get("resumed") and not header.get("rewound_from")
        if not header.get("mlflow_run_id") or self._continues or self.superseded:
            self._latest = {metric.key: Metric.from_proto(metric) for metric in run.data.to_proto().metrics}

    @property
    def is_blank(self) -> bool:
        """Whether nothing has been sent to this run yet."""
        return not self._begun and _ATTEMPT_TAG not in self._tags

    def begin(self) -> None:
        if self._begun or self.superseded:
            return
        self._begun = True
        self._tell_of_a_setback()
        self._new_tags |= {RUN_TAG: self._header["run_id"], _ATTEMPT_TAG: repr(self._header["time"])}
        if self._sets_status:
            self.client.update_run(self.id, status="RUNNING")
        if self._tags.pop("camshaft.stop_reason", None) is not None:
            self.client.delete_tag(self.id, "camshaft.stop_reason")

    def _tell_of_a_setback(self) -> None:
        """The folder may be a backup put back in its place, or a copy that could not be told from a move."""
        header, last = self._header, re.search(r"step_(\d+)$", self._tags.get("camshaft.checkpoint.last", ""))
        is_new_attempt = self._tags.get(_ATTEMPT_TAG) != repr(header["time"])
        if last and int(last[1]) > header["step"] and is_new_attempt and self._tags.get(RUN_TAG) == header["run_id"]:
            self._lifeline.say(
                f"This run resumes at step {header['step']}, but has saved step {int(last[1])} before. For the steps "
                "that are trained again, MLflow keeps the earlier values. To get a new MLflow run, copy the "
                "checkpoint's folder into a new directory and train there."
            )

    def end(self, ending: Mapping[str, Any]) -> None:
        self._set_tag("camshaft.stop_reason", encodable(ending["reason"]), 0)
        self.send([])
        if self._sets_status:
            self.client.set_terminated(self.id, ending["status"], int(ending["time"] * 1000))

    def add_settings(
        self, kind: str, step: int, values: Mapping[str, str], defaults: Mapping[str, str]
    ) -> dict[str, bytes]:
        """Queue params or tags for `send`. Returns the files that hold the overlong ones in full."""
        files = {}
        if kind == "params":
            values = self._with_defaults(values, defaults)
        for name, whole in values.items():
            value = whole = encodable(whole)
            if len(whole) > _LONGEST_VALUE[kind]:
                path = f"{kind}/{file_name(name)}-{fingerprint(whole)}.txt"
                files[path] = whole.encode()
                note = f"... (in full in the artifact {path})"
                value = whole[: _LONGEST_VALUE[kind] - len(note)] + note
            (self._set_param if kind == "params" else self._set_tag)(self._key(name), value, step)
        return files

    def _with_defaults(self, chosen: Mapping[str, str], defaults: Mapping[str, str]) -> dict[str, str]:
        """An option that has its default is no param, unless a resume changes it to or from that default."""
        values = dict(chosen)
        owners = {key.rpartition(".")[0] for key in self._params} if self._continues else set()
        for name, default in defaults.items():
            key = legal_key(name)
            if key in self._params:
                values.setdefault(name, default)
            elif name in chosen and key.rpartition(".")[0] in owners:  # so far, the run has had the default
                self._set_param(key, encodable(default)[: _LONGEST_VALUE["params"]], 0)
        # The first release logged OneCycleLR's first rate as `lr`, which is now its peak. That is no change, and a
        # real change of the peak shows in `max_lr`.
        for name, peak in chosen.items():
            rate = name.removesuffix("max_lr") + "lr"
            if re.fullmatch(r"optimizer\d*\.max_lr", name) and rate in self._params and chosen.get(rate) == peak:
                del values[rate]
        return values

    def send(self, points: list[Point]) -> None:
        metrics = [Metric(self._key(name), value, milliseconds, step) for name, value, milliseconds, step in points]
        tallied = [new for metric in metrics if metric.key in _TALLIED for new in self._tally(metric)]
        metrics = [metric for metric in metrics if metric.key not in _TALLIED and self._is_new(metric)] + tallied
        params = [Param(key, value) for key, value in self._new_params.items()]
        tags = [RunTag(key, value) for key, value in self._new_tags.items()]
        for start in range(0, max(len(params), len(tags)), _SETTINGS_PER_REQUEST):
            part = slice(start, start + _SETTINGS_PER_REQUEST)
            self.client.log_batch(self.id, params=params[part], tags=tags[part], synchronous=True)
        self._new_params, self._new_tags = {}, {}
        self.client.log_batch(self.id, metrics=metrics, synchronous=True)

    def upload(self, file: Path, folder: str) -> None:
        self.client.log_artifact(self.id, str(file), folder)

    def _key(self, name: str) -> str:
        key = legal_key(name)
        if key != name:
            self._set_tag(f"camshaft.name_of.{key}", encodable(name)[: _LONGEST_VALUE["tags"]], 0)
        return key

    def _tally(self, metric: Metric) -> list[Metric]:
        """A resumed run knows of no hang or restart after its checkpoint, so their count goes on from the store's."""
        key, time = metric.key, metric.timestamp
        if key not in self._tallies:
            self._tallies[key] = {m.timestamp: m.value for m in self.client.get_metric_history(self.id, key)}
        counts = self._tallies[key]
        if time in counts:
            return []
        counts[time] = max(metric.value, 1 + max((n for earlier, n in counts.items() if earlier < time), default=0))
        return [Metric(key, counts[time], time, metric.step)]

    def _is_new(self, metric: Metric) -> bool:
        key, step, latest = metric.key, metric.step, self._latest.get(metric.key)
        if latest is None or step > latest.step or (step == latest.step and self._is_second_value(metric, latest)):
            self._latest[key] = metric
            self._recorded.pop(key, None)
            return True
        if step == latest.step:
            return False
        # An earlier step is a repeat after a resume, or fills a gap. Only the history can tell.
        if key not in self._recorded:
            with self._lifeline.working_on(f"history {key}", seconds=120):
                self._recorded[key] = {m.step for m in self.client.get_metric_history(self.id, key)}
        new = step not in self._recorded[key]
        self._recorded[key].add(step)
        return new

    def _is_second_value(self, metric: Metric, first: Metric) -> bool:
        """Whether a step has a new value, as opposed to one that is sent again or trained again after a resume."""
        trained_again = metric.step > self._header["step"] and first.timestamp < int(self._header["time"] * 1000)
        return not trained_again and metric.timestamp > first.timestamp and _stored(metric) != _stored(first)

    def _set_param(self, key: str, value: str, step: int) -> None:
        # Params cannot change, so a new value gets a new key: lr, then lr.from_step_500.
        prefix = f"{key}.from_step_"
        changes = {
            (int(match[1]), int(match[2] or 1)): text
            for name, text in self._params.items()
            if name.startswith(prefix) and (match := re.fullmatch(r"(\d+)(?:\.(\d+))?", name[len(prefix) :]))
        }
        so_far = [when for when in changes if when[0] <= step]
        if value == (changes[max(so_far)] if so_far else self._params.get(key)):
            return
        if key in self._params:
            same_step = [text for when, text in changes.items() if when[0] == step]
            if value in same_step:
                return
            key = f"{prefix}{step}.{len(same_step) + 1}" if same_step else f"{prefix}{step}"
        self._params[key] = self._new_params[key] = value

    def _set_tag(self, key: str, value: str, step: int) -> None:
        if self._tags.get(key) == value:
            return
        if key in self._tags and key == "mlflow.source.git.commit":
            key = f"camshaft.commit.from_step_{step}"
        # The description may have been edited in the UI, and the source describes the run's start.
        elif key in self._tags and (self.superseded or key.startswith("mlflow.")):
            return
        self._tags[key] = self._new_tags[key] = value
