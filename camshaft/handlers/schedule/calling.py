"""What a scheduler's `step` must be given, as its signature says."""

import inspect
import re
from inspect import Parameter
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

_ROLES = {
    "score": re.compile(r"metric|loss|score"),
    "epoch": re.compile(r"epoch"),
    "step": re.compile(r"(^|_)(step|update|iter|iteration)s?($|_)"),
}


class StepCall:
    """Calls `scheduler.step` with what it takes of "epoch", "step" and "score". Any other signature is refused."""

    def __init__(self, scheduler: Any, *, scored: bool) -> None:
        self._scheduler = scheduler
        parameters = list(inspect.signature(scheduler.step).parameters.values())
        roles = {each: _role(each) for each in parameters if each.kind is not Parameter.VAR_KEYWORD}
        if scored and "score" not in roles.values():  # the score goes to the first parameter that has no role
            roles |= dict.fromkeys([each for each, role in roles.items() if role is None][:1], "score")
        #: The parameters to pass, by role. An optional count is left out, since the scheduler then keeps its own.
        self._passed: dict[str, Parameter] = {}
        for parameter, role in roles.items():
            if _is_required(parameter) and (role is None or role in self._passed):
                raise ValueError(
                    f"Schedule cannot tell what to pass as {parameter.name!r} to {type(scheduler).__name__}.step. "
                    "Subclass the scheduler, and name that parameter epoch, step or metric."
                )
            if role is not None and (_is_required(parameter) or (scored and role == "score")):
                self._passed.setdefault(role, parameter)

    def takes(self, role: str) -> bool:
        return role in self._passed

    @property
    def needs_score(self) -> bool:
        """Whether the scheduler would raise without a score, or would never change the rate."""
        wrapped = any(isinstance(value, ReduceLROnPlateau) for value in vars(self._scheduler).values())
        return wrapped or (self.takes("score") and _is_required(self._passed["score"]))

    def __call__(self, *, epoch: int, step: int, score: float | None = None) -> None:
        if not self._passed:
            self._scheduler.step()
            return
        if score is None and self.takes("score") and _is_required(self._passed["score"]):
            return
        values = {"epoch": epoch, "step": step, "score": score}
        given = {parameter: values[role] for role, parameter in self._passed.items() if values[role] is not None}
        positional = [p for p in given if p.kind in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL)]
        self._scheduler.step(
            *(given[p] for p in positional), **{p.name: given[p] for p in given if p not in positional}
        )


def _role(parameter: Parameter) -> str | None:
    return next((role for role, pattern in _ROLES.items() if pattern.search(parameter.name.lower())), None)


def _is_required(parameter: Parameter) -> bool:
    return parameter.default is Parameter.empty and parameter.kind is not Parameter.VAR_POSITIONAL
