"""Training a forecast model on its own forecasts, and forecasting with it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from camshaft import TrainStep
from camshaft.kit import Means, Passes, Scored, check_flags, check_integer, check_positive, map_tensors, tensors_in

Advance = Callable[[Any, Any, Any, int], Any]
Unpack = Callable[[Any], tuple[Any, Any]]


class RolloutStep(TrainStep):
    """A step that trains a forecast model on its own forecasts. Every handler works with it.

    A rollout calls the model once for each lead time, or lead, counted from 1. The prediction of one lead gives the
    inputs of the next. The loss is the mean over all targets at the chosen `leads`.

    One rollout counts as one batch of the window, but the forward and backward events fire at each lead. So augment
    a batch on `ITERATION_STARTED`, and not on `FORWARD_STARTED`.

    Validation reports each lead of its targets as `valid/lead_<n>/...`, and their plain mean as `valid/...`,
    whatever `leads` and `lead_weights` are.

    Args:
        model: Called as `model(inputs)` to advance by one lead.
        optimizer: An optimizer, or a list of them.
        loss_fn: Called as `loss_fn(prediction, target)` to score one lead.
        advance: Called as `advance(inputs, prediction, batch, lead)` with the prediction of `lead`. It returns the
            next inputs, so it can keep a history, add forcing or clamp values. By default the next inputs are the
            prediction. It sees only this rank's members, so each member stays its own trajectory.
        leads: The leads that have a loss, such as `[1, 4]`. By default all have one. For a curriculum, pass a
            function of the number of updates made so far, which returns a list of leads, or n for the first n:
            `lambda step: min(1 + step // 1000, 4)`. A resumed run goes on with the same leads.
        through_time: Backpropagate through the whole rollout. By default the inputs are detached between leads, so
            memory does not grow with the rollout's length.
        unpack: Called as `unpack(batch)`. It returns the first inputs, and the targets as `[batch, leads, ...]`.
            By default these are the batch's first two items.
        lead_weights: A weight for each lead from the first on, or a function of the lead. The weights of the leads
            that have a loss are scaled to a mean of 1, so the loss keeps its size as a curriculum goes on.
            `train/loss` and its terms are weighted too.

    Raises:
        ValueError: `leads` has anything but whole numbers from 1 on, or `lead_weights` are negative or all 0.
        TypeError: `through_time` is not True or False.

    Examples:
        >>> import torch
        >>> from camshaft import Engine
        >>> from camshaft.ensemble import RolloutStep
        >>> from camshaft.handlers import Validate
        >>> model = torch.nn.Linear(3, 3)
        >>> step = RolloutStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss())
        >>> batches = [(torch.randn(8, 3), torch.randn(8, 2, 3))]  # the targets have two leads
        >>> state = Engine(step).attach(Validate(batches)).run(batches)
        >>> sorted(name for name in state.metrics if name.startswith("valid/"))
        ['valid/lead_1/loss', 'valid/lead_2/loss', 'valid/loss']
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        loss_fn: Callable[[Any, Any], Any],
        *,
        advance: Advance | None = None,
        leads: Sequence[int] | Callable[[int], int | Sequence[int]] | None = None,
        through_time: bool = False,
        unpack: Unpack | None = None,
        lead_weights: Sequence[float] | Callable[[int], float] | None = None,
    ) -> None:
        super().__init__(model, optimizer, loss_fn)
        check_flags(through_time=through_time)
        self.advance: Advance = advance or _prediction
        self.leads = leads if leads is None or callable(leads) else _listed("leads", leads)
        self.through_time = through_time
        self.unpack = unpack or _first_two
        self.lead_weights = lead_weights if lead_weights is None or callable(lead_weights) else _weights(lead_weights)

    def forecast(self, leads: int | Sequence[int]) -> "Forecast":
        """Return this step's rollout, to pass as the `forward` of `predict` or `evaluate`.

        Args:
            leads: n for the first n leads, or a list of the leads to keep.

        Returns:
            A `Forecast` with this step's `advance` and `unpack`.
        """
        return Forecast(leads, advance=self.advance, unpack=None if self.unpack is _first_two else self.unpack)

    def train_batch(self, passes: Passes, batch: Any) -> None:
        length = _leads_in(self.unpack(batch)[1])
        rollout = _Rollout(passes, batch, self.unpack, self.advance, through_time=self.through_time)
        leads = _within(self._leads_at(passes.state.step) or range(1, length + 1), length)
        weights = dict(zip(leads, self._weights_of(leads), strict=True))

        def score(lead: int) -> Scored:
            return _weighted(rollout.score(lead, self.loss_fn), weights[lead])

        if self.through_time:
            passes.backward(lambda: _pooled([score(lead) for lead in leads]))
        else:
            for lead in leads:
                passes.backward(partial(score, lead), passes=len(leads))
        passes.state.batch = batch

    def evaluate_batch(self, passes: Passes, batch: Any, forward: Any, loss_fn: Any) -> Iterator[tuple[str, Scored]]:
        if forward is not None:  # a set with its own forward function is no rollout
            yield from super().evaluate_batch(passes, batch, forward, loss_fn)
            return
        rollout = _Rollout(passes, batch, self.unpack, self.advance)
        for lead in range(1, _leads_in(self.unpack(batch)[1]) + 1):
            yield f"lead_{lead}", rollout.score(lead, loss_fn or self.loss_fn)

    def _leads_at(self, step: int) -> list[int] | None:
        return _first_or_listed(f"leads({step})", self.leads(step)) if callable(self.leads) else self.leads

    def _weights_of(self, leads: Sequence[int]) -> list[float]:
        given = self.lead_weights
        if given is None:
            return [1.0] * len(leads)
        if not callable(given) and len(given) < leads[-1]:
            raise ValueError(f"lead_weights has {len(given)} weights, but the leads go up to {leads[-1]}.")
        weights = _weights([given(lead) if callable(given) else given[lead - 1] for lead in leads])
        return [weight * len(weights) / sum(weights) for weight in weights]


class Forecast:
    """A rollout to pass as the `forward` of `predict` or `evaluate`. It needs no optimizer.

    `predict` needs no targets, and returns `[samples, leads, ...]`. With `EnsembleGather` it returns
    `[samples, leads, members, ...]`. `evaluate` reports each lead as `lead_<n>/...`, and the mean over the leads.

    Args:
        leads: n for the first n leads, or a list of the leads to keep, counted from 1.
        advance: Called as `advance(inputs, prediction, batch, lead)` to make the next inputs, as for `RolloutStep`.
            By default the next inputs are the prediction.
        unpack: Called as `unpack(batch)`. It returns the first inputs and the targets, which may be None for
            `predict`. By default these are the first two items of a tuple or list. `predict` takes any other
            batch as the inputs.

    Raises:
        ValueError: `leads` is neither a whole number of at least 1 nor a list of such numbers.

    Examples:
        >>> import torch
        >>> from camshaft import predict
        >>> from camshaft.ensemble import Forecast
        >>> doubled = Forecast(3, advance=lambda inputs, prediction, batch, lead: 2 * prediction)
        >>> predict(torch.nn.Identity(), [torch.tensor([1.0, 10.0])], forward=doubled).tolist()
        [[1.0, 2.0, 4.0], [10.0, 20.0, 40.0]]
    """

    def __init__(
        self, leads: int | Sequence[int], *, advance: Advance | None = None, unpack: Unpack | None = None
    ) -> None:
        self.leads = _first_or_listed("leads", leads)
        self.advance: Advance = advance or _prediction
        self.unpack = unpack

    def predict_batch(self, passes: Passes, batch: Any) -> Any:
        """Called by `predict` for a batch's forecasts. Each lead is a pass of its own, so its members are gathered."""
        rollout = _Rollout(passes, batch, self._without_targets, self.advance)
        leads = [rollout.score(lead, None).output["y_pred"] for lead in self.leads]
        stacked = (torch.stack(parts, 1) for parts in zip(*map(tensors_in, leads), strict=True))
        return map_tensors(leads[0], lambda _: next(stacked))

    def evaluate_batch(self, passes: Passes, batch: Any, forward: Any, loss_fn: Any) -> Iterator[tuple[str, Scored]]:
        """Called by `evaluate` to score each lead against its target, as it would call `Step.evaluate_batch`."""
        unpack = self.unpack or _first_two
        rollout = _Rollout(passes, batch, unpack, self.advance)
        for lead in _within(self.leads, _leads_in(unpack(batch)[1])):
            yield f"lead_{lead}", rollout.score(lead, loss_fn)

    def _without_targets(self, batch: Any) -> tuple[Any, None]:
        if self.unpack is not None:
            return self.unpack(batch)[0], None
        return batch[0] if isinstance(batch, tuple | list) else batch, None


class _Rollout:
    """One batch's trajectory."""

    def __init__(
        self, passes: Passes, batch: Any, unpack: Unpack, advance: Advance, *, through_time: bool = False
    ) -> None:
        self.passes, self.batch, self.unpack, self.advance = passes, batch, unpack, advance
        self.through_time = through_time
        self._lead = 0
        self._inputs = self._prediction = None

    def score(self, lead: int, loss_fn: Any) -> Scored:
        while self._lead < lead - 1:
            with torch.set_grad_enabled(self.through_time):
                self.passes.score(self.batch, self._forward, None)
        return self.passes.score(self.batch, self._forward, loss_fn)

    def _forward(self, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        inputs, targets = self.unpack(batch)
        if self._lead:
            inputs = self.advance(self._inputs, self._prediction, batch, self._lead)
        prediction = model(inputs)
        kept = (inputs, prediction) if self.through_time else map_tensors((inputs, prediction), Tensor.detach)
        self._inputs, self._prediction = kept
        self._lead += 1
        return prediction, () if targets is None else targets[:, self._lead - 1]


def _prediction(inputs: Any, prediction: Any, batch: Any, lead: int) -> Any:
    return prediction


def _first_two(batch: Any) -> tuple[Any, Tensor]:
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise TypeError("A rollout needs batches of the form (inputs, targets, ...). For other batches, pass unpack=.")
    return batch[0], batch[1]


def _leads_in(targets: Any) -> int:
    if not isinstance(targets, Tensor) or targets.ndim < 2 or not targets.shape[1]:
        raise ValueError("A rollout needs the targets as one tensor of [batch, leads, ...].")
    return targets.shape[1]


def _within(leads: Sequence[int], length: int) -> Sequence[int]:
    if leads[-1] > length:
        raise ValueError(
            f"leads goes up to {leads[-1]}, but the batch has targets for {length}. Ask for fewer leads, "
            "or give each sample a target for every lead."
        )
    return leads


def _listed(option: str, leads: Any) -> list[int]:
    if not isinstance(leads, Sequence) or not leads:
        raise ValueError(f"{option} must list the lead times that have a loss, such as [1, 4], not {leads!r}.")
    for lead in leads:
        check_integer(f"Each of {option}", lead)
    return sorted(set(leads))


def _first_or_listed(option: str, leads: Any) -> list[int]:
    if isinstance(leads, Sequence) and not isinstance(leads, str):
        return _listed(option, leads)
    check_integer(option, leads)
    return list(range(1, leads + 1))


def _weights(weights: Any) -> list[float]:
    weights = weights.tolist() if hasattr(weights, "tolist") else weights
    if not isinstance(weights, Sequence):
        raise ValueError(f"lead_weights must list a weight for each lead, such as [1, 0.5], not {weights!r}.")
    for weight in weights:
        check_positive("Each of lead_weights", weight, zero=True)
    if not any(weights):
        raise ValueError(f"lead_weights must be above 0 for some lead that has a loss, not {weights!r}.")
    return list(weights)


def _weighted(scored: Scored, weight: float) -> Scored:
    """The count stays that of the targets, so a split of the batch changes nothing."""
    if weight == 1:
        return scored
    return scored._replace(objective=scored.objective * weight, means=scored.means.scaled(weight))


def _pooled(leads: list[Scored]) -> Scored:
    count: Any = sum(lead.count for lead in leads)
    divisor = torch.where(count > 0, count, 1) if isinstance(count, Tensor) else count or 1
    objective: Any = sum(lead.objective * lead.count / divisor for lead in leads)
    means = Means()
    for lead in leads:
        means.merge(lead.means)
    parts = [lead._replace(objective=lead.objective.detach()) for lead in leads]
    return Scored(objective, count, means, {**leads[-1].output, "loss": objective.detach(), "parts": parts})
