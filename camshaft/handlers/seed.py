"""Seeding."""

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import check_integer, derive_seed, run_of, seed_all


class Seed(Handler):
    """Seed torch, `random` and numpy at the run's start. A checkpoint's random state comes after, and wins.

    Data and ensemble ranks get different seeds, and tensor-parallel peers the same. The model
    exists by then, so call `torch.manual_seed` yourself for its initial weights, unless `Materialize` draws them.
    """

    claims = ("seed the run",)
    reported_metrics = ()

    def __init__(self, n: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        check_integer("n", n, minimum=0)
        self.n = n

    def offered_seed(self) -> int:
        """The seed as it was given, which is the same on all ranks."""
        return int(self.n)

    @on(Events.STARTED, phase=Phase.SEED)
    def _seed(self, engine: Engine) -> None:
        replica = run_of(engine).state.layout.replica
        seed_all(derive_seed(self.n, replica) if replica else int(self.n))
