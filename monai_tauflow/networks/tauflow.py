"""TauFlow (Chen and Hassan, "Dynamic Causal Constraint for Complexity-Adaptive Lightweight Segmentation").

Written from the paper, which has no public code. docs/method.md gives each departure from it, with the reason.
"""

from dataclasses import fields, replace
from typing import Any

from torch import Tensor, nn

from monai_tauflow.errors import UserError
from monai_tauflow.networks.backbone import FAST_BACKBONES, Backbone, Encoder, Head, Up
from monai_tauflow.networks.blocks import conv
from monai_tauflow.networks.sequence import Flow, TauFlowSequence

PAPER_BACKBONE = Backbone((32, 32, 32), (1, 2, 9), dense_levels=3, stem_stride=1, concatenate=True)
FAST_FLOW = Flow(hidden=32, position_channels=16, steps=2)


class AuxiliaryHead(nn.Module):
    """Logits from the decoder's second-finest level, for training alone."""

    def __init__(self, dims: int, width: int, out_channels: int) -> None:
        super().__init__()
        self.seg_layers = conv(dims, width, out_channels)

    def forward(self, features: Tensor) -> Tensor:
        return self.seg_layers(features)


class TauFlow(nn.Module):
    """A U-shaped network with the TauFlow sequence between its encoder and decoder.

    It takes (batch, in_channels, *spatial) at any size. In eval mode it returns logits of shape
    (batch, out_channels, *spatial); in training mode, a dict of those `logits` and the maps that `TauFlowLoss` needs.

    Args:
        spatial_dims: 2 or 3.
        preset: `fast`, or `paper` for the published sizes.
        sequence: False leaves the bare encoder and decoder.
        auxiliary: whether training has the auxiliary head.
        level: the level that holds the sequence, 0 being the finest.
        flow: sizes and switches of the sequence's parts; see `Flow`.

    Example:
        >>> TauFlow(2, 3, 4, attention=False).eval()(torch.zeros(1, 3, 100, 75)).shape
        torch.Size([1, 4, 100, 75])
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        preset: str = "fast",
        sequence: bool = True,
        auxiliary: bool = True,
        level: int | None = None,
        **flow: Any,
    ) -> None:
        super().__init__()
        if spatial_dims not in (2, 3) or min(in_channels, out_channels) < 1:
            raise UserError("spatial_dims must be 2 or 3, and in_channels and out_channels at least 1.")
        if preset not in ("fast", "paper"):
            raise UserError(f"preset is {preset!r}; choose fast or paper.")
        known = [option.name for option in fields(Flow)]
        if unknown := flow.keys() - known:
            raise UserError(f"TauFlow has no option {', '.join(sorted(unknown))}. It has {', '.join(known)}.")
        fast = preset == "fast"
        sizes = FAST_BACKBONES[spatial_dims] if fast else PAPER_BACKBONE
        levels = len(sizes.widths)
        self.level = min(3, levels - 1) if level is None else level
        if not 0 <= self.level < levels:
            raise UserError(f"level is {level}, but this preset's levels are 0 to {levels - 1}.")

        self.encoder = Encoder(spatial_dims, in_channels, sizes)
        options = replace(FAST_FLOW if fast else Flow(), **flow)
        self.sequence = (
            TauFlowSequence(spatial_dims, sizes.widths[self.level], out_channels, options) if sequence else None
        )
        self.decoder = nn.ModuleList(Up(spatial_dims, sizes, index) for index in range(levels - 1))
        self.auxiliary = AuxiliaryHead(spatial_dims, sizes.widths[1], out_channels) if auxiliary else None
        self.head = Head(spatial_dims, sizes, out_channels)

    def forward(self, image: Tensor) -> Tensor | dict[str, Tensor]:
        maps = self.maps(image)
        return maps if self.training else maps["logits"]

    def maps(self, image: Tensor) -> dict[str, Tensor]:
        """The logits, and the intermediate maps by name."""
        features = self.encoder(image)
        maps: dict[str, Tensor] = {}
        if self.sequence is not None:
            correction, maps = self.sequence(features[self.level], image)
            features[self.level] = features[self.level] + correction
        for level in reversed(range(len(self.decoder))):
            features[level] = self.decoder[level](features[level + 1], features[level])
        if self.training and self.auxiliary is not None:
            maps["auxiliary_logits"] = self.auxiliary(features[1])
        maps["logits"] = self.head(features[0], image)
        if self.training:
            maps["extent"] = self.head.extent(features[0])
        return maps
