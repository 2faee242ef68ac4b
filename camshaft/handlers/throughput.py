"""How fast the run goes."""

import time
from collections import deque
from typing import Any

import torch

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import Attachment, check_integer, run_of

_RATES = ("samples_per_second", "targets_per_second", "data_seconds", "compute_seconds")
_TOTALS = ("samples", "targets", "elapsed_seconds", "wall_seconds")


class Throughput(Handler):
    """Measure how fast the run goes, and how much data it has seen.

    After each step, the handler reports these metrics under `throughput/`:

    - `samples_per_second` and `targets_per_second`, over the last `steps` steps. Targets are what the loss is a mean
      over, such as tokens. The time for validation and saving is left out.
    - `data_seconds` and `compute_seconds`: a step's mean wait for its batches, and the rest of its time.
    - `samples` and `targets`: the totals, across resumes.
    - `elapsed_seconds`: the time spent running, across resumes.
    - `wall_seconds`: the time since the run first started, with the gaps between resumes.
    - `peak_memory_bytes`: the most memory that torch has had allocated, on CUDA only.

    Samples and targets are those of all ranks, while times and memory are this rank's. The handler reads the host's
    clock and never waits for a GPU. There, its times are right on average and not for a single step.

    Args:
        steps: How many of the latest steps the rates and the mean times cover.
        name: The handler's label in messages, params and checkpoints.

    Raises:
        ValueError: `steps` is not a whole number of at least 1.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import Throughput
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> state = engine.attach(Throughput()).run([(torch.ones(8, 4), torch.ones(8, 1))], max_steps=3)
        >>> state.metrics["throughput/samples"]
        24.0
    """

    claims = ("measure the throughput",)
    reported_metrics = tuple(f"throughput/{name}" for name in (*_RATES, *_TOTALS, "peak_memory_bytes"))

    def __init__(self, steps: int = 20, *, name: str | None = None) -> None:
        super().__init__(name=name)
        check_integer("steps", steps)
        self.steps = steps
        self._recent: deque[tuple[float, float, float, float]] = deque(maxlen=steps)
        self._totals = _zeros()
        self._mark = self._asked = self._data = self._compute = 0.0

    def on_attach(self, attachment: Attachment) -> None:
        attachment.need_data(samples=True)

    @on(Events.STARTED, phase=Phase.PLAN)
    def _start(self, engine: Engine) -> None:
        if not run_of(engine).state.resumed:
            self._totals = _zeros()
        self._recent.clear()
        self._mark = self._asked = time.perf_counter()
        self._data = self._compute = 0.0

    @on(Events.GET_BATCH_STARTED, phase=Phase.FINISH)
    def _ask(self, engine: Engine) -> None:
        self._asked = time.perf_counter()

    @on(Events.GET_BATCH_COMPLETED, phase=Phase.PLACE)
    def _receive(self, engine: Engine) -> None:
        now = time.perf_counter()
        self._data, self._asked = self._data + now - self._asked, now

    @on(Events.ITERATION_COMPLETED, phase=Phase.PLAN)
    def _measure(self, engine: Engine) -> None:
        state, totals, now = run_of(engine).state, self._totals, time.perf_counter()
        self._compute, self._asked = self._compute + now - self._asked, now
        if state.window.is_open:
            return
        self._recent.append((state.window.samples, state.window.count, self._data, self._compute))
        totals["samples"] += state.window.samples
        totals["targets"] += state.window.count
        totals["elapsed_seconds"] += now - self._mark
        self._mark, self._data, self._compute = now, 0.0, 0.0
        samples, targets, data, compute = map(sum, zip(*self._recent, strict=True))
        state.metrics.update(
            {
                "throughput/samples_per_second": samples / (data + compute),
                "throughput/targets_per_second": targets / (data + compute),
                "throughput/data_seconds": data / len(self._recent),
                "throughput/compute_seconds": compute / len(self._recent),
                "throughput/samples": totals["samples"],
                "throughput/targets": totals["targets"],
                "throughput/elapsed_seconds": totals["elapsed_seconds"],
                "throughput/wall_seconds": time.time() - totals["first_started"],
            }
        )
        if state.device.type == "cuda":
            state.metrics["throughput/peak_memory_bytes"] = torch.cuda.max_memory_allocated(state.device)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._totals)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals = dict(state)


def _zeros() -> dict[str, float]:
    return {"samples": 0.0, "targets": 0.0, "elapsed_seconds": 0.0, "first_started": time.time()}
