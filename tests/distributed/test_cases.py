from tests.distributed.harness import MODULES, as_test

test_on_real_ranks = as_test(MODULES, sizes=(1, 2))
