"""Healing a run whose loss has spiked."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from camshaft import Engine, Events, Every, Handler, Phase, on
from camshaft.kit import Attachment, Run, check_integer, check_when, notify, same_on_all_ranks, warn

from .contents import Contents, Copy
from .curves import Unread
from .judge import Alarm, Judge

_MOST_UNREAD = 10
#: The data is taken to have changed when the good weights do badly right after this many rollbacks in a row.
_TRIALS = 2
_NO_BETTER = " That state did just as badly on these batches, so this rollback does not count towards max_rollbacks."


class Rollback(Handler):
    """After a loss spike, put back the last weights and optimizer state that are known to be good.

    The data and the step count go on, so the harmful batches are passed over. Each rollback goes to the sinks as an
    `incident` of the kind "rollback", with `text` and `to_step`. Without an `EventBus`, the text goes to standard
    error. Below, a window is the batches of one update, whether that update is applied or skipped. The numbers of
    windows are those of the default `patience`.

    **What counts as a spike.** The last 20 windows are compared with the 100 before them. The loss is the mean over all
    ranks, so all ranks go back together. Under `Alternate`, each step has its own range, and all models go back
    together. The run goes back in three cases:

    - The loss stays high: 18 of the 20 are above the earlier median by four robust standard deviations, by a tenth of
      that median, and by a thousandth of the run's first loss. At the step that reaches the run's limit, five high
      windows are enough.
    - The gradient norm before clipping stays high: 18 of the 20 are ten times the earlier median, or more where the
      norm varies widely, and the loss has risen a little too.
    - A value is not finite: the loss or the norm of an update that was applied, or the loss of three skipped windows in
      a row. Weights and the optimizers' second moments are checked too, in each copy and at the step that reaches the
      run's limit. An fp16 overflow is not a spike, since its loss is finite.

    **Which state is good.** A copy becomes the good state after 40 more windows without a spike, and only if the loss
    was in range right after the copy. No other copy is taken meanwhile. Until a copy has passed, the good state is the
    one that the run began with.

    **What goes back.** These do: the trained weights, the buffers in the model's `state_dict`, the optimizers' state
    with a schedule-free optimizer's counts, the averages of `EMA`, and the fp16 loss scale. So does your own handler,
    step or `extra` object, if it has a `state_dict` and `rolls_back = True`. All else goes on, such as the random
    generators, the schedule, the optimizers' options and `EarlyStopping`. A frozen weight and its average are not
    copied until the weight is first trained, so an adapter costs only its own size. A weight that changes without
    gradients, as a momentum teacher's does, is noticed at the first copy. A rollback to the run's start cannot restore
    such a weight, and warns.

    **Resuming.** Every full checkpoint holds the copies, so pruning old checkpoints cannot lose the good state. A run
    that is killed in a spike resumes to the same bits, unless `when` counts minutes. On another number of ranks the
    copies are resharded, and the last losses that had not been read yet, up to nine, are the first rank's alone. The
    copies of a `ZeroRedundancyOptimizer` cannot be resharded, so the resumed state is then taken as good, with a
    warning.

    **Cost.** The handler holds up to two copies in the host's memory. With AdamW in float32, that is 24 bytes for each
    trained parameter, or 32 with `EMA`. Under `Shard`, each rank holds only its own part. A full checkpoint becomes two
    to three times as large. The host waits for the device at every tenth step, at each copy, and after a skipped
    update. Without `ClipGradients`, the handler takes the gradient norm itself, which under `Shard` is one more small
    collective. It does so at every tenth step, but at each step for the first 40 windows, after a rollback, while the
    norm is high, or if you give `is_spike`.

    Args:
        when: When to copy the state to the host's memory.
        max_rollbacks: How often the whole run may go back, over all its resumes.
        patience: For how many windows a value must stay out of range. The range is taken from five times as many
            windows, and a copy must be followed by twice as many without a spike.
        is_spike: A function `is_spike(losses, norms)` that replaces the default rule, and returns True to go back. It
            gets the finite values of the last 120 windows at most, oldest first. It is called at every tenth step, and
            under `Alternate` for each of the steps. It must depend on its arguments alone, so that all ranks agree and
            a resume is exact. It must see a spike within twice `patience` windows, or a spoilt copy may be trusted. A
            value that is not finite causes a rollback whatever the function returns.
        name: The handler's label in messages and params, and the key of its state in a checkpoint.

    Raises:
        TypeError: `when` is not an `Every`, or `is_spike` is not a function.
        ValueError: `max_rollbacks` or `patience` is out of range.
        RuntimeError: During the run, at a spike after `max_rollbacks`. The message lists each rollback so far, and the
            model holds the last good weights.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import Rollback
        >>> model = torch.nn.Linear(1, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.01), torch.nn.MSELoss()))
        >>> data = [(torch.ones(4, 1), torch.full((4, 1), torch.nan if n == 150 else 1.0)) for n in range(200)]
        >>> state = engine.attach(Rollback()).run(data)
        >>> state.step, model.weight.isfinite().item()
        (200, True)

        This rule of your own goes back when the last ten losses are all over twice the lowest one.

        >>> rollback = Rollback(is_spike=lambda losses, _: len(losses) > 50 and min(losses[-10:]) > 2 * min(losses))
    """

    needs = "model"
    claims = ("roll the weights back",)
    shared_state = True
    reported_metrics = ()
    _run: Run

    def __init__(
        self,
        when: Every = Every(steps=100),
        *,
        max_rollbacks: int = 3,
        patience: int = 20,
        is_spike: Callable[[list[float], list[float]], bool] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        check_when(when)
        check_integer("max_rollbacks", max_rollbacks, minimum=0)
        check_integer("patience", patience)
        if is_spike is not None and not callable(is_spike):
            raise TypeError(f"is_spike must be a function such as lambda losses, norms: ..., not {is_spike!r}.")
        self.when = when
        self.max_rollbacks = max_rollbacks
        self.patience = patience
        self.is_spike = is_spike
        self._interval = min(max(patience // 2, 1), _MOST_UNREAD)
        self._norm: Tensor | float | None = None
        self._awaits_checkpoint = False

    def on_attach(self, attachment: Attachment) -> None:
        self._run = attachment.run
        self._start_over()
        # Kept apart, so that a checkpoint has the large part only once.
        attachment.add_state(self.name, SimpleNamespace(state_dict=self._own_state, load_state_dict=self._load_own))

    def _start_over(self) -> None:
        self._contents, self._unread = Contents(self._run), Unread()
        self._judge = Judge(self._run.steps, self.patience, self.is_spike)
        #: The "good" copy and the "candidate" that is on probation, and their steps.
        self._copies: dict[str, Copy] = {}
        self._steps: dict[str, int] = {}
        self._tried: list[str] = []
        self._counted = self._trials = 0
        self._restored_at = self._saved_ranks = -1

    def expect_change(self) -> None:
        """Forget the recent range of the loss and the gradient norm, so that a planned rise is not taken for a spike.

        Call it on all ranks at the moment when the data or the loss changes, as in a curriculum.
        """
        self._judge.forget()

    @on(Events.STARTED, phase=Phase.SEED)
    def _await_checkpoint(self, engine: Engine) -> None:
        if not self._run.state.resumed:
            self._start_over()
        self._awaits_checkpoint, self._saved_ranks = True, self._run.state.layout.world_size
        self._run.state.run_contexts.callback(self._stop_waiting, engine)

    @on(Events.STARTED, phase=Phase.INITIALIZE)
    def _stop_waiting(self, engine: Engine) -> None:
        self._awaits_checkpoint = False

    @on(Events.STARTED, phase=Phase.FINISH)
    def _begin(self, engine: Engine) -> None:
        step, good = self._run.state.step, self._copies.get("good")
        self._contents.begin()
        if good is not None and (misfit := self._contents.misfit(good, self._saved_ranks)):
            warn(
                f"{self.name} cannot use its saved state, since {misfit}. "
                f"If there is a spike, it will go back to the state of step {step} instead."
            )
            good = None
        if good is None:
            self._copies, self._steps = {"good": self._contents.take()}, {"good": step}
        self._contents.follow(self._copies["good"])

    # After clipping, which has measured the norm already.
    @on(Events.GRADIENTS_READY, phase=Phase.SCALE)
    @same_on_all_ranks
    def _measure(self, engine: Engine) -> None:
        state = self._run.state
        if not state.window.skipped:
            self._norm = state.metrics.get(state.window.prefix + "grad_norm")
            if self._norm is None and self._wants_norm():
                self._norm = state.window.gradient_norm()
            self._contents.before_update(self._copies)

    def _wants_norm(self) -> bool:
        """Each turn's last window before a reading is measured in any case, and so is the run's last."""
        state, step = self._run.state, self._run.step
        is_sampled = -state.next_step % self._interval < (len(step.cycle) if step else 1)
        return is_sampled or state.finished or state.next_step == state.max_steps or self._judge.needs_every_norm

    # Before anything validates or saves the weights.
    @on(Events.ITERATION_COMPLETED, phase=Phase.GUARD)
    def _watch(self, engine: Engine) -> None:
        state = self._run.state
        if state.window.is_open:
            return
        self._unread.add(state, self._norm, with_loss=state.window.applied or not self._batch_is_at_fault())
        # To skip an update, the host has waited for the device already.
        if state.step % self._interval and state.window.applied and not state.finished:
            return
        alarm = self._judge.take(self._unread.read(state), self._steps.get("candidate"), is_last=state.finished)
        if alarm is None and "candidate" in self._copies and self._judge.probation_is_over:
            alarm = self._end_probation()
        if alarm is None and state.finished:  # no later loss or copy would show it
            alarm = self._find_non_finite(self._contents.as_it_is(), state.step)
        if alarm is not None and state.step not in (self._restored_at, self._steps["good"]):  # or nothing has changed
            self._go_back(alarm)

    def _batch_is_at_fault(self) -> bool:
        """A loss says nothing of the weights if a guard has traced its NaN to the data."""
        return any(guard.offered_cause() == "input" for guard in self._run.handlers_with("offered_cause"))

    def _find_non_finite(self, copy: Copy, step: int) -> Alarm | None:
        name = self._contents.first_non_finite(copy, self._copies["good"])
        return Alarm(f"{name} was not finite at step {step}") if name else None

    @on(Events.ITERATION_COMPLETED, phase=Phase.DECIDE)
    def _copy_if_due(self, engine: Engine) -> None:
        state = self._run.state
        if self.when.due(state) and "candidate" not in self._copies and not state.finished:
            self._copies["candidate"], self._steps["candidate"] = self._contents.take(), state.step
            self._judge.begin_probation()

    def _end_probation(self) -> Alarm | None:
        candidate, step = self._copies.pop("candidate"), self._steps.pop("candidate")
        if alarm := self._find_non_finite(candidate, step):
            return alarm
        if self._judge.began_in_range():
            self._copies["good"], self._steps["good"] = candidate, step
            self._contents.follow(candidate)
            self._judge.note_good()
        return None

    def _go_back(self, alarm: Alarm) -> None:
        step, good = self._run.state.step, self._steps["good"]
        self._copies, self._steps, self._restored_at = {"good": self._copies["good"]}, {"good": good}, step
        self._contents.restore(self._copies["good"])
        self._trials = self._trials + 1 if alarm.blames_data else 0
        self._judge.go_back(to_new_range=self._trials == _TRIALS)
        text = f"At step {step}, {alarm.why}."
        if not alarm.blames_data and self._counted >= self.max_rollbacks:
            raise RuntimeError(self._giving_up(text, good))
        self._counted += not alarm.blames_data
        text += f" The run goes on from the state of step {good}."
        if self._trials == _TRIALS:
            self._counted, self._trials = self._counted - 1, 0
            text += (
                " The data seems to have changed for good, so the higher values are now taken as normal, and these "
                "rollbacks do not count towards max_rollbacks."
            )
        elif alarm.blames_data:
            text += _NO_BETTER
        self._tried.append(text)
        self._run.publish("incident", {"kind": "rollback", "text": text, "to_step": good})
        if self._run.state.layout.rank == 0 and not self._run.handlers_with("on_publish"):
            notify(text)

    def _giving_up(self, text: str, good: int) -> str:
        tried = "".join(f"\n- {each}" for each in self._tried)
        remedy = "Lower the learning rate, clip the gradients or check the data"
        if any(_NO_BETTER in each for each in self._tried):
            remedy = "If a harder stretch of the data recurs, shuffle the data or make patience twice its length"
        return (
            f"{text} {self.name} gives up, since max_rollbacks is {self.max_rollbacks}, and has put back the weights "
            f"of step {good}. {remedy}, or resume with a larger max_rollbacks.{tried and ' It has tried:'}{tried}"
        )

    def _side(self, side: str) -> dict[str, Any]:
        """While a run starts, a checkpoint looks here for how to shard the copies that it is about to load."""
        if not self._awaits_checkpoint:
            return {role: copy[side] for role, copy in self._copies.items()}
        return dict.fromkeys(("good", "candidate"), self._contents.template()[side])

    def _load_side(self, side: str, copies: dict[str, Any]) -> None:
        self._copies = {role: self._copies.get(role, {}) | {side: each} for role, each in copies.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "copies": self._side("shared"),
            "steps": dict(self._steps),
            "moving": sorted(self._contents.moving),
            "group_keys": [sorted(keys) for keys in self._contents.group_keys],
            "tried": list(self._tried),
            "counts": [self._counted, self._trials, self._restored_at],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_side("shared", state["copies"])
        self._steps, self._tried = dict(state["steps"]), list(state["tried"])
        self._counted, self._trials, self._restored_at = state["counts"]
        self._contents.moving = set(state["moving"])
        for keys, saved in zip(self._contents.group_keys, state["group_keys"], strict=False):
            keys.update(saved)

    def _own_state(self) -> dict[str, Any]:
        return {
            "copies": self._side("own"),
            "unread": self._unread.saved(),
            "ranks": self._run.state.layout.world_size,
            # Here, since this part is put back after a resumed run's EPOCH_STARTED has called `expect_change` again.
            "judge": self._judge.saved(),
        }

    def _load_own(self, state: dict[str, Any]) -> None:
        self._load_side("own", state["copies"])
        self._unread.load(state["unread"])
        self._judge.load(state["judge"])
        self._saved_ranks = state["ranks"]
