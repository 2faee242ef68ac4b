"""AutoTrainer, which chooses the handlers for a model and a machine."""

import inspect
import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

import camshaft.handlers as handlers
from camshaft.auto.defaults import build_optimizer, forward_for, sample_batch
from camshaft.auto.hardware import DeviceConfig, TrainerStrategy, detect
from camshaft.auto.memory import estimate
from camshaft.auto.plan import PRESETS, choose_precision, format_size, make_plan
from camshaft.auto.recomputing import blocks_to_recompute, recomputing
from camshaft.common.notices import notify, warn
from camshaft.common.options import check_choice, check_flags, check_integer, check_positive
from camshaft.core.engine import Engine
from camshaft.core.events import Events, Phase
from camshaft.core.passes import Forward
from camshaft.core.state import State
from camshaft.data.loader import Loader
from camshaft.distributed.launch import launch
from camshaft.handlers.ranks.units import shard_units
from camshaft.kit import gather_json, run_of
from camshaft.kit.every import Every
from camshaft.kit.handler import Handler
from camshaft.sinks import ConsoleSink, MLflowSink
from camshaft.steps.train_step import TrainStep

_MOOT = {
    "fsdp_backward_prefetch": "FSDP2 always prefetches before a unit's backward pass; see Shard(prefetch=...)",
    "fsdp_limit_all_gathers": "FSDP2 bounds its memory with no rate limiter",
    "fsdp_use_orig_params": "FSDP2 always keeps the original parameters",
}
_GUARDED_SKIPS = 10


class AutoTrainer(Engine):
    """An engine that chooses and attaches the handlers that suit the hardware and the model.

    `auto_trainer` is another name for this class. It is an ordinary `Engine`, so you can attach further handlers and
    listeners. The defaults suit a language model. An option that has no effect in the chosen set-up gives a warning.

    **The plan.** The trainer counts the processes that were launched. If GPUs are idle, it prints the `torchrun`
    command that uses them. It takes the first of these that fits in memory: a whole copy of the model on each rank,
    sharding within a node, sharding over all ranks, that with recomputed activations, and that with CPU offload too.
    One process can only recompute. If nothing fits, the trainer takes the last and warns. It recomputes the layers of
    `fsdp_transformer_layer_cls`, or else the model's repeated blocks, and only if that saves a tenth of the
    activations. A `Recompute` in `callbacks` replaces that choice, and the estimate allows for it.

    **The memory estimate** adds the weights, the gradients of trainable parameters, the optimizer's state and the
    activations. The state is measured on a small copy of the optimizer. The activations are traced in a forked process,
    with tensors that have shapes and no data. The trace uses the first batch, or the longest samples of a `Loader` that
    has `lengths`. It fails for a model whose control flow depends on values, and in a worker of a
    `multiprocessing.Pool`. By torch's source, it also fails on a machine with a GPU once this process has run a
    backward pass. The activations are then a rough guess, and the plan says so.

    Args:
        model: The model. By default it takes token ids, and returns logits of the shape `[batch, context, vocabulary]`
            or an object with `.logits`.
        optimizer: An optimizer, a list of optimizers, or an optimizer class. A class is built with `fused=True` where
            that is possible, and with weight decay only on trainable tensors of two or more dimensions.
        dataloader: The training data. By default a batch is `(input_ids, labels)`, both of the shape
            `[batch, context]`, with the labels already shifted.
        device: "auto", "cpu", "cuda", "cuda:N", "mps", "cpu:auto", "cuda:auto", or a `DeviceConfig`.
        context_length: For the memory estimate, the tokens in a row of a stream's batches. If you change it, it is also
            taken as the length of the longest batch of other data.
        grad_accum_steps: The number of batches in an update.
        use_amp: Whether to use mixed precision: bf16 where the GPU has it, else fp16. A CPU keeps full precision.
        loss: A loss class, instance or function. The default is the cross-entropy over tokens. The model's own loss is
            used with `loss=None`, and by default if the batches are mappings with "labels". A stream's batches cannot
            be looked at beforehand, so there you must pass `loss=None`.
        callbacks: Further handlers. On several ranks, add `Seed` so that the ranks' dropout differs.
        scheduler: A torch scheduler to use in place of `WarmupCosine`, or a function that builds one from an
            optimizer, and is called for each. A `ReduceLROnPlateau` follows `valid/loss`.
        grad_clip_norm: The norm to which `ClipGradients` limits the gradients. By default they are not clipped.
        warmup_steps: The length of the warm-up, as in `WarmupCosine`.
        total_steps: The length of the schedule, as in `WarmupCosine`. It is also the default limit of `train`.
        min_lr: The learning rate at the end of the schedule.
        learning_rate: The learning rate, if `optimizer` is a class.
        weight_decay: The weight decay, if `optimizer` is a class.
        use_warmup_cosine: Whether to attach `WarmupCosine` when there is no `scheduler`.
        preset: "balanced" plans to fill at most 80% of a device. "speed" fills 92%, and never offloads.
            "memory_efficient" fills 80%, and with several processes always shards fully and offloads. "conservative"
            fills 65%, avoids fp16, and skips up to ten updates in a row whose gradients are not finite.
        force_strategy: A `TrainerStrategy`, or its name, to use in place of the plan's choice.
        verbose: Whether to print the plan and the progress.
        ddp_find_unused_parameters: The `find_unused_parameters` of `GradientSync`.
        ddp_broadcast_buffers: The `broadcast_buffers` of `GradientSync`.
        ddp_bucket_cap_mb: The `bucket_cap_mb` of `GradientSync`.
        fsdp_min_num_params: The `min_params` of `Shard`.
        fsdp_transformer_layer_cls: The `layers` of `Shard`, which are also the layers to recompute.
        fsdp_backward_prefetch: It has no effect, since FSDP2 always prefetches before a backward pass.
        fsdp_limit_all_gathers: It has no effect, since FSDP2 bounds its memory without a rate limiter.
        fsdp_use_orig_params: It has no effect, since FSDP2 always keeps the original parameters.
        valid_data: The data for `Validate`.
        checkpoint_dir: The folder for `Checkpoint`. It keeps the last two checkpoints, and with `valid_data` also the
            one with the best `valid/loss`. On the main thread, `GracefulStop` then saves and stops on a signal.
        experiment: The name of an MLflow experiment to log the run to.
        when: When to validate and to save.
        forward: For batches of another form, a function `forward(model, batch)` that returns `(prediction, target)`.
        samples_per_step: In place of `grad_accum_steps`, the number of samples in an update on any hardware, or a
            function from the step to that number, as in `Accumulate(samples=...)`. The data must be a `Loader`.

    Attributes:
        plan: The choice and its reasons. Print it, or read its `strategy`, `precision`, `recompute`, `cpu_offload`,
            `memory_bytes` and `fits`.
        handlers: The handlers that the trainer has attached.

    Raises:
        ValueError: An option is out of range, or two options conflict. Also if the device or the forced strategy is not
            possible here, or the model has lazy layers that are not built yet.
        TypeError: `optimizer` is not a torch optimizer or its class, a flag is not True or False, or `samples_per_step`
            is given without a `Loader`.

    Examples:
        >>> import torch
        >>> from camshaft import AutoTrainer, Loader
        >>> data = Loader([(row[:-1], row[1:]) for row in torch.randint(50, (32, 9))], 8)
        >>> model = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.Linear(16, 50))
        >>> trainer = AutoTrainer(model, torch.optim.AdamW, data, grad_clip_norm=1.0, device="cpu", verbose=False)
        >>> [handler.name for handler in trainer.handlers]
        ['ToDevice', 'ClipGradients', 'WarmupCosine']
        >>> trainer.train(epochs=2).step
        8
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | list[Optimizer] | type[Optimizer],
        dataloader: Iterable[Any],
        device: str | torch.device | DeviceConfig = "auto",
        context_length: int = 1024,
        grad_accum_steps: int = 1,
        use_amp: bool = True,
        loss: Any = nn.CrossEntropyLoss,
        callbacks: Iterable[Handler] | None = None,
        scheduler: Any = None,
        grad_clip_norm: float | None = None,
        warmup_steps: int | None = None,
        total_steps: int | None = None,
        min_lr: float = 0.0,
        learning_rate: float = 3e-4,
        weight_decay: float = 0.0,
        use_warmup_cosine: bool = True,
        preset: str = "balanced",
        force_strategy: TrainerStrategy | str | None = None,
        verbose: bool = True,
        ddp_find_unused_parameters: bool = False,
        ddp_broadcast_buffers: bool = True,
        ddp_bucket_cap_mb: float = 25,
        fsdp_min_num_params: int = 100_000_000,
        fsdp_transformer_layer_cls: Any = None,
        fsdp_backward_prefetch: str | None = "BACKWARD_PRE",
        fsdp_limit_all_gathers: bool = True,
        fsdp_use_orig_params: bool = True,
        *,
        valid_data: Any = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        experiment: str | None = None,
        when: Every = Every(epochs=1),
        forward: Forward | None = None,
        samples_per_step: int | Callable[[int], int] | None = None,
    ) -> None:
        given = _Arguments(dict(locals()))
        given.check()
        for option, reason in _MOOT.items():
            given.unused(reason, option)
        forced = _forced_strategy(force_strategy, device)
        chosen_device, hardware = detect(device)

        if isinstance(model, nn.Module) and any(map(nn.parameter.is_lazy, model.parameters())):
            raise ValueError(
                "AutoTrainer needs the model's size, but the model has lazy layers that are not built yet. "
                "Call it once on a batch first."
            )
        loss_fn = loss() if isinstance(loss, type) else loss
        if isinstance(optimizer, Optimizer | list | tuple):
            given.unused("the optimizer is built already", "learning_rate", "weight_decay")
        else:
            modules = [module for module in (model, loss_fn) if isinstance(module, nn.Module)]
            optimizer = build_optimizer(optimizer, modules, learning_rate, weight_decay)
        most = -(-samples_per_step // hardware.processes) if isinstance(samples_per_step, int) else None
        batch, source = sample_batch(dataloader, context_length, stretch=given.changed("context_length"), most=most)
        # A batch of keywords with labels in it is how Hugging Face models are asked for their own loss.
        if not given.changed("loss") and forward is None and isinstance(batch, Mapping) and "labels" in batch:
            loss_fn = None
        forward = forward if loss_fn is None else forward_for(loss_fn, forward)
        step = TrainStep(model, optimizer, loss_fn, forward=forward)
        super().__init__(step)

        layers = handlers.Shard(fsdp_transformer_layer_cls).layers
        precision, _ = choose_precision(hardware, preset, use_amp)
        callbacks = list(callbacks or ())
        named = [layer for each in callbacks if isinstance(each, handlers.Recompute) for layer in each.layers]
        blocks = blocks_to_recompute(model, named or layers)
        estimated = partial(
            estimate,
            batch=batch,
            units=shard_units(model, layers, fsdp_min_num_params),
            autocast=torch.bfloat16 if precision else None,
            gradients_persist=given.accumulates() or hardware.processes > 1,
        )
        memory = estimated(recomputing(step, blocks) if named else step)
        self.plan = make_plan(
            hardware,
            replace(memory, notes=(source, *memory.notes)),
            preset,
            use_amp=use_amp,
            forced=forced,
            recomputed=lambda: estimated(recomputing(step, blocks)).activations if blocks and not named else None,
        )
        self.dataloader = dataloader
        self._total_steps, self._stopper = total_steps, handlers.GracefulStop()
        self.handlers: list[Handler] = [
            handlers.ToDevice(chosen_device),
            *self._for_the_update(given),
            *self._for_the_ranks(given),
            *self._for_the_rate(given),
            *self._for_watching(given),
            *([handlers.Recompute(blocks)] if self.plan.recompute else []),
            *callbacks,
        ]
        self.attach(*self.handlers)
        if hardware.processes > 1:  # as soon as the ranks have met, and before any of them spreads the model
            self._controller.listeners.add(Events.STARTED, self._compare_plans, Phase.PARTITION)
        if verbose and launch().rank == 0:
            script = shlex.join(sys.argv) if sys.argv[0].endswith(".py") else "your_script.py"
            notify(str(self.plan).replace("SCRIPT", script))
        if not self.plan.fits:
            warn(
                f"Training may not fit: it needs about {format_size(self.plan.memory_bytes)} per process. "
                "Use smaller batches with samples_per_step or grad_accum_steps, or more processes."
            )

    def train(self, epochs: int | None = None, max_steps: int | None = None) -> State:
        """Train on the trainer's data until the first limit is reached.

        With neither limit, the run lasts for `total_steps`, or else for one epoch.

        Args:
            epochs: The epoch after which the run ends.
            max_steps: The update after which the run ends.

        Returns:
            The engine's state at the end of the run.

        Raises:
            ValueError: A limit is not a positive integer.
            RuntimeError: The ranks' plans differ in their strategy or precision.
        """
        check_integer("epochs", epochs, optional=True)
        if epochs is None and max_steps is None:
            max_steps = self._total_steps
        if self._stopper in self.handlers and threading.current_thread() is not threading.main_thread():
            notify("Only the main thread gets signals, so this run will not save and stop when a signal comes.")
            run_of(self).detach(self._stopper)
            self.handlers.remove(self._stopper)
        return self.run(self.dataloader, max_epochs=epochs, max_steps=max_steps)

    def _compare_plans(self, engine: Engine) -> None:
        """Each rank has made its plan alone. Ranks that differ would hang, or add scaled gradients to unscaled ones."""
        own = f"{self.plan.strategy.name} with {self.plan.precision or 'full precision'}"
        plans = gather_json(run_of(engine).state.layout, own)
        if other := next((rank for rank, plan in enumerate(plans) if plan != plans[0]), None):
            raise RuntimeError(
                f"AutoTrainer chose {plans[0]} on rank 0, but {plans[other]} on rank {other}, since the ranks' first "
                "batches or devices differ. Pass force_strategy to give all ranks one strategy, or use_amp=False to "
                "give them one precision."
            )

    def _for_the_update(self, given: "_Arguments") -> Iterable[Handler]:
        if given["grad_accum_steps"] > 1:
            yield handlers.Accumulate(given["grad_accum_steps"])
        if given["samples_per_step"] is not None:
            yield handlers.Accumulate(samples=given["samples_per_step"])
        if given["grad_clip_norm"] is not None:
            yield handlers.ClipGradients(given["grad_clip_norm"])
        if self.plan.precision is not None:
            yield handlers.MixedPrecision(self.plan.precision)
        if self.plan.guard_non_finite:
            yield handlers.GuardNonFinite(_GUARDED_SKIPS)

    def _for_the_ranks(self, given: "_Arguments") -> Iterable[Handler]:
        strategy = self.plan.strategy
        reason = f"the strategy is {strategy.name}"
        if strategy == TrainerStrategy.MULTI_GPU_DDP:
            yield handlers.GradientSync(
                find_unused_parameters=given["ddp_find_unused_parameters"],
                broadcast_buffers=given["ddp_broadcast_buffers"],
                bucket_cap_mb=given["ddp_bucket_cap_mb"],
            )
        else:
            given.unused(reason, "ddp_find_unused_parameters", "ddp_broadcast_buffers", "ddp_bucket_cap_mb")
        if strategy in (TrainerStrategy.MULTI_GPU_FSDP_FULL, TrainerStrategy.MULTI_GPU_FSDP_HYBRID):
            hybrid = strategy == TrainerStrategy.MULTI_GPU_FSDP_HYBRID
            layers, min_params = given["fsdp_transformer_layer_cls"], given["fsdp_min_num_params"]
            yield handlers.Shard(layers, min_params, hybrid, self.plan.cpu_offload)
        else:
            given.unused(reason, "fsdp_min_num_params", *["fsdp_transformer_layer_cls"] * (not self.plan.recompute))

    def _for_the_rate(self, given: "_Arguments") -> Iterable[Handler]:
        scheduler = given["scheduler"]
        if scheduler is None and given["use_warmup_cosine"]:
            yield handlers.WarmupCosine(given["warmup_steps"], given["total_steps"], given["min_lr"])
            return
        given.unused(
            "use_warmup_cosine is off" if scheduler is None else "a scheduler is given", "warmup_steps", "min_lr"
        )
        if scheduler is not None:
            builds_one = callable(scheduler) and not hasattr(scheduler, "optimizer")
            for index, each in enumerate(map(scheduler, self.state.optimizers) if builds_one else [scheduler]):
                metric = "valid/loss" if isinstance(each, ReduceLROnPlateau) else None
                yield handlers.Schedule(each, metric=metric, name=f"Schedule({index})" if index else None)

    def _for_watching(self, given: "_Arguments") -> Iterable[Handler]:
        validated, when = given["valid_data"] is not None, given["when"]
        if validated:
            yield handlers.Validate(given["valid_data"], when)
        if given["checkpoint_dir"] is not None:
            best: dict[str, Any] = {"keep_best": 1, "score": "valid/loss"} if validated else {}
            yield handlers.Checkpoint(given["checkpoint_dir"], when, keep_last=2, **best)
            yield self._stopper
        elif not validated:
            given.unused("there is neither valid_data nor checkpoint_dir", "when")
        console = [ConsoleSink()] if given["verbose"] else []
        mlflow = [] if given["experiment"] is None else [MLflowSink(given["experiment"])]
        if console or mlflow:  # under its own name, so that the user can attach another
            yield handlers.EventBus(*console, *mlflow, name="AutoTrainerBus")


auto_trainer = AutoTrainer


class _Arguments(dict[str, Any]):
    def check(self) -> None:
        check_choice("preset", self["preset"], PRESETS)
        for option in ("context_length", "grad_accum_steps", "fsdp_min_num_params"):
            check_integer(option, self[option])
        check_integer("warmup_steps", self["warmup_steps"], minimum=0, optional=True)
        check_integer("total_steps", self["total_steps"], optional=True)
        check_positive("learning_rate", self["learning_rate"])
        check_positive("weight_decay", self["weight_decay"], zero=True)
        for option in ("grad_clip_norm", "min_lr", "ddp_bucket_cap_mb"):
            if self[option] is not None:
                check_positive(option, self[option], zero=True, infinite=True)  # its handler checks the rest
        options = inspect.signature(AutoTrainer).parameters.values()
        check_flags(**{each.name: self[each.name] for each in options if each.annotation is bool})
        if self["samples_per_step"] is not None:
            self._check_samples()

    def _check_samples(self) -> None:
        samples, data = self["samples_per_step"], self["dataloader"]
        if not callable(samples):
            check_integer("samples_per_step", samples)
        if self.changed("grad_accum_steps"):
            raise ValueError("samples_per_step and grad_accum_steps both set the size of an update. Give only one.")
        if not isinstance(data, Loader):
            raise TypeError(
                f"samples_per_step needs a camshaft.Loader, not a {type(data).__name__}. "
                "Pass Loader(dataset, batch_size), or count batches with grad_accum_steps."
            )

    def accumulates(self) -> bool:
        """Whether one process would need several batches for an update."""
        samples = self["samples_per_step"]
        if samples is None:
            return self.changed("grad_accum_steps")
        return callable(samples) or bool(samples > self["dataloader"].batch_size)

    def changed(self, option: str) -> bool:
        return bool(self[option] != inspect.signature(AutoTrainer).parameters[option].default)

    def unused(self, reason: str, *options: str) -> None:
        for option in filter(self.changed, options):
            warn(f"{option}={self[option]!r} has no effect: {reason}.")


def _forced_strategy(argument: TrainerStrategy | str | None, device: Any) -> TrainerStrategy | None:
    names = {str(each).lower() for each in (argument, getattr(device, "strategy", None)) if each is not None}
    if len(names) > 1:
        raise ValueError(f"force_strategy and the DeviceConfig's strategy differ ({sorted(names)}). Give only one.")
    for name in names:
        check_choice("The strategy", name, map(str, TrainerStrategy))
        return TrainerStrategy(name)
    return None
