import warnings

import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader

from tests.support import token_model, token_samples


def private(generator=lambda: None):
    """Opacus's model, optimizer and loader. `generator` gives its noise and its batches, or else torch's global one."""
    torch.manual_seed(0)
    model = token_model()
    with warnings.catch_warnings(action="ignore"):
        return PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1, 0.9),
            data_loader=DataLoader(token_samples(24), 8, generator=generator()),
            noise_generator=generator(),
            noise_multiplier=0.5,
            max_grad_norm=1.0,
        )
