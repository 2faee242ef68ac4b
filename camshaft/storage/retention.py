"""Which checkpoints stay."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from camshaft.common.options import check_integer
from camshaft.storage.manifest import Manifest


@dataclass(frozen=True)
class Retention:
    """The union of the rules. With no rule, everything stays; the newest always does."""

    keep_last: int | None = None
    keep_best: int | None = None
    keep_last_models: int | None = None
    keep_best_models: int | None = None
    keep_every: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            check_integer(field.name, getattr(self, field.name), optional=True)

    @property
    def keeps_the_best(self) -> bool:
        """Whether the rules keep the best checkpoint. If not, a better one than those left may have been deleted."""
        return self == Retention() or bool(self.keep_best or self.keep_best_models)

    def choose(self, manifests: Mapping[int, Manifest], ranked_by: list[str] | None) -> tuple[set[int], set[int]]:
        """The steps to keep whole, and those to keep at least the weights of."""
        if self == Retention():
            return set(manifests), set(manifests)
        newest, best = sorted(manifests, reverse=True), ranking(manifests, ranked_by)
        whole = {*newest[: self.keep_last or 1], *best[: self.keep_best or 0]}
        whole |= {step for step in manifests if self.keep_every and step % self.keep_every == 0}
        return whole, {*whole, *newest[: self.keep_last_models or 0], *best[: self.keep_best_models or 0]}


def ranking(manifests: Mapping[int, Manifest], ranked_by: list[str] | None) -> list[int]:
    """The scored steps, best first. A tie goes to the earlier one."""
    if ranked_by is None:
        return []
    metric, mode = ranked_by
    sign = 1 if mode == "min" else -1
    scored = [(sign * each.scores[metric], step) for step, each in manifests.items() if metric in each.scores]
    return [step for _, step in sorted(scored)]
