"""Replaying a window whose gradients are not finite, and putting what all ranks found into words."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from camshaft.kit import Replay, Run, batch_size, gather_json, named_parameters, printable

from .origins import Origin
from .tracer import Tracer
from .values import kind_of, named_tensors, rows_in

_MOST_LISTED = 64
_REMEDIES = {
    "its batches are too large to hold": " Raise replay_mb to find the cause.",
    "the replay is turned off": " Raise replay_mb to find the cause.",
    "adopt was given no loss_fn": " Pass loss_fn= to adopt to find the cause.",
}


class Diagnosis(NamedTuple):
    text: str
    #: The place's kind, and where one is known, the rank and the batch.
    facts: dict[str, Any]
    #: Whether a weight is the cause, or is not finite where no cause was found.
    blames_weight: bool


def diagnose(run: Run, replay: Replay, tracer: Tracer) -> Diagnosis:
    """Find out why the window's gradients are not finite. All ranks must call it, and get the same answer."""
    layout, obstacle = run.state.layout, replay.obstacle()
    if obstacle is not None:
        return _unexplained(run, replay, f"The window was not replayed, since {obstacle}.{_REMEDIES.get(obstacle, '')}")

    def begin(held: Any) -> None:
        tracer.begin_batch()
        for label, tensor, kind in _bad_inputs(held):
            tracer.origins.mark(tensor, Origin("input", label, kind, tracer.clock, is_given=True))

    try:
        with tracer.watching_modules():
            was_finite = replay.run(tracer.watch, begin)
    except Exception as error:
        if layout.world_size > 1 and run.step is not None:
            # The others may be inside a collective of the pass. Only this rank's exit frees them.
            raise FloatingPointError(
                f"The gradients of step {run.state.next_step} are not finite, and the replay that looks for the cause "
                f"failed on rank {layout.rank}. To go on without a replay, use GuardNonFinite(replay_mb=0)."
            ) from error
        was_finite, tracer.failure = False, error
    outcome: dict[str, Any] = {"finite": was_finite, "sure": tracer.cause is not None, "bad": _bad_weights(run)}
    if (origin := tracer.cause or (None if was_finite else tracer.suspect)) is not None:
        outcome |= _finding(origin, replay)
    elif tracer.failure is not None:
        outcome["error"] = f"{type(tracer.failure).__name__}: {str(tracer.failure).rstrip('.')}."
    outcomes = gather_json(layout, outcome)
    if found := {rank: each for rank, each in enumerate(outcomes) if "clock" in each}:
        return _explained({rank: each for rank, each in found.items() if each["sure"]} or found, outcomes)
    if errors := [each["error"] for each in outcomes if "error" in each]:
        return _unexplained(run, replay, f"The replay that looks for the cause failed with {errors[0]}")
    if all(each["finite"] for each in outcomes):
        return _unexplained(
            run,
            replay,
            "A replay of the window gave finite gradients, so it did not reproduce the failure. The cause may be "
            "compiled code, a kernel that is not deterministic, something that changes from call to call, or a "
            "faulty device.",
        )
    return _unexplained(
        run,
        replay,
        "A replay of the window failed too, but each operation in it gave the weights finite gradients. "
        "Finite gradients overflowed in their sum or their norm, or a listener changed them.",
    )


def _bad_inputs(held: Any) -> Iterable[tuple[str, Any, str]]:
    for path, tensor in named_tensors(held.batch):
        if (kind := kind_of(tensor)) is not None:
            label = f"the input {path}"
            indices = held.indices() if held.indices else None
            if tensor.ndim and len(tensor) == (len(indices) if indices else batch_size(held.batch)):
                rows = rows_in(tensor)
                samples = f", {_listed('sample', [indices[row] for row in rows])} of the dataset" if indices else ""
                label += f" ({_listed('row', rows)}{samples})" if rows else ""
            yield label, tensor, kind


def _finding(origin: Origin, replay: Replay) -> dict[str, Any]:
    held = replay.held[origin.clock[0] - 1]
    indices = held.indices() if held.indices else None
    return {**origin._asdict(), "batch": held.iteration, "filler": held.filler, "indices": indices}


def _bad_weights(run: Run) -> list[str]:
    parameters = named_parameters(run.state.model, run.state.loss_fn)
    return [f"the weight {name!r}" for name, each in parameters.items() if kind_of(each)]


def _explained(found: dict[int, dict[str, Any]], outcomes: list[dict[str, Any]]) -> Diagnosis:
    """Values spread between ranks inside a pass, so the rank that had them first is the one to blame."""

    def order(rank: int) -> tuple[Any, ...]:
        each = found[rank]
        return each["clock"][:2], each["label"] not in each["bad"], each["clock"]

    rank = min(found, key=order)
    first = found[rank]
    same = [other for other, each in found.items() if all(each[key] == first[key] for key in ("clock", "label"))]
    # Every rank computes with the whole of a sharded weight. Only some own the bad part, and those may have no batch.
    if owners := [other for other, each in enumerate(outcomes) if first["label"] in each["bad"]]:
        rank, same = owners[0], owners
        first = first | {"filler": False, "indices": None}  # the batch is not at fault
    text = f"The first {first['kind']} was in {first['label']}, on {_listed('rank', same)}, in batch {first['batch']}."
    text += f" {first['remark']}" if first["remark"] else ""
    if first["filler"]:
        text += " That rank had run out of data, and was repeating a batch at zero weight."
    elif first["indices"] is not None:
        whose = f"On rank {rank}, that" if len(same) > 1 else "That"
        text += f" {whose} batch has the dataset's {_listed('sample', first['indices'])}."
    if later := [other for other in found if other not in same]:
        text += f" Such values also reached the gradients on {_listed('rank', later)}."
    facts = {"place": first["place"], "rank": rank, "batch": first["batch"]}
    return Diagnosis(printable(text), facts, first["place"] == "weight")


def _unexplained(run: Run, replay: Replay, why: str) -> Diagnosis:
    """Say what can be seen without a replay. None of it is known to be the cause."""
    state = run.state
    parameters = named_parameters(state.model, state.loss_fn)
    real = [held for held in replay.held if not held.filler]
    own: dict[str, list[Any]] = {
        "inputs": [f"{label} of batch {held.iteration}" for held in real for label, _, _ in _bad_inputs(held)][:1],
        "weights": _bad_weights(run)[:1],
        "gradients": [f"the gradient of {name!r}" for name, each in parameters.items() if kind_of(each.grad)][-1:],
        "indices": [index for held in real if held.indices for index in held.indices()][: _MOST_LISTED + 1],
    }
    everyones, seen = gather_json(state.layout, own), []
    for key in ("inputs", "weights", "gradients"):
        if ranks := [rank for rank, each in enumerate(everyones) if each[key]]:
            label = everyones[ranks[0]][key][0]
            seen.append(f"{label} on {_listed('rank', [rank for rank in ranks if everyones[rank][key][0] == label])}")
    text = why + (f" These are not finite, and may be the cause: {'; '.join(seen)}." if seen else "")
    first, last = replay.held[0].iteration, replay.held[-1].iteration
    text += f" The window was batch {last}" if first == last else f" The window was batches {first} to {last}"
    if len(everyones) == 1 and own["indices"]:
        text += f", with the dataset's {_listed('sample', own['indices'])}"
    return Diagnosis(printable(text + "."), {"place": "unknown"}, any(each["weights"] for each in everyones))


def _listed(noun: str, numbers: list[int]) -> str:
    more = " and more" if len(numbers) > _MOST_LISTED else ""
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_MOST_LISTED]))}{more}"
