"""Data parallelism with sharded weights, gradients and optimizer state."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor.experimental import implicit_replication

from camshaft import Engine, Events, Phase, on
from camshaft.kit import (
    Attachment,
    Claim,
    check_flags,
    check_integer,
    launch,
    named_parameters,
    notify,
    run_of,
    same_on_all_ranks,
    suggest,
)

from .calls import Calls
from .leftovers import drop_prefetched, forget_failed_update
from .precision import Dtypes, check_dtypes, keep_embeddings_wide, policy_for, weights_of_norms
from .rebind import optimizers_following
from .replicas import DEFAULT_TIMEOUT, Replicas, average_gradients, keep_generators_apart, start_equal
from .units import DEFAULT_MIN_PARAMS, check_layers, roots_of, shard_units
from .usage import Usage


class Shard(Replicas):
    """Split the weights, the gradients and the optimizer's state over the ranks, with torch's FSDP2.

    Attach it in place of `GradientSync`. It does nothing in one process. The model is divided into units, such as
    transformer blocks, and a unit's weights are gathered only while that unit computes. Tied weights stay in one unit.
    An optimizer and a scheduler that you built beforehand keep working. Each rank first builds the whole model on the
    host, unless you build the model on the meta device and attach `Materialize`.

    **What the model must do.** The step's `forward` must call the model or one of its methods, and every rank must run
    the same units. Within a unit, the ranks may use different weights, such as heads or experts, with torch 2.13 or
    later. A weight that no rank used gets no gradient, as in one process. Sparse gradients are refused, and a gradient
    of a gradient, as in a gradient penalty, needs `GradientSync`.

    **With `MixedPrecision`,** the weights, gradients and optimizer state keep their own type, and each unit is gathered
    in 16 bits. What autocast would leave in float32 stays in float32: inputs and buffers are not cast, and an
    embedding's output is float32. A module that holds only vectors, such as a norm, stays whole and uncast on every
    rank, so its weights are ordinary tensors and not `DTensor`s. Other weights, such as an embedding's table, are
    rounded as they are gathered. The gradients of a weight that is used twice in a pass are added in 16 bits.

    **Calling the model yourself.** In a listener or after the run, all ranks together can call `model(x)`,
    `model.generate(...)` or any other public method. They cannot call `model.forward(x)`, a submodule such as
    `model.encoder(x)`, or `save_pretrained`; use `camshaft export` for the weights. If the weights are gathered in 16
    bits, such a call runs under autocast. A call on one rank alone hangs, unless the method calls no layer with
    weights, as one that counts parameters. Hugging Face's `generate` keeps the ranks in step when their sequences end
    at different times, but with a static cache every rank needs the same `max_new_tokens`. In a loop of your own, all
    ranks must make the same number of calls.

    Args:
        layers: The module class, or classes, whose instances are the units. The rest of the model is one more unit.
        min_params: Without `layers`, the units are the smallest modules that have this many parameters.
        hybrid: Shard within groups of this many replicas, and replicate across the groups. True makes each node a
            group, and False shards over all ranks.
        cpu_offload: Whether to keep the weights, the gradients and the optimizer's state on the host.
        uneven: "fill" or "stop", for ranks that run out of data early, as in `GradientSync`.
        reshard_after_forward: Whether to free a unit's gathered weights between its forward and its backward pass.
        prefetch: How many units to gather ahead, beyond what FSDP overlaps by itself.
        reduce_every_batch: With `Accumulate`, False reduces the gradients once per update. Each rank then holds whole
            gradients until the update.
        broadcast_buffers: Whether all ranks take the first rank's buffers after each update, as in `GradientSync`.
        timeout: The seconds for which a collective waits for a silent rank.
        name: The handler's label in messages and params.
        gather_dtype: The type in which weights are gathered. The default is the 16-bit type of `MixedPrecision`.
            `torch.float32` gathers them as they are stored, which a model needs if it uses a weight with autocast off.
        reduce_dtype: The type in which gradients are added up over the ranks. With `MixedPrecision`, the default is
            float32.
        methods: The names of the model's methods that use a weight before they call any layer, as
            `self.encoder(x + self.positions)` does. Other methods gather weights when they first call a layer.

    Raises:
        ValueError: An option is out of range, or names a layer or a method that the model lacks. Also if the model is
            in DDP or FSDP already, or has sparse gradients.
        TypeError: `layers` has something other than classes, or a flag is not True or False.
        RuntimeError: During the run, the ranks ran different units.

    Examples:
        Under `torchrun --nproc-per-node 2`, each rank would hold half of each block.

        >>> import torch
        >>> from camshaft import Engine, Loader, TrainStep
        >>> from camshaft.handlers import Shard
        >>> Block = torch.nn.TransformerEncoderLayer
        >>> model = torch.nn.Sequential(*(Block(4, 2, 8, batch_first=True) for _ in range(2)))
        >>> engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters()), torch.nn.MSELoss()))
        >>> data = Loader(torch.utils.data.TensorDataset(torch.randn(8, 3, 4), torch.randn(8, 3, 4)), 4)
        >>> engine.attach(Shard(Block)).run(data).step
        2
    """

    needs = "step"
    reported_metrics = ()

    def __init__(
        self,
        layers: type[nn.Module] | Iterable[type[nn.Module]] | None = None,
        min_params: int = DEFAULT_MIN_PARAMS,
        hybrid: bool | int = False,
        cpu_offload: bool = False,
        *,
        uneven: str = "fill",
        reshard_after_forward: bool = True,
        prefetch: int = 0,
        reduce_every_batch: bool = True,
        broadcast_buffers: bool = True,
        timeout: float = DEFAULT_TIMEOUT,
        name: str | None = None,
        gather_dtype: torch.dtype | None = None,
        reduce_dtype: torch.dtype | None = None,
        methods: str | Iterable[str] | None = None,
    ) -> None:
        super().__init__(uneven=uneven, broadcast_buffers=broadcast_buffers, check=False, timeout=timeout, name=name)
        check_integer("min_params", min_params)
        check_integer("prefetch", prefetch, minimum=0)
        check_flags(
            cpu_offload=cpu_offload, reshard_after_forward=reshard_after_forward, reduce_every_batch=reduce_every_batch
        )
        check_dtypes(gather_dtype=gather_dtype, reduce_dtype=reduce_dtype)
        if not isinstance(hybrid, bool):
            check_integer("hybrid", hybrid)
        self.layers = (layers,) if isinstance(layers, type) else None if layers is None else tuple(layers)
        self.min_params = min_params
        self.hybrid = hybrid
        self.cpu_offload = cpu_offload
        self.reshard_after_forward = reshard_after_forward
        self.prefetch = prefetch
        self.reduce_every_batch = reduce_every_batch
        self.gather_dtype = gather_dtype
        self.reduce_dtype = reduce_dtype
        self.methods = (methods,) if isinstance(methods, str) else None if methods is None else tuple(methods)
        self._dtypes = Dtypes()
        self._calls: list[Calls] = []
        self._is_narrow = self._holds_gradients = self._has_failed = False
        self._roots: list[Any] = []
        self._units: list[Any] = []
        #: For each root, the units inside it that are gathered ahead.
        self._prefetched: dict[nn.Module, list[Any]] = {}
        self._usage: Usage | None = None

    def on_attach(self, attachment: Attachment) -> None:
        super().on_attach(attachment)
        check_layers(attachment.run.state.model, self.layers)  # fail early, even in one process
        self._roots = roots_of({name: step.model for name, step in attachment.run.steps.items()})
        for name in self.methods or ():
            if name == "forward" or not any(inspect.ismethod(getattr(root, str(name), None)) for root in self._roots):
                hint = suggest(name, (known for root in self._roots for known in dir(root) if known != "forward"))
                raise ValueError(
                    f"methods names {name!r}, but may name only the model's methods, except forward.{hint}"
                )
        if launch().world_size >= self._fewest_ranks:
            attachment.claim(Claim.PLACE_MODEL)
        if self.hybrid:
            attachment.need_layout(shard_size="node" if self.hybrid is True else self.hybrid)
        if not self.reduce_every_batch:
            attachment.wrap_passes(self._reduce_only_at_the_end, Phase.DISTRIBUTE)

    def keeps_shards_on_host(self) -> bool:
        """Return whether the shards are offloaded, so that `Materialize` allocates them on the host."""
        return self.cpu_offload and bool(self._units)

    @on(Events.STARTED, phase=Phase.PLACE)
    def _reshard_after_earlier_calls(self, engine: Engine) -> None:
        for calls in self._calls:
            calls.abandon()
        if self._has_failed:
            forget_failed_update(self._roots, self._units)
            self._has_failed = False
        self._reshard()

    @on(Events.EXCEPTION_RAISED, phase=Phase.PLACE)
    def _note_failure(self, engine: Engine, error: BaseException) -> None:
        if self._usage is not None and run_of(engine).state.optimizers:  # evaluate() may fail amid a healthy update
            self._has_failed = True

    @on(Events.STARTED, phase=Phase.DISTRIBUTE)
    def _shard(self, engine: Engine) -> None:
        run = run_of(engine)
        state, layout = run.state, run.state.layout
        if layout.world_size < self._fewest_ranks and self.cpu_offload:
            notify("Shard does nothing in one process, so nothing is offloaded.")
        if layout.world_size < self._fewest_ranks or all(isinstance(root, FSDPModule) for root in self._roots):
            return
        embeddings = [part for part in state.model.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
        if any(embedding.sparse and embedding.weight.requires_grad for embedding in embeddings):
            raise ValueError("Sparse gradients cannot be sharded. Build the embedding with sparse=False.")
        policy = policy_for(run, self.gather_dtype, self.reduce_dtype)
        start_equal(run)
        replicated = (layout.shard_size or layout.replicas) < layout.replicas
        mesh = layout.weight_mesh[("replicate", "shard") if replicated else ("shard",)]
        offload = CPUOffloadPolicy(pin_memory=state.device.type == "cuda") if self.cpu_offload else OffloadPolicy()
        inner = {root: shard_units(root, self.layers, self.min_params) for root in self._roots}
        self._units = [unit for root, layers in inner.items() for unit in (*layers, root)]
        whole = {parameter for parameter in state.model.parameters() if parameter.ndim == 0}  # scalars stay whole
        self._is_narrow = policy.param_dtype is not None
        if self._is_narrow:
            whole |= weights_of_norms(state.model)
            keep_embeddings_wide(state.model)
        keep_generators_apart(state, mesh)
        with optimizers_following(state):
            for parameter in whole:
                parameter.data = parameter.data if parameter.is_meta else parameter.data.to(state.device)
            for unit in self._units:
                # The root's backward pass comes straight after its forward pass.
                reshard = self.reshard_after_forward and unit not in inner
                fully_shard(
                    unit,
                    mesh=mesh,
                    reshard_after_forward=reshard,
                    offload_policy=offload,
                    mp_policy=policy,
                    ignored_params=whole,
                )
        self._usage = Usage(state, self._units)
        for unit in self._units:
            unit.register_forward_pre_hook(torch.compiler.disable(self._when_gathered))
        self._calls = [
            Calls(root, state, policy.param_dtype, self.methods or (), self._when_gathered) for root in inner
        ]
        self._prefetched = inner if self.prefetch else {}
        for layers in self._prefetched.values():
            self._set_prefetch(layers)

    def _when_gathered(self, unit: Any, inputs: Any = None) -> None:
        if self._usage is None:
            return
        if unit in self._prefetched:
            drop_prefetched(self._prefetched[unit])
        weights = self._usage.weights_of(unit)
        self._usage.watch(unit)
        self._dtypes.follow(unit, weights)
        if self._holds_gradients and torch.is_grad_enabled():
            # Only now, since FSDP fails to hold back the gradients of a unit that it has never gathered.
            unit.set_requires_gradient_sync(False, recurse=False)
            for weight in weights:
                if weight.requires_grad and weight.grad is None:  # or used and unused ones end in different types
                    weight.grad = torch.zeros_like(weight)

    def _set_prefetch(self, layers: list[Any]) -> None:
        for index, unit in enumerate(layers):
            unit.set_modules_to_forward_prefetch(layers[index + 1 : index + 1 + self.prefetch])
            unit.set_modules_to_backward_prefetch(layers[max(index - self.prefetch, 0) : index][::-1])

    @on(Events.STEP_STARTED, phase=Phase.DISTRIBUTE)
    def _start_counting(self, engine: Engine) -> None:
        if self._usage is not None:
            self._usage.start()

    def _reduce_only_at_the_end(self, forward: Callable[[], Tensor], last: bool) -> Tensor:
        for root in self._roots if self._units and last else ():
            root.set_requires_gradient_sync(True)
        self._holds_gradients = not last
        try:
            return forward()
        finally:
            self._holds_gradients = False

    @on(Events.GRADIENTS_READY, phase=Phase.SYNC)
    @same_on_all_ranks
    def _average_the_rest(self, engine: Engine) -> None:
        state = run_of(engine).state
        if self._usage is not None:
            self._reshard()
            self._usage.settle()
            parameters = named_parameters(state.model, state.loss_fn).values()
            average_gradients(state, (parameter for parameter in parameters if type(parameter) is nn.Parameter))
        if self._is_narrow:  # a fused optimizer, or torch's clipping, gets sharded and whole weights in one call
            state.update_contexts.enter_context(implicit_replication())

    @on(Events.EXCEPTION_RAISED, phase=Phase.SYNC)
    def _explain(self, engine: Engine, error: BaseException) -> None:
        if self._units and "storage of size 0" in str(error):
            error.add_note(
                "A weight was used after Shard had freed it. A gradient of a gradient does that, as in a gradient "
                "penalty, and FSDP cannot follow it. Use GradientSync."
            )
        if self._is_narrow and isinstance(error, RuntimeError) and re.search("BFloat16|Half|b?float16", str(error)):
            error.add_note(
                "Shard gathers the weights in 16 bits. If the model uses one with autocast turned off, "
                "pass Shard(gather_dtype=torch.float32)."
            )

    @on(Events.VALIDATION_STARTED, phase=Phase.DISTRIBUTE)
    def _reshard_afterwards(self, engine: Engine) -> None:
        # With no backward pass to free them, whole and soon stale weights would stay.
        self._reshard()
        run_of(engine).state.validation_contexts.callback(self._reshard)

    @on(Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED | Events.RUN_ENDING, phase=Phase.MEASURE)
    def _reshard_after_users(self, engine: Engine) -> None:
        if not run_of(engine).state.window.is_open:
            self._reshard()

    def _reshard(self) -> None:
        for unit in self._units:
            unit.reshard()
