"""Trying on the user's own engine that splitting a batch changes nothing."""

import warnings
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.checks.trial import Build, PromiseReport, built, difference
from camshaft.kit import (
    Claim,
    Run,
    batch_size,
    check_integer,
    fingerprint,
    map_tensors,
    named_parameters,
    preserved_randomness,
    random_state,
    run_of,
    tensors_in,
)

#: Relative to a tensor's largest gradient: what rounding can explain in each precision.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def check_split(build: Build, *, steps: int = 3) -> PromiseReport:
    """Check that splitting a batch does not change your model's update.

    Accumulation and data parallelism both split batches. The check computes each batch's gradients whole, and again
    accumulated over two unequal parts. It cuts every tensor of a batch along its first dimension. The two results
    must agree up to the rounding of the precision in use. If they do not, the report names the likely cause:
    BatchNorm, random draws, samples that affect each other, or a wrong count of targets.

    It runs in one process, and makes no update. Your `Checkpoint`, `EventBus` and `Profile` are detached first, so
    they write nothing.

    Args:
        build: A function that makes a new model and engine at each call, and returns `(engine, data)`. The global
            random generators are seeded before each call.
        steps: How many of the data's first batches to try. Under `Alternate`, at least one is tried for each turn.

    Returns:
        A report that prints, with `ok`, `largest_difference`, `first_tensor` and `cause`. The difference is relative
        to each parameter's largest gradient. `first_tensor` and `cause` are None if the check passes.

    Raises:
        ValueError: The engine has run before or has no `Step`. Also if none of the batches has two samples, a batch
            cannot be cut, or none gives finite gradients.
        TypeError: `build` does not return `(engine, data)`.
        RuntimeError: The program was launched on several ranks.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.checks import check_split
        >>> def build():
        ...     model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
        ...     engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        ...     return engine, [(torch.randn(12, 4), torch.randn(12, 1))]
        >>> report = check_split(build)
        >>> report.ok, report.cause
        (False, 'BatchNorm (0) takes its statistics from each part. ...')
    """
    check_integer("steps", steps)
    with preserved_randomness(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*in a row were skipped|.*counts=lambda")  # the report says what matters
        run, data, _ = built(build)
        if run.step is None:
            raise ValueError(
                "check_split accumulates gradients, which an adopted step function cannot do. Use a TrainStep."
            )
        batches = [batch for batch in islice(data, max(steps, len(run.step.cycle))) if (batch_size(batch) or 0) > 1]
        if not batches:
            raise ValueError("check_split needs batches of at least two samples, along the tensors' first dimension.")
        whole = _Gradients(run, batches, 1)
        split = _Gradients(built(build).run, [part for batch in batches for part in _cut(batch)], 2)
    pairs = [pair for pair in zip(whole.steps, split.steps, strict=True) if all(pair) and _are_finite(pair[0])]
    if not pairs:
        raise ValueError(
            "check_split has nothing to compare, since none of the batches gave finite gradients. Attach "
            "GuardNonFinite to a run to find the cause. Under fp16, give MixedPrecision a smaller init_scale."
        )
    differences: dict[str, float] = {}
    for expected, found in pairs:
        floor = max(float(gradient.abs().max()) for gradient in expected.values()) * 1e-2 + 1e-300
        for name, gradient in expected.items():
            relative = difference(gradient, found.get(name, gradient * 0)) / max(float(gradient.abs().max()), floor)
            differences[name] = max(differences.get(name, 0.0), relative)
    first = next((name for name, size in differences.items() if not size <= whole.tolerance), None)
    cause = None if first is None else _split_cause(run, whole, split)
    return PromiseReport("Splitting a batch does not change the update", max(differences.values()), first, cause)


def _are_finite(gradients: dict[str, Tensor]) -> bool:
    return all(gradient.isfinite().all() for gradient in gradients.values())


def _cut(batch: Any) -> list[Any]:
    size = batch_size(batch) or 0
    spans = slice(max(size // 3, 1)), slice(max(size // 3, 1), None)
    if type(batch) in (tuple, list) and all(type(part) in (tuple, list) and len(part) == size for part in batch):
        return [[part[span] for part in batch] for span in spans]  # each part lists the samples, as for detection
    parts = [map_tensors(batch, partial(_rows, span, size)) for span in spans]
    if batch_size(parts[0]) == size:  # two copies of the batch would pass any check
        raise ValueError(
            f"check_split cannot cut this {type(batch).__name__}. It needs the samples along the first dimension of "
            "tensors, and not in numpy arrays, graphs or packed sequences."
        )
    return parts


def _rows(span: slice, size: int, tensor: Tensor) -> Tensor:
    return tensor[span] if tensor.ndim and len(tensor) == size else tensor


class _Gradients(Handler):
    """Runs windows of `size` batches, and keeps the gradients in place of making the updates."""

    def __init__(self, run: Run, batches: list[Any], size: int) -> None:
        super().__init__()
        self.steps: list[dict[str, Tensor]] = []
        self.predictions: list[Tensor] = []
        self.random, self.tolerance = False, 0.0
        self._generators: Any = None
        if (sizer := run.claimant(Claim.COUNT_SAMPLES)) is not None:  # these batches are cut already
            run.detach(sizer)
        run.state.window.size = size
        self.attach(run.engine)
        run.engine.run(batches, max_epochs=1)

    @on(Events.FORWARD_STARTED, phase=Phase.FINISH)
    def _before(self, engine: Engine) -> None:
        self._generators = fingerprint(random_state(run_of(engine).state.device))

    @on(Events.FORWARD_COMPLETED, phase=Phase.FINISH)
    def _after(self, engine: Engine) -> None:
        state = run_of(engine).state
        self.random |= self._generators != fingerprint(random_state(state.device))
        self.predictions += [tensor.detach().cpu() for tensor in tensors_in(state.prediction)[:1]]
        dtypes = [parameter.dtype for parameter in state.model.parameters()]
        dtypes += [torch.get_autocast_dtype(state.device.type)] * torch.is_autocast_enabled(state.device.type)
        self.tolerance = max(_TOLERANCES.get(dtype, _TOLERANCES[torch.float32]) for dtype in dtypes)

    @on(Events.GRADIENTS_READY, phase=Phase.NORMALIZE)
    def _keep(self, engine: Engine) -> None:
        state = run_of(engine).state
        # A window that is skipped already, as after an fp16 overflow, has no gradients to compare.
        named = () if state.window.skipped else named_parameters(state.model, state.loss_fn).items()
        self.steps.append(
            {name: p.grad.to_dense().to("cpu", copy=True) for name, p in named if p.grad is not None and p.numel()}
        )
        state.window.skip("it is only a check")  # both sides then keep the same weights


def _split_cause(run: Run, whole: _Gradients, split: _Gradients) -> str:
    for name, module in run.state.model.named_modules():
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
            return f"BatchNorm ({name}) takes its statistics from each part. Use GroupNorm or LayerNorm, or freeze it."
    if whole.random:
        return (
            "The model draws random numbers, as dropout does, so the parts get other numbers than the whole batch. "
            "Turn the random draws off, and check again."
        )
    if whole.predictions and whole.predictions[0].ndim and len(split.predictions) == 2 * len(whole.predictions):
        first, joined = whole.predictions[0], torch.cat(split.predictions[:2])
        if first.shape == joined.shape and difference(first, joined) > whole.tolerance * float(first.abs().max()):
            return "A sample's prediction depends on the other samples in its batch."
    return (
        "camshaft has a wrong count of the targets that the loss is a mean over. Return Loss(mean, count=...). "
        "If the loss adds up means over different counts, return them as a dict, and pass "
        "TrainStep(..., counts=lambda batch: {name: count}). A loss that compares samples with each other "
        "cannot be split at all."
    )
