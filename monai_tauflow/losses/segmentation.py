"""Dice and focal terms (TauFlow's Eq. 14 to 16), for classes or regions."""

import torch
from torch import Tensor
from torch.nn import functional

from monai_tauflow.losses.target import Target

SMOOTH = 1e-6


def dice_loss(probabilities: Tensor, target: Target) -> Tensor:
    """Eq. 15 over the whole batch, averaged over the foreground's heads. An absent class costs 1 until unpredicted."""
    first = int(target.exclusive)
    predicted, true = probabilities[:, first:], target.shares[:, first:]
    axes = [0, *range(2, true.ndim)]
    overlap = (predicted * true).sum(axes)
    return 1 - ((2 * overlap + SMOOTH) / ((predicted * target.known).sum(axes) + true.sum(axes) + SMOOTH)).mean()


def focal_loss(log_probabilities: Tensor, shares: Tensor, target: Target, gamma: float) -> Tensor:
    """The cross-entropy of `shares`, summed over channels, with sure pixels damped by (1 − p)^γ."""
    terms = shares * log_probabilities
    return -target.mean(terms * (1 - log_probabilities.exp()) ** gamma if gamma else terms)


def dice_focal_loss(
    logits: Tensor, target: Target, gamma: float = 0.0, alpha: float | None = None, dice: float = 0.5
) -> Tensor:
    """Eq. 14, with `dice` as that term's share. `alpha` weighs the foreground and 1 − `alpha` the background.

    The default `gamma` and `alpha` make the focal term a plain cross-entropy.
    """
    logits = logits.to(torch.float32, memory_format=torch.contiguous_format)
    inside, outside = (1.0, 1.0) if alpha is None else (alpha, 1 - alpha)
    if target.exclusive:
        log_probabilities = logits.log_softmax(1)
        shares = target.shares
        if alpha is not None:
            shares = torch.cat([outside * shares[:, :1], inside * shares[:, 1:]], 1)
        focal = focal_loss(log_probabilities, shares, target, gamma)
    else:
        log_probabilities = functional.logsigmoid(logits)
        focal = (
            inside * focal_loss(log_probabilities, target.shares, target, gamma)
            + outside * focal_loss(log_probabilities - logits, target.known - target.shares, target, gamma)
        ) / logits.shape[1]
    return dice * dice_loss(log_probabilities.exp(), target) + (1 - dice) * focal
