"""The 1,797 handwritten digits that come with scikit-learn, as 8 by 8 images.

They are the test set of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI, 1998).
"""

import sys

import torch
from torch.utils.data import TensorDataset


def load_digits() -> TensorDataset:
    """Images of shape (1, 8, 8) with values from 0 to 1, and their labels, in a fixed random order."""
    try:
        from sklearn import datasets
    except ImportError:
        sys.exit("scikit-learn is not installed. Run: pip install scikit-learn")
    digits = datasets.load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    return TensorDataset(images[order], torch.tensor(digits.target)[order])
