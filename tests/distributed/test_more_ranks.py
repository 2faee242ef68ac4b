from tests.distributed.harness import MODULES, as_test

test_on_real_ranks = as_test(MODULES, seconds=500, sizes=(3, 4))
