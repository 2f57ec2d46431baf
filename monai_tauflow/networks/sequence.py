"""The TauFlow sequence (sections 3.2 and 3.3): interface, dynamic grouping, attention and cell."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from monai_tauflow.errors import UserError
from monai_tauflow.networks.attention import TauAttention
from monai_tauflow.networks.blocks import ConvNorm, conv
from monai_tauflow.networks.carry import Carry, current_carry
from monai_tauflow.networks.cell import ConvLTCCell
from monai_tauflow.networks.grouping import (
    ComplexityHead,
    FastHead,
    PatternGenerator,
    TauField,
    group_gates,
    refine,
    spatial_mean,
    spread,
)
from monai_tauflow.networks.interface import InitialState, PositionEmbedding


@dataclass(frozen=True)
class Flow:
    """The sequence's sizes and switches. The defaults are the paper's Table 1.

    Args:
        position: `constant` (Eq. 1), `coordinates` or `none`.
        initial_state: whether the state starts from the pooled features, or from zero.
        groups: the most groups; 1 switches grouping off.
        complexity: whether the complexity head closes groups that an image does not need.
        refinement: whether the fast head's rewards adjust the masks.
        key_regions: whether the gradient of τ adjusts the masks.
        cell: whether the groups evolve in the ConvLTC cell, or pass through one projection.
        steps: of refinement, and of the cell.
        stdp: whether training puts out the activity that the STDP loss needs. It takes the cell and two steps.
    """

    hidden: int = 64
    position: str = "constant"
    position_channels: int = 16
    initial_state: bool = True
    groups: int = 5
    complexity: bool = True
    refinement: bool = True
    reward_scale: float = 0.1
    key_regions: bool = True
    attention: bool = True
    attention_width: int = 7
    cell: bool = True
    steps: int = 3
    dt: float = 1.0
    solver: str = "implicit"
    stdp: bool = True

    def __post_init__(self) -> None:
        if self.position not in ("constant", "coordinates", "none"):
            raise UserError(f"position is {self.position!r}; choose constant, coordinates or none.")
        if self.solver not in ("implicit", "euler"):
            raise UserError(f"solver is {self.solver!r}; choose implicit or euler.")
        if min(self.groups, self.steps, self.hidden - 1, self.position_channels, self.attention_width, self.dt) <= 0:
            raise UserError(f"The sequence's sizes must be positive, and hidden at least 2: {self}.")


class TauFlowSequence(nn.Module):
    """Features to a correction of the same shape, and the intermediate maps by name."""

    def __init__(self, dims: int, width: int, out_channels: int, flow: Flow) -> None:
        super().__init__()
        self.flow = flow
        positioned, grouped, hidden = flow.position != "none", flow.groups > 1, flow.hidden
        channels = width + positioned * flow.position_channels
        self.position = (
            PositionEmbedding(dims, flow.position_channels, flow.position == "coordinates") if positioned else None
        )
        self.initial_state = InitialState(width, hidden) if flow.initial_state and flow.cell else None
        self.tau = TauField(dims, channels, hidden) if grouped or flow.attention else None
        self.complexity = ComplexityHead(channels) if grouped and flow.complexity else None
        self.pattern = PatternGenerator(dims, channels, hidden, flow.groups) if grouped else None
        self.fast_head = FastHead(dims, channels, out_channels) if grouped and flow.refinement else None
        self.attention = TauAttention(channels, flow.attention_width) if flow.attention else None
        self.cell = ConvLTCCell(dims, channels, hidden, flow.dt, flow.solver) if flow.cell else None
        self.bypass = None if flow.cell else conv(dims, channels, hidden, bias=False)
        self.norm = nn.GroupNorm(1, hidden)
        self.project = nn.Sequential(conv(dims, hidden, hidden, bias=False), ConvNorm(dims, hidden, width, linear=True))

    def forward(self, features: Tensor, image: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        x = features if self.position is None else self.position(features)
        maps = {"grid": torch.tensor(x.shape[2:])} if self.training else {}
        masks, gates = self.group(x, image, maps)
        strength = gates
        if self.attention is not None:
            maps["attention"] = self.attention(x, masks[-1], maps["tau"])
            strength = gates * maps["attention"]
        if not (self.training or torch.jit.is_tracing()):  # closed groups add nothing, so they are not computed
            used = int(gates.amax(0).count_nonzero())
            masks, gates, strength = [mask[:, :used] for mask in masks], gates[:, :used], strength[:, :used]

        shares = (masks[-1] * spread(gates, x))[:, :, None]
        state = self.evolve(x, features, [mask * spread(strength, x) for mask in masks], shares, maps)
        state = self.norm(state.flatten(0, 1)).reshape_as(state)
        fused = (state * shares.to(state.dtype)).sum(1)
        return self.project(fused), maps

    def group(self, x: Tensor, image: Tensor, maps: dict[str, Tensor]) -> tuple[list[Tensor], Tensor]:
        """Returns the masks of each step, (batch, groups, *spatial), and the groups' gates, (batch, groups)."""
        if self.tau is not None:
            maps["tau"], raw_tau = self.tau(x)
        if self.tau is None or self.pattern is None:
            whole = torch.ones_like(x[:, :1])
            return [whole] * self.flow.steps, spatial_mean(whole)
        raw = self.pattern(torch.cat([x, maps["tau"].to(x.dtype)], 1))
        if self.fast_head is not None:
            maps["fast_logits"] = self.fast_head(x)
        key = self.tau.key_regions(raw_tau) if self.flow.key_regions else None
        masks = refine(raw, maps.get("fast_logits"), key, self.flow.steps, self.flow.reward_scale)
        maps["masks"] = masks[-1]
        if self.complexity is None:
            return masks, torch.ones_like(spatial_mean(masks[-1]))
        maps["complexity"] = self.complexity(x, image)
        maps["gates"] = group_gates(maps["complexity"], self.flow.groups)
        return masks, maps["gates"]

    def evolve(
        self, x: Tensor, features: Tensor, weights: list[Tensor], shares: Tensor, maps: dict[str, Tensor]
    ) -> Tensor:
        """Each group's last state, (batch, groups, hidden, *spatial), given its weight on the input at each step."""
        if self.cell is None:
            assert self.bypass is not None
            return torch.tanh(weights[-1][:, :, None] * self.bypass(x)[:, None])
        initial = x.new_zeros(1, self.flow.hidden) if self.initial_state is None else self.initial_state(features)
        carry = None if torch.compiler.is_compiling() else current_carry()
        if carry is None:
            states, taus = self.cell(x, weights, spread(initial, x))
        else:
            states, taus = self.follow(carry, x, weights, initial, shares)
        if self.training and self.flow.stdp and self.flow.steps > 1:
            # Each has the shape (batch, steps, groups, pixels): the channels' mean magnitude.
            maps["input_activity"] = (torch.stack(weights, 1) * x.abs().mean(1)[:, None, None]).flatten(3)
            maps["state_activity"] = torch.stack([state.abs().mean(2) for state in states], 1).flatten(3)
            maps["group_tau"] = torch.stack([tau.detach().mean(2) for tau in taus], 1).flatten(3)
        return states[-1]

    def follow(
        self, carry: Carry, x: Tensor, weights: list[Tensor], initial: Tensor, shares: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Runs the cell on one image of each run at a time. The groups' states pass on as one, mixed by `shares`."""
        assert self.cell is not None
        fresh, waiting = spread(initial, x).expand(len(x), -1, *x.shape[2:]), carry.states(self)
        states, taus = [], []
        for first in range(0, len(x), carry.runs):
            rows = slice(first, first + carry.runs)
            start = [own if (last := waiting.popleft()) is None else last.to(own.dtype) for own in fresh[rows]]
            steps, step_taus = self.cell(x[rows], [weight[rows] for weight in weights], torch.stack(start))
            waiting.extend((steps[-1] * shares[rows]).sum(1) / shares[rows].sum(1).clamp_min(1e-6))
            states.append(steps)
            taus.append(step_taus)
        return [*map(torch.cat, zip(*states, strict=True))], [*map(torch.cat, zip(*taus, strict=True))]
