"""The watched evaluators of a bus. The results of one whose score a handler reads become validations."""

from functools import partial
from typing import Any

from ignite.engine import Engine as IgniteEngine

from camshaft import Events
from camshaft.kit import Run, Scores, gather_json, plain_numbers, warn
from camshaft.sinks import Message

from .seen_weights import are_averages, sample_weights
from .watching import TRAINING_SET, Result, Watcher, differing, two_values

#: After these, the handlers that read a score have their turn before the weights change again.
_IN_TIME = (Events.STARTED, Events.OPTIMIZER_STEPPED, Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED)
_TOO_LATE = (Events.TERMINATE, Events.RUN_ENDING, Events.COMPLETED)
_ON_EVERY_RANK = (
    "A handler reads its score on every rank, and ignite's metrics and sharded models wait for all ranks. "
    "Watch the evaluator and run it on every rank, with no `if rank == 0`."
)


class Evaluators:
    _run: Run

    def __init__(self) -> None:
        self.watchers: list[Watcher] = []
        #: By prefix: a metric that some handler reads. While this is empty, results are only logged.
        self.wanted: dict[str, str] = {}
        self._prefixes_by_rank: list[list[str]] = []
        #: By prefix, for this start of the run: the names that were scores, and whether they are of averaged weights.
        self._names: dict[str, list[str]] = {}
        self._averaged: dict[str, bool | None] = {}
        #: The iteration in which each name was last a score.
        self._scored_in: dict[str, int] = {}
        self._settled: tuple[int, bool] | None = None
        self._unscored: list[Result] = []
        self._said: set[str] = set()

    def add(self, evaluator: IgniteEngine, prefix: str) -> Watcher:
        watcher = Watcher(prefix)
        self.watchers.append(watcher)
        evaluator.add_event_handler(Events.STARTED, lambda: self._begin_evaluation(watcher))
        # Later than STARTED, whose listeners may put the averaged weights in place.
        evaluator.add_event_handler(Events.ITERATION_STARTED(once=1), lambda: self._note_the_weights(watcher))
        return watcher

    def start(self, run: Run) -> None:
        """Collective. Call it on STARTED, before any handler checks its score."""
        self._run, self._settled, self.wanted, self._names, self._averaged = run, None, {}, {}, {}
        self._prefixes_by_rank = gather_json(run.state.layout, sorted({each.prefix for each in self.watchers}))
        if not run.state.resumed:
            self._scored_in = {}

    def offers(self) -> list[Scores]:
        prefixes = {prefix for own in self._prefixes_by_rank for prefix in (*own, TRAINING_SET) if own}
        return [
            Scores(
                self._names.get(prefix, ()),
                None,
                None if prefix in self._names else f"{prefix}/",
                on_check=partial(self._want, prefix),
                averaged=self._averaged.get(prefix, True),
            )
            for prefix in sorted(prefixes)
        ]

    def _want(self, prefix: str, metric: str) -> None:
        ranks = [rank for rank, own in enumerate(self._prefixes_by_rank) if prefix in own]
        if 0 < len(ranks) < len(self._prefixes_by_rank):
            raise ValueError(f"The evaluator of {metric!r} is watched only on {_listed(ranks)}. {_ON_EVERY_RANK}")
        self.wanted.setdefault(prefix, metric)

    def _is_wanted(self, watcher: Watcher) -> bool:
        return (watcher.prefix in self.wanted or TRAINING_SET in self.wanted) and self._run.is_active

    def _begin_evaluation(self, watcher: Watcher) -> None:
        watcher.in_time, watcher.weights = False, {}
        if not self._is_wanted(watcher):
            return
        state, event = self._run.state, self._run.engine.last_event_name
        is_users_event = event not in list(Events)  # fired by a listener of one of the engine's events
        if (event in _IN_TIME or is_users_event) and self._settled != (state.iteration, state.in_epoch):
            self._meet({"evaluates": watcher.prefix})
            # STARTED fires again on a resume, and an uninterrupted run would have no score here.
            watcher.in_time = self._settled is not None or not state.resumed
        elif event not in _TOO_LATE:
            self._warn_once(
                "The watched evaluator ran at a moment when no handler can act on its result, so the result is only "
                "logged. To use it as a score, run the evaluator on EPOCH_COMPLETED or ITERATION_COMPLETED."
            )

    def _note_the_weights(self, watcher: Watcher) -> None:
        if watcher.in_time:
            watcher.weights = sample_weights(self._run)

    def _meet(self, own: dict[str, Any]) -> list[dict[str, Any]]:
        """Collective. A rank comes here as it starts an evaluator, and again once the event's functions have run.

        So a rank that is about to evaluate alone learns of that before it waits for the others within a metric.
        """
        everyones = gather_json(self._run.state.layout, own)
        starting = [each.get("evaluates") for each in everyones]
        if len(set(starting)) > 1:
            prefix = next(each for each in starting if each is not None)
            ranks = [rank for rank, each in enumerate(starting) if each == prefix]
            raise RuntimeError(f"The evaluator of {prefix}/... runs only on {_listed(ranks)}. {_ON_EVERY_RANK}")
        return everyones

    def settle(self) -> None:
        """Collective. Make this event's results a validation on all ranks."""
        run, state = self._run, self._run.state
        self._settled = state.iteration, state.in_epoch
        results = [result for watcher in self.watchers for result in watcher.take()]
        if not results and self._names and state.in_epoch:
            self._check_the_mode()
        first = self._meet(self._scores_among(results))[0]
        if first["problem"]:
            run.stop_and_raise(ValueError(first["problem"]))
        scores: dict[str, Any] = {}
        for prefix, (values, averaged) in first["scores"].items():
            self._names[prefix] = sorted({*self._names.get(prefix, ()), *values})
            self._averaged[prefix] = averaged
            scores |= values
        for result in results:
            # Each rank passes on its own values, so that a handler that reads the score notices if the ranks differ.
            own = {name: value for name, value in result.metrics.items() if name in scores and result.in_time}
            scores |= plain_numbers(own)
            self._unscored.append(result._replace(metrics={k: v for k, v in result.metrics.items() if k not in own}))
        if scores:
            self._scored_in |= dict.fromkeys(scores, state.iteration)
            run.report_validation(scores)

    def _scores_among(self, results: list[Result]) -> dict[str, Any]:
        results = [result for result in results if result.in_time and result.prefix in self.wanted]
        run, problem = self._run, None
        scores: dict[str, tuple[dict[str, Any], bool | None]] = {}
        for result in results:
            # Leave out the names that another handler reports, and those that this iteration has scored already.
            offers = [handler.offered_scores() for handler in run.handlers_with("offered_scores")]
            taken = {name for offer in offers if isinstance(offer, Scores) for name in offer.names}
            taken |= {name for name, iteration in self._scored_in.items() if iteration == run.state.iteration}
            new = {name: value for name, value in plain_numbers(result.metrics).items() if name not in taken}
            earlier, _ = scores.get(result.prefix, ({}, None))
            if names := differing(earlier, new):
                problem = two_values(result.step, names)
            scores[result.prefix] = earlier | new, are_averages(run, result.weights)
        for watcher in self.watchers:
            if watcher.prefix in scores and watcher.has_other_data and watcher.named_training_data:
                problem = (
                    f"The earlier scores {watcher.prefix}/... were measured on the training data, and this one is not. "
                    "Make an evaluator for each set of data, and watch each with its own prefix."
                )
        return {"scores": {} if problem else scores, "problem": problem}

    def _check_the_mode(self) -> None:
        model = self._run.state.model
        if self._run.step is not None and not model.training and not any(each.training for each in model.modules()):
            self._warn_once(
                "The model is being trained in eval mode, in which ignite's evaluators leave it. "
                "Call model.train() after evaluator.run()."
            )

    def finish(self) -> None:
        """Say so if the run has ended without the score that a handler was waiting for."""
        run = self._run
        for prefix, metric in self.wanted.items() if run.state.finished and run.state.layout.rank == 0 else ():
            if metric not in run.validated and (metric.startswith(prefix) or not self._scored_in):
                self._warn_once(
                    f"The run has ended, and the watched evaluator never gave {metric!r} as a score. Check the "
                    "metric's name, and run the evaluator on EPOCH_COMPLETED or ITERATION_COMPLETED."
                )

    def take_messages(self) -> list[Message]:
        """Return what the sinks have not been given as a validation."""
        results, self._unscored = [*self._unscored, *(each for one in self.watchers for each in one.take())], []
        return [Message("validation", result.step, result.metrics) for result in results if result.metrics]

    def _warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            warn(text)

    def saved(self) -> dict[str, Any]:
        sets = {each.prefix: [each.has_other_data, each.named_training_data] for each in self.watchers}
        return {"scored_in": self._scored_in, "sets": sets}

    def load(self, saved: dict[str, Any]) -> None:
        self._scored_in = dict(saved.get("scored_in", {}))
        for watcher in self.watchers:
            if watcher.prefix in saved.get("sets", {}):
                watcher.has_other_data, watcher.named_training_data = saved["sets"][watcher.prefix]


def _listed(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"{len(ranks)} of the ranks"
