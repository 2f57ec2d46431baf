"""The encoder, decoder and head that our networks share."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from monai_tauflow.networks.blocks import ConvNorm, Residual, conv
from monai_tauflow.networks.comparison import positive
from monai_tauflow.networks.novelty import Novelty, signature


@dataclass(frozen=True)
class Backbone:
    """The sizes of a U-shaped network. Each level after the first halves the resolution.

    Args:
        widths: channels at each level, finest first.
        depths: residual blocks at each level of the encoder.
        dense_levels: how many of the finest levels use dense convolutions; the others use depthwise ones.
        stem_stride: 2 computes nothing at full resolution.
        concatenate: whether skips are concatenated rather than added.
    """

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    dense_levels: int
    stem_stride: int
    concatenate: bool

    @property
    def stride(self) -> int:
        """That of the coarsest level."""
        return self.stem_stride * 2 ** (len(self.widths) - 1)

    def at_full_resolution(self) -> "Backbone":
        """The same levels, each twice as fine. The finest gives up its residual blocks, which would cost the most."""
        return self if self.stem_stride == 1 else replace(self, stem_stride=1, depths=(0, *self.depths[1:]))


FAST_BACKBONES = {
    2: Backbone((16, 32, 48, 64, 96), (0, 1, 1, 1, 1), dense_levels=3, stem_stride=2, concatenate=False),
    3: Backbone((16, 32, 48, 64), (1, 1, 1, 1), dense_levels=3, stem_stride=2, concatenate=False),
}


class Encoder(nn.Module):
    """An image of any size to one feature map a level, after padding its far sides to a multiple of the stride."""

    def __init__(self, dims: int, in_channels: int, sizes: Backbone) -> None:
        super().__init__()
        self.stride, self.novelty = sizes.stride, Novelty(sizes.widths[0])
        self.levels = nn.ModuleList(
            nn.Sequential(
                ConvNorm(dims, inputs, width, 3, stride=2 if level else sizes.stem_stride),
                *(Residual(dims, width, dense=level < sizes.dense_levels) for _ in range(depth)),
            )
            for level, (inputs, width, depth) in enumerate(
                zip((in_channels, *sizes.widths), sizes.widths, sizes.depths, strict=False)
            )
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        padding: list[int] = []
        for length in image.shape[2:]:
            padding = [0, (length + self.stride - 1) // self.stride * self.stride - length, *padding]
        x = functional.pad(image, padding)
        features = []
        for level in self.levels:
            x = level(x)
            features.append(x)
        return features

    def signature(self, case: Tensor) -> Tensor:
        return signature(self.get_submodule("levels.0.0.0"), case)  # type: ignore[arg-type]

    def is_unusual(self, case: Tensor) -> Tensor:
        """1 if a case, (parts, channels, *spatial), is unlike those surveyed, else 0. BatchNorm must not be folded."""
        return positive(self.novelty(self.signature(case)) - 1)


class Up(nn.Module):
    """One level of the decoder: doubles the coarser map's resolution and joins it with the skip."""

    def __init__(self, dims: int, sizes: Backbone, level: int) -> None:
        super().__init__()
        width = sizes.widths[level]
        self.concatenate = sizes.concatenate
        self.reduce = ConvNorm(dims, sizes.widths[level + 1], width, linear=True)
        self.fuse: nn.Module
        if sizes.concatenate:
            self.fuse = nn.Sequential(ConvNorm(dims, 2 * width, width, 3), ConvNorm(dims, width, width, 3))
        elif level < sizes.dense_levels:
            self.fuse = ConvNorm(dims, width, width, 3)
        else:
            self.fuse = Residual(dims, width, dense=False)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        x = functional.interpolate(self.reduce(coarse), scale_factor=2.0, mode="nearest")
        return self.fuse(torch.cat([x, skip], 1) if self.concatenate else x + skip)


def pixel_shuffle(x: Tensor, stride: int) -> Tensor:
    """The two forms are equal. ONNX Runtime vectorises a transpose that moves one axis, but not its DepthToSpace."""
    if stride == 1:
        return x
    if not torch.jit.is_tracing():
        return functional.pixel_shuffle(x, stride)
    batch, _, height, width = x.shape
    rows = x.reshape(-1, stride, height * width).transpose(1, 2).reshape(-1, stride, height, width * stride)
    return rows.transpose(1, 2).reshape(batch, -1, height * stride, width * stride)


class Head(nn.Module):
    """Features to logits on the image's grid, by a pixel shuffle if the features have half its resolution."""

    def __init__(self, dims: int, sizes: Backbone, out_channels: int) -> None:
        super().__init__()
        self.stride = sizes.stem_stride
        self.out_channels = out_channels
        # nnU-Net's -pretrained_weights skips keys with ".seg_layers.", so whatever depends on the classes has it.
        self.seg_layers = conv(dims, sizes.widths[0], out_channels * self.stride**dims)

    def extent(self, features: Tensor) -> Tensor:
        """The shape of the padded image, which every coarse map covers."""
        return torch.tensor(features.shape[2:]) * self.stride

    def forward(self, features: Tensor, image: Tensor) -> Tensor:
        x, s = self.seg_layers(features), self.stride
        if x.ndim == 4:
            return pixel_shuffle(x, s)[:, :, : image.shape[2], : image.shape[3]]
        batch, _, depth, height, width = x.shape
        x = x.reshape(batch, self.out_channels, s, s, s, depth, height, width).permute(0, 1, 5, 2, 6, 3, 7, 4)
        x = x.reshape(batch, self.out_channels, depth * s, height * s, width * s)
        return x[:, :, : image.shape[2], : image.shape[3], : image.shape[4]]
