"""AutoTrainer's memory estimate against the CPU allocator's peak."""

from tests.auto.test_plan import estimate_over_measured, three_models
from tests.benchmarks.timing import Row


def memory_estimate(device):
    for name, parts in three_models(scale=4).items():
        yield Row(
            f"Memory estimate / measured peak on the CPU: {name}", [estimate_over_measured(*parts)], "0.75 to 1.25"
        )
