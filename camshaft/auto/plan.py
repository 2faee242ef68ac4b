"""From the hardware, the model's needs and a preset to a set-up. Nothing here looks at the machine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from camshaft.auto.hardware import GIB, Hardware, TrainerStrategy
from camshaft.auto.memory import Memory
from camshaft.common.options import check_choice

#: The share of a device's memory that each preset plans to fill.
PRESETS = {"balanced": 0.80, "speed": 0.92, "memory_efficient": 0.80, "conservative": 0.65}

#: The share of the activations that recomputing must save to be worth its cost, about a third of a step.
_WORTH_RECOMPUTING = 0.1
_VERDICTS = {True: "fits", False: "is too much"}
_SINGLE = (TrainerStrategy.SINGLE_CPU, TrainerStrategy.SINGLE_GPU)


@dataclass(frozen=True)
class Plan:
    strategy: TrainerStrategy
    cpu_offload: bool
    #: "bf16", "fp16", or None for full precision.
    precision: str | None
    guard_non_finite: bool
    #: The estimate for each process, and whether that is within the preset's share.
    memory_bytes: float
    fits: bool
    reasons: tuple[str, ...]
    #: Whether the model's blocks are computed again in the backward pass.
    recompute: bool = False

    def __str__(self) -> str:
        savings = [*["recomputed activations"] * self.recompute, *["CPU offload"] * self.cpu_offload]
        choice = [self.strategy.name, self.precision or "full precision", *savings]
        return "\n  - ".join([", ".join(choice), *self.reasons])


class _Option(NamedTuple):
    strategy: TrainerStrategy
    offload: bool
    needs: float
    label: str
    recompute: bool = False


def choose_precision(hardware: Hardware, preset: str, use_amp: bool) -> tuple[str | None, str]:
    if not use_amp:
        return None, "use_amp is off."
    if hardware.kind == "cpu":
        return None, "A CPU keeps full precision."
    if hardware.bf16:
        return "bf16", "The device has bf16."
    if preset == "conservative":
        return None, "The device lacks bf16, and this preset avoids fp16."
    return "fp16", "The device lacks bf16, so it uses fp16 with loss scaling."


def make_plan(
    hardware: Hardware,
    memory: Memory,
    preset: str = "balanced",
    *,
    use_amp: bool = True,
    forced: TrainerStrategy | None = None,
    recomputed: Callable[[], int | None] = lambda: None,
) -> Plan:
    """`recomputed()` returns the activations' bytes with `Recompute`, or None. It is called only if that is needed."""
    check_choice("preset", preset, PRESETS)
    budget = hardware.memory * PRESETS[preset]
    options = _allowed(_options(hardware, memory), hardware, preset, forced)
    resident = [option for option in options if not option.offload] or options
    is_short = all(option.needs > budget for option in resident)
    saved = memory.activations - fewer if is_short and (fewer := recomputed()) is not None else 0
    if saved > _WORTH_RECOMPUTING * memory.activations:
        options = [*resident, *(_recomputing(option, saved) for option in options[len(resident) - 1 :])]
    chosen = next((option for option in options if option.needs <= budget), options[-1])
    precision, why = choose_precision(hardware, preset, use_amp)
    parts = ", ".join(
        f"{name} {format_size(getattr(memory, name))}" for name in ("weights", "gradients", "optimizer", "activations")
    )
    reasons = [
        f"The run has {_processes(hardware)}. A process has {format_size(hardware.memory)} of memory, "
        f"of which the preset {preset!r} may fill {format_size(budget)}.",
        f"A whole copy of the model needs about {format_size(memory.total)}: {parts}.",
        *memory.notes,
        *([f"{forced.name} was asked for."] if forced else []),
        *(
            f"{option.label}: {format_size(option.needs)} per process, which {_VERDICTS[option.needs <= budget]}."
            for option in options[: options.index(chosen) + 1]
        ),
        why,
    ]
    if is_short and not chosen.recompute:
        reasons.append(
            "No further blocks were found that are worth recomputing. To name them, add a Recompute to callbacks."
        )
    if preset == "memory_efficient" and hardware.processes == 1:
        reasons.append("Sharding needs several processes, so nothing is sharded or offloaded.")
    if hardware.visible_gpus > hardware.local_processes:
        idle = hardware.visible_gpus - hardware.local_processes
        command = f"torchrun --nproc-per-node {hardware.visible_gpus} SCRIPT"
        reasons.append(f"{idle} {'GPU is' if idle == 1 else 'GPUs are'} idle. To use every GPU: {command}")
    guard, fits = preset == "conservative", chosen.needs <= budget
    return Plan(chosen.strategy, chosen.offload, precision, guard, chosen.needs, fits, tuple(reasons), chosen.recompute)


def _recomputing(option: _Option, saved: int) -> _Option:
    return option._replace(needs=option.needs - saved, label=f"{option.label}, recomputing activations", recompute=True)


def _options(hardware: Hardware, memory: Memory) -> list[_Option]:
    """Return the set-ups in order, from the least communication to the most."""
    single = TrainerStrategy.SINGLE_CPU if hardware.kind == "cpu" else TrainerStrategy.SINGLE_GPU
    ranks, full = hardware.processes, TrainerStrategy.MULTI_GPU_FSDP_FULL
    if ranks == 1:
        return [_Option(single, False, memory.total, "One device")]
    node = hardware.local_processes
    return [
        _Option(TrainerStrategy.MULTI_GPU_DDP, False, memory.total, "Whole replicas"),
        _Option(TrainerStrategy.MULTI_GPU_FSDP_HYBRID, False, memory.sharded(node), "Sharding within a node"),
        _Option(full, False, memory.sharded(ranks), "Sharding over all ranks"),
        _Option(full, True, memory.sharded(ranks, offload=True), "Sharding with CPU offload"),
    ]


def _allowed(options: list[_Option], hardware: Hardware, preset: str, forced: TrainerStrategy | None) -> list[_Option]:
    if forced is not None:
        possible = dict.fromkeys(option.strategy.name for option in options)
        options = [option for option in options if option.strategy == forced]
        if not options:
            remedy = "Run one process on that device" if forced in _SINGLE else "Launch several processes with torchrun"
            raise ValueError(
                f"{forced.name} cannot run as {_processes(hardware)}. "
                f"{remedy}, or choose one of: {', '.join(possible)}."
            )
    elif not 1 < hardware.local_processes < hardware.processes:  # hybrid would equal DDP or full sharding
        options = [option for option in options if option.strategy != TrainerStrategy.MULTI_GPU_FSDP_HYBRID]
    if preset == "memory_efficient":
        return options[-1:]
    # On a CPU, offloading frees nothing.
    return [option for option in options if not (option.offload and (preset == "speed" or hardware.kind == "cpu"))]


def _processes(hardware: Hardware) -> str:
    return f"{hardware.processes} process{'es' * (hardware.processes > 1)} on {hardware.kind}"


def format_size(size: float) -> str:
    """Write a number of bytes in the largest unit that it fills."""
    for unit, name in (GIB, "GiB"), (2**20, "MiB"), (2**10, "KiB"):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size:.0f} B"
