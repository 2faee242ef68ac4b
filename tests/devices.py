import pytest

#: The same body runs on the CPU, so that a GPU is all that is new when one is at hand.
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
