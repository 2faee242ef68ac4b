"""A user's module that needs camshaft."""

from torch import nn

from camshaft.ensemble import member_noise


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + member_noise(x.shape))
