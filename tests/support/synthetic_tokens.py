"""Random labels with matching features, and noisy predictions of those labels."""

import torch
from hypothesis import strategies as st

SEEDS = st.integers(0, 2**32)
CLASS_NAMES = ["sky", "road", "car", "sign", "pole"]
CLASS_FREQUENCIES = (0.3, 0.4, 0.2, 0.05, 0.05)
TOKEN_COUNT = 5000


def generate_labelled_tokens(seed):
    """Seed the global generator, and return labels (N,) and linearly separable features (N, 16)."""
    torch.manual_seed(seed)
    labels = torch.multinomial(torch.tensor(CLASS_FREQUENCIES), TOKEN_COUNT, replacement=True)
    return labels, 6 * torch.eye(16)[labels] + torch.randn(TOKEN_COUNT, 16) + 3


def add_label_noise(labels, noise_rate=0.15):
    """Replace every label, with probability `noise_rate`, by that of a random token."""
    return torch.where(torch.rand(len(labels)) < noise_rate, labels[torch.randperm(len(labels))], labels)
