"""The ConvLTC cell (section 3.3.3)."""

import torch
from torch import Tensor, nn

from monai_tauflow.networks.blocks import conv
from monai_tauflow.networks.grouping import spread, time_constant


class ConvLTCCell(nn.Module):
    """Eq. 8: each group's state relaxes towards tanh(Ws s + Wu u), at a rate that the group's input sets.

    A group's input u is the shared input times one weight a pixel, so each 1×1 convolution of it is computed once and
    then scaled. States have the shape (batch, groups, hidden, *spatial).

    Args:
        solver: `implicit` is stable for every τ; `euler`, the published step, diverges where τ < dt / 2.
    """

    def __init__(self, dims: int, channels: int, hidden: int, dt: float, solver: str) -> None:
        super().__init__()
        self.hidden, self.dt, self.implicit = hidden, dt, solver == "implicit"
        self.tau = conv(dims, channels, hidden, bias=False)
        self.tau_bias = nn.Parameter(torch.zeros(hidden, 1))
        self.drive = conv(dims, channels, hidden, bias=False)
        self.recurrent = nn.Sequential(
            conv(dims, hidden, hidden, 3, groups=hidden, bias=False), conv(dims, hidden, hidden)
        )

    def forward(self, x: Tensor, weights: list[Tensor], initial: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Takes a step for each of `weights`, (batch, groups, *spatial), and returns the states and τ of every step.

        `initial` is (batch, hidden, *spatial), or has lengths of 1 where it does not vary.
        """
        raw_tau, drive = self.tau(x)[:, None], self.drive(x)[:, None]
        bias = spread(self.tau_bias.t(), x).to(drive.dtype)
        state = initial.to(drive.dtype)[:, None].expand_as(drive)  # the groups share it until the first step
        states, taus = [], []
        for weight in weights:
            weight = weight.to(drive.dtype)[:, :, None]
            tau = time_constant(weight * raw_tau + bias)
            recurrent = self.recurrent(state.flatten(0, 1)).reshape_as(state)
            target = torch.tanh(recurrent + weight * drive)
            state = state + (target - state) / (tau / self.dt + 1 if self.implicit else tau / self.dt)
            states.append(state)
            taus.append(tau)
        return states, taus
