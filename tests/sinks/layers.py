"""A second module of the user's, which `factories` imports."""

from torch import nn


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x
