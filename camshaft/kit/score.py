"""What validators offer, and how a handler acts on one of their metrics."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from camshaft.common.notices import warn
from camshaft.common.options import check_choice, suggest
from camshaft.distributed.collectives import gather_json
from camshaft.kit.every import Every
from camshaft.kit.run import Run

_HIGHER_IS_BETTER = re.compile(
    r"\b(acc|accuracy|f1|auc|auroc|precision|recall|m?iou|dice|map|r2|bleu|rouge\w?|psnr|ssim|ndcg|mrr|reward)\b"
)
_LOWER_IS_BETTER = re.compile(r"\b(loss|err|error|neg|gap|drop)\b")


class Scores(NamedTuple):
    """A validator's description of what it reports, returned by its `offered_scores()`.

    With it, handlers such as `EarlyStopping` can refuse a misspelt metric before the first step, and know when to
    read a metric. A handler that stands for several validators returns a list of these.

    Attributes:
        names: The metrics that the validator passes to `Run.report_validation`, such as "valid/loss".
        when: The validator's schedule, or None if that is unknown.
        prefix: What its names begin with, such as "valid/". Give this if it may report names that it cannot list.
        complete: With a prefix, True says that the validator itself reports only `names`, so that any other name
            with the prefix would have to come from a listener.
        on_check: A function that is called before the first step, with each metric that a handler may read after
            this validator has run.
        averaged: Which weights the validator measures where a handler such as `EMA` offers averaged ones. True is
            the averaged weights and False the model's own. None is neither, as when only one of two averages is
            applied.

    Examples:
        >>> from camshaft import Engine, Every, Handler
        >>> from camshaft.kit import Score, Scores, run_of
        >>> class Bleu(Handler):
        ...     def offered_scores(self):
        ...         return Scores(["bleu"], Every(steps=100))
        >>> Score("bleu", "max").schedules(run_of(Engine(lambda engine, batch: None).attach(Bleu())))
        [Every(steps=100)]
    """

    names: Sequence[str]
    when: Every | None
    prefix: str | None = None
    complete: bool = False
    on_check: Callable[[str], None] | None = None
    averaged: bool | None = True


class Score:
    """A metric that a handler reads after each validation, as `EarlyStopping` does.

    Call `check` and `check_mode` on `STARTED`, and `read` after each iteration and epoch.

    Args:
        metric: The metric's name, such as "valid/loss".
        mode: "min" if lower values are better, or "max" if higher ones are.

    Raises:
        TypeError: `metric` is not a name.
        ValueError: `mode` is neither "min" nor "max".

    Examples:
        >>> from camshaft.kit import Score
        >>> accuracy = Score("valid/accuracy", "max")
        >>> accuracy.improves(0.91, best=0.9), accuracy.improves(0.91, best=0.9, margin=0.05)
        (True, False)
    """

    def __init__(self, metric: str, mode: str = "min") -> None:
        if not isinstance(metric, str):
            raise TypeError(f"A metric is given by its name, such as 'valid/loss', not by {metric!r}.")
        check_choice("mode", mode, ("min", "max"))
        self.metric, self.mode = metric, mode

    def check(self, run: Run, reader: str) -> None:
        """Refuse, before the first step, a metric that is certain never to be reported.

        Args:
            run: The engine's `Run`.
            reader: The name of the handler that reads the metric, for messages.

        Raises:
            ValueError: The engine has no validator, or nothing on it can report this name.
        """
        offers = _offers(run)
        if not _sources(run, self.metric) and not _validators(run):
            raise ValueError(
                f"{reader} reads {self.metric!r} after each validation, but there is none. Attach Validate, "
                "watch an ignite evaluator with EventBus.watch, or give your own validator an offered_scores() method."
            )
        names = [name for offer in offers for name in offer.names]
        listening = [listener.handler for listener in run.listeners()]
        declared = [vars(type(handler)).get("reported_metrics") for handler in listening]
        beginnings = ("train/", *(offer.prefix for offer in offers if offer.prefix and not offer.complete))
        possible = self.metric.startswith(beginnings) or any(own is None or self.metric in own for own in declared)
        if self.metric not in names and not possible:
            raise self._unknown(reader, names)
        for offer in _sources(run, self.metric) or [each for each in _validators(run) if each.when] or offers:
            if offer.on_check is not None:
                offer.on_check(self.metric)

    def check_mode(self, run: Run, reader: str) -> None:
        """Warn if the mode is "min", the usual default, where "max" seems to be meant.

        The signs are a name such as "valid/accuracy", or a handler whose `mode` is "max" and whose `metric` or
        `score` is this metric.

        Args:
            run: The engine's `Run`.
            reader: The name of the handler that reads the metric, for messages.
        """
        if self.mode != "min" or run.state.layout.rank:
            return
        words = re.sub(r"[\W_]", " ", self.metric.lower())
        signs = [
            f"{handler.name} takes the highest"
            for handler in run.handlers
            if _text_of(handler, "mode") == "max"
            and self.metric in (_text_of(handler, "metric"), _text_of(handler, "score"))
        ]
        if _HIGHER_IS_BETTER.search(words) and not _LOWER_IS_BETTER.search(words):
            signs.append("the name suggests that higher is better")
        if signs:
            warn(
                f"{reader} takes the lowest {self.metric} as the best, but {signs[0]}. "
                "You may have left out mode='max'."
            )

    def schedules(self, run: Run) -> list[Every]:
        """Return when the metric will be read.

        Args:
            run: The engine's `Run`.

        Returns:
            The schedules of the validators after which it is read. The list is empty if the metric may come from a
            validator whose schedule is unknown.
        """
        sources = _sources(run, self.metric)
        if any(offer.when is None for offer in sources):
            return []
        return [offer.when for offer in sources or _validators(run) if offer.when]

    def is_of_averages(self, run: Run) -> bool:
        """Return whether the metric is measured on the run's averaged weights, such as those of `EMA`.

        A checkpoint holds the averaged weights and the model's own. If the metric is measured on neither set,
        there is a warning.

        Args:
            run: The engine's `Run`.

        Returns:
            False if the metric's validator says that it measures the model's own weights. Otherwise True, also in
            a run that has no averaged weights.
        """
        verdicts = [offer.averaged for offer in _sources(run, self.metric) or _offers(run)]
        if None in verdicts and run.state.layout.rank == 0:
            warn(
                f"{self.metric} was measured neither on the raw weights nor on all of the averaged ones, and a "
                "checkpoint holds only those two sets. load_model and log_model will take the averaged set. To "
                "measure the averaged weights, run the evaluator inside the applied() of every EMA, with any "
                "schedule-free optimizer in eval mode. To measure the raw weights, do neither."
            )
        return False not in verdicts

    def read(self, run: Run, reader: str) -> float | None:
        """Return the metric's value, if a validation has measured it on the current event.

        Call it on all ranks, at `Phase.DECIDE` or later of `STARTED`, `ITERATION_COMPLETED` and `EPOCH_COMPLETED`.
        If the validation lacks the metric, or the value is not a single number, the run stops in good order and
        then raises a `ValueError`. If the ranks differ on a metric that a validator lists, there is a warning, and
        all get the first rank's value.

        Args:
            run: The engine's `Run`.
            reader: The name of the handler that reads the metric, for messages.

        Returns:
            The value, or None if there is no new one.
        """
        state = run.state
        if not state.validation or not (scores := run.new_scores):
            return None
        own = _sources(run, self.metric)
        if not own and _are_of_the_training(scores):
            return None
        # A validator with no schedule tells its names only when it first reports.
        awaited = [offer for offer in own if offer.when is None and not offer.names]
        if own and self.metric not in scores and (awaited or not _has_reported(run, own, scores)):
            return None
        value: Any = (scores if own else state.metrics).get(self.metric)
        if value is None:
            if state.iteration or own:  # before the first step there are no training metrics
                run.stop_and_raise(self._unknown(reader, list(state.metrics)))
            return None
        try:
            number = float(value)
        except (TypeError, ValueError, RuntimeError):
            run.stop_and_raise(ValueError(f"{reader} needs {self.metric!r} to be a single number."))
            return None
        listed = any(self.metric in offer.names for offer in own)  # all ranks are sure to have such a one
        first, *others = gather_json(state.layout, number) if listed else [number]
        if any(not math.isclose(other, first, rel_tol=1e-9) and not math.isnan(other * first) for other in others):
            warn(f"The ranks report different values of {self.metric}, so {reader} goes by the first rank's.")
        return float(first)

    def improves(self, value: float, best: float | None, margin: float = 0.0) -> bool:
        """Return whether a value is better than the best so far.

        Args:
            value: The new value.
            best: The best value so far, or None if there is none yet.
            margin: The amount by which the new value must be better.

        Returns:
            True if `value` is better by more than `margin`, or is the first. NaN is never better.
        """
        if math.isnan(value):
            return False
        return best is None or (value < best - margin if self.mode == "min" else value > best + margin)

    def _unknown(self, reader: str, names: list[str]) -> ValueError:
        return ValueError(
            f"{reader} reads {self.metric!r}, which nothing reports. "
            f"There are: {', '.join(sorted(names))}.{suggest(self.metric, names)}"
        )


def _text_of(handler: Any, attribute: str) -> str | None:
    return value if isinstance(value := getattr(handler, attribute, None), str) else None


def _offers(run: Run) -> list[Scores]:
    offered = [handler.offered_scores() for handler in run.handlers_with("offered_scores")]
    return [offer for each in offered for offer in ([each] if isinstance(each, Scores) else each)]


def _has_reported(run: Run, validators: list[Scores], scores: dict[str, Any]) -> bool:
    own = {(tuple(offer.names), offer.prefix) for offer in validators}
    return any((tuple(offer.names), offer.prefix) in own for name in scores for offer in _sources(run, name))


def _validators(run: Run) -> list[Scores]:
    """A metric that no offer covers is read after each validation, and not after a report on the training batches."""
    return [offer for offer in _offers(run) if not offer.names or not _are_of_the_training(offer.names)]


def _are_of_the_training(names: Iterable[str]) -> bool:
    return all(name.startswith("train/") for name in names)


def _sources(run: Run, metric: str) -> list[Scores]:
    """The validator that lists the metric, or else those under whose prefix or listed name it stands."""
    offers = _offers(run)
    listing = [offer for offer in offers if metric in offer.names]
    return listing or [offer for offer in offers if metric.startswith(_beginnings(offer))]


def _beginnings(offer: Scores) -> tuple[str, ...]:
    return (offer.prefix,) if offer.prefix else tuple(f"{name}/" for name in offer.names if name.startswith("train/"))
