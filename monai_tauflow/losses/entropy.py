"""SMN's two entropy maps (section 3.2), and how far apart they are. This term needs no labels."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from monai_tauflow.networks.control import probabilities

WINDOW = 5


def entropy_map(shares: Tensor, exclusive: bool) -> Tensor:
    """Theorem I on probabilities, (batch, heads, *spatial), scaled to 0..1. Regions give their mean binary entropy."""
    heads = shares.shape[1]
    outcomes, most = (
        (shares, math.log(heads)) if exclusive else (torch.cat([shares, 1 - shares], 1), heads * math.log(2))
    )
    return -(outcomes * outcomes.clamp_min(1e-6).log()).sum(1, keepdim=True) / most


def structural_similarity(x: Tensor, y: Tensor) -> Tensor:
    """SSIM at each pixel of two maps in 0..1, (batch, 1, *spatial), in a box window that repeats the edges."""
    dims = x.ndim - 2
    moments = functional.pad(torch.cat([x, y, x * x, y * y, x * y], 1), [WINDOW // 2] * 2 * dims, "replicate")
    pool = functional.avg_pool2d if dims == 2 else functional.avg_pool3d
    mean_x, mean_y, xx, yy, xy = pool(moments, WINDOW, 1).split(1, 1)
    product, squares = mean_x * mean_y, mean_x.square() + mean_y.square()
    return (
        (2 * product + 0.01**2) * (2 * (xy - product) + 0.03**2) / ((squares + 0.01**2) * (xx + yy - squares + 0.03**2))
    )


def entropy_maps(logits: Tensor, activation_maps: Tensor, stride: int, exclusive: bool) -> tuple[Tensor, Tensor]:
    """The segmentation's entropy and the activation maps', both on the maps' grid, whose cells are `stride` wide.

    An activation map stands for the class shares in each cell, so the segmentation is pooled first.
    """
    shares = probabilities(logits.to(torch.float32, memory_format=torch.contiguous_format), exclusive)
    pool = functional.avg_pool2d if logits.ndim == 4 else functional.avg_pool3d
    shares = pool(shares, [min(stride, length) for length in shares.shape[2:]], ceil_mode=True)
    covered = activation_maps[:, :, *(slice(length) for length in shares.shape[2:])].float()
    return entropy_map(shares, exclusive), entropy_map(probabilities(covered, exclusive), exclusive)


def similarity_loss(logits: Tensor, activation_maps: Tensor, stride: int, exclusive: bool) -> Tensor:
    """The paper's L2: 1 − SSIM between the two entropy maps."""
    return 1 - structural_similarity(*entropy_maps(logits, activation_maps, stride, exclusive)).mean()
