"""The terms that shape TauFlow's groups (Eq. 9 to 13, 17 and 18)."""

import torch
from torch import Tensor
from torch.nn import functional

from monai_tauflow.losses.target import Target


def flow_loss(masks: Tensor) -> Tensor:
    """Eq. 17, as a mean over pixels, so that its weight suits any size. Masks are (batch, groups, *spatial)."""
    steps = [masks.diff(dim=axis).abs().mean() for axis in range(2, masks.ndim) if masks.shape[axis] > 1]
    return sum(steps, masks.new_zeros(()))


def complexity_loss(complexity: Tensor, coarse: Target) -> Tensor:
    """The squared error against the share of labelled cells that a boundary crosses. Complexity is (batch, 1)."""
    crossed = ((coarse.shares > 0) & (coarse.shares < coarse.known)).any(1).flatten(1).sum(1)
    labelled = (coarse.known > 0).flatten(1).sum(1)
    return ((complexity[:, 0] - crossed / labelled.clamp_min(1)).square() * (labelled > 0)).mean()


def diversity_reward(gates: Tensor) -> Tensor:
    """How many different group counts the batch has, over the most it could. A fractional count is shared out."""
    counts = torch.arange(1, gates.shape[1] + 1, device=gates.device)
    votes = (1 - (gates.sum(1, keepdim=True) - counts).abs()).relu()
    return votes.sum(0).clamp_max(1).mean()


def fast_head_loss(logits: Tensor, coarse: Target) -> Tensor:
    """Binary cross-entropy for each head: how labels teach the head whose rewards refine the masks."""
    return coarse.mean(coarse.known * functional.softplus(logits) - coarse.shares * logits) / logits.shape[1]


def stdp_loss(
    inputs: Tensor, states: Tensor, tau: Tensor, coarse: Target, kappa: float = 2.0, beta: float = 0.5, rho: float = 0.5
) -> Tensor:
    """Eq. 9 to 13: rewards input events that precede state events, and penalises those that follow them.

    Args:
        inputs: each group's input activity, (batch, steps, groups, pixels), like `states` and `tau`.
        kappa: the steepness of an event's threshold, which lies at the image's mean activity.
        beta: the weight of the penalty.
        rho: the label's share in the state's events. An ignored pixel keeps its own events.
    """
    pre, post = (torch.sigmoid(kappa * functional.layer_norm(x, x.shape[1:])) for x in (inputs, states))
    post = (1 - rho * coarse.known.flatten(2)[:, None]) * post + rho * coarse.foreground.flatten(2)[:, None]
    weight = functional.softplus(tau[:, :-1])
    timing = pre[:, :-1] * post[:, 1:] - beta * pre[:, 1:] * post[:, :-1]
    return -(weight * timing).mean() / weight.mean()
