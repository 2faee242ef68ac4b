import pytest

from tests.distributed.harness import as_test

pytest.importorskip("sklearn")

test_on_real_ranks = as_test(["tests.ecosystem.cases_metrics"])
