"""Keeping NaN and infinity out of the weights."""

import math
from typing import Any

import torch

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import Attachment, Replay, Run, check_integer, check_positive, gather_json, same_on_all_ranks, warn

from .diagnosis import diagnose
from .tracer import FORWARD_FUNCTION, LOSS, Tracer

_BAD_BATCH = "The weights are unharmed. To skip such batches, raise max_skips."
_BAD_WEIGHT = (
    "Skipping batches cannot cure a weight, so go back to a checkpoint. "
    "To have trained weights put back automatically, attach Rollback with GuardNonFinite(max_skips=3) or more."
)


class GuardNonFinite(Handler):
    """Keep NaN and infinite gradients from the weights, and say where the first such value came from.

    The message names the rank, the batch and a `Loader`'s samples, and the input, weight or operation at fault. The
    sinks get it as an `incident` of the kind "non_finite", with `text`, `place`, and where they are known, `rank` and
    `batch`. While nothing is wrong, the guard waits for the device once per step, to read the gradients' norm.

    An fp16 overflow is normal: `MixedPrecision` skips it, and it does not count towards `max_skips`. If the loss itself
    is not finite, or the loss scale is down to 1, the guard still finds the cause and publishes it. It also adds the
    cause to the error that comes when the scale falls below its minimum.

    **The replay.** To find the cause, the guard runs the failed update's passes again, with the same batches, random
    state and buffers, and looks at the result of every operation. All ranks replay together. Afterwards the guard puts
    back the weights, gradients, buffers, random generators, metrics, the modules' attributes, and the `state_dict` of
    the step and of the handlers that took part. So the run goes on with the same bits as with no replay. A replay is
    slower than the passes were, waits for the device after each operation, and needs host memory for a copy of the
    rank's weights and gradients. It has not run on a GPU, and so not with `SyncBatchNorm`.

    - The forward and backward events fire again, since a listener may be the cause. What a function or a hook does
      outside the run, such as printing or adding to a list, happens twice. A random generator of your own is rewound
      if a module, the step or a listener holds it or refers to it by name.
    - A compiled model is replayed without compiling, which can take more memory and draw other dropout masks.
    - An adopted ignite step function is never called twice. The replay uses the `forward` and `loss_fn` that you gave
      to `adopt`, with no autocast. There is no replay without `loss_fn`, or if the model itself communicates with
      other ranks.
    - If a replay raises an error in one process, the message says so and the run goes on. On several ranks the error
      ends the job, since the other ranks might otherwise wait for ever.
    - The guard holds a copy of the batches. An object in a batch that is not a tensor, tuple, list, dict or dataclass
      is held without a copy, so a listener must not change it in place.

    Args:
        max_skips: How many such updates in a row to skip, each with a warning, before raising. A skipped update's
            changes to buffers, such as BatchNorm's statistics, are undone too, as by `kit.preserved_buffers`. Under
            `Alternate`, each step has its own count.
        name: The handler's label in messages and params, and the key of its state in a checkpoint.
        replay_mb: How many MiB of batches each rank may hold for a replay. The guard keeps a copy of the buffers and of
            each of an update's batches on the training device until the update. With `Accumulate(8)` and batches of
            40 MiB, that is 320 MiB on each rank. An update with larger batches than the limit is not replayed, and 0
            turns the replay off.

    Raises:
        ValueError: `max_skips` or `replay_mb` is out of range.
        FloatingPointError: During the run, `max_skips` is used up. Every rank raises, before the update is applied.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import GuardNonFinite
        >>> model = torch.nn.Linear(1, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> engine.attach(GuardNonFinite()).run([(torch.tensor([[torch.nan]]), torch.ones(1, 1))])
        Traceback (most recent call last):
        FloatingPointError: The gradients of step 1 are not finite. The first NaN was in the input batch[0] (row 0), ...
    """

    needs = "model"
    claims = ("guard against non-finite gradients",)
    shared_state = True
    reported_metrics = ()
    _run: Run
    _replay: Replay

    def __init__(self, max_skips: int = 0, *, name: str | None = None, replay_mb: float = 1024) -> None:
        super().__init__(name=name)
        check_integer("max_skips", max_skips, minimum=0)
        check_positive("replay_mb", replay_mb, zero=True, infinite=True)
        self.max_skips = max_skips
        self.replay_mb = replay_mb
        self._skips_by_turn: dict[str, int] = {}
        self._tracer: Tracer | None = None
        self._place: str | None = None
        self._blames_weight = False
        #: The message about the last fp16 overflow's cause, unless an update has been made since.
        self._overflow: str | None = None

    def settings(self) -> dict[str, Any]:
        """`replay_mb` changes no result, so a resumed run may differ in it."""
        return {"max_skips": self.max_skips}

    def offered_cause(self) -> str | None:
        """Return the `place` that was found for the current window, or None. It is the same on all ranks."""
        return self._place

    @property
    def _skips(self) -> int:
        """The skips in a row of the step whose turn it is. Under `Alternate`, each step has its own count."""
        return self._skips_by_turn.get(self._run.state.window.turn, 0)

    @_skips.setter
    def _skips(self, skips: int) -> None:
        self._skips_by_turn[self._run.state.window.turn] = skips

    def on_attach(self, attachment: Attachment) -> None:
        self._run = attachment.run

    @on(Events.STARTED, phase=Phase.PLACE)
    def _start(self, engine: Engine) -> None:
        self._replay, self._overflow = Replay(self._run, most_bytes=self.replay_mb * 2**20), None
        self._run.state.run_contexts.callback(self._replay.release)
        if not self._run.state.resumed:
            self._skips_by_turn = {}

    @on(Events.STEP_STARTED, phase=Phase.FINISH)
    def _hold_first_batch(self, engine: Engine) -> None:
        self._place = None
        self._replay.hold()

    @on(Events.ITERATION_STARTED, phase=Phase.FINISH)
    def _hold_later_batch(self, engine: Engine) -> None:
        if self._run.state.window.batches > 1:
            self._replay.hold()

    @on(Events.FORWARD_STARTED, phase=Phase.PLACE)
    @on(Events.FORWARD_COMPLETED, phase=Phase.FINISH)
    def _follow_replay(self, engine: Engine) -> None:
        if self._tracer is not None:
            self._tracer.enter_stage(FORWARD_FUNCTION if engine.last_event_name == Events.FORWARD_STARTED else LOSS)

    @on(Events.GRADIENTS_READY, phase=Phase.GUARD)
    @same_on_all_ranks
    def _guard(self, engine: Engine) -> None:
        state = self._run.state
        if state.window.skipped:
            if self._is_more_than_an_overflow():
                self._overflow = self._explain("and the loss scale cannot cure that")
            return
        self._overflow = None
        if math.isfinite(state.window.gradient_norm(share=True)):
            self._skips = 0
            return
        self._skips += 1
        if self._skips > self.max_skips:
            text = self._explain(f"for {self._skips} updates in a row" if self._skips > 1 else "")
            raise FloatingPointError(f"{text} {_BAD_WEIGHT if self._blames_weight else _BAD_BATCH}")
        warn(self._explain("so the update is skipped"))
        state.window.skip("the gradients are not finite")

    def _is_more_than_an_overflow(self) -> bool:
        """Under fp16, a NaN is more than an overflow if the loss is not finite, or the scale is down to 1."""
        state, window = self._run.state, self._run.state.window
        if not any(
            each.offered_dtype(state.device) == torch.float16 for each in self._run.handlers_with("offered_dtype")
        ):
            return False
        if math.isfinite(window.gradient_norm()):
            return False
        loss, scale = window.means.on_device().get("loss", 0.0), state.metrics.get(window.prefix + "loss_scale", 2)
        return any(gather_json(state.layout, bool(scale <= 1 or not math.isfinite(loss))))

    def _explain(self, consequence: str) -> str:
        run, self._tracer = self._run, Tracer(self._run)
        try:
            cause, facts, self._blames_weight = diagnose(run, self._replay, self._tracer)
        finally:
            self._tracer = None
        step, self._place = run.state.next_step, facts["place"]
        text = f"The gradients of step {step} are not finite{consequence and ', '}{consequence}. {cause}"
        run.publish("incident", {"kind": "non_finite", "text": text, **facts}, step)
        return text

    @on(Events.OPTIMIZER_STEPPED | Events.STEP_SKIPPED, phase=Phase.SYNC)
    def _end_window(self, engine: Engine) -> None:
        if self.max_skips and not self._run.state.window.applied:
            self._replay.restore_buffers()
        self._replay.release()

    @on(Events.EXCEPTION_RAISED, phase=Phase.GUARD)
    def _add_cause(self, engine: Engine, error: BaseException) -> None:
        """`MixedPrecision` gives up when the scale falls below its minimum, and knows no cause."""
        if self._overflow is not None and isinstance(error, FloatingPointError):
            error.add_note(self._overflow)

    def state_dict(self) -> dict[str, Any]:
        return {"skips": dict(self._skips_by_turn)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        skips = state["skips"]
        self._skips_by_turn = dict(skips) if isinstance(skips, dict) else {"": skips}  # the first release had one count
