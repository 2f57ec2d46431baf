"""A batch of masks in the form that every loss term reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Target:
    """What each output channel should be.

    Args:
        shares: (batch, heads, *spatial), the share of each pixel that is known to belong to each class or region.
        known: (batch, 1, *spatial), the share of each pixel that is not ignored.
        exclusive: whether the heads are classes under a softmax, the first being the background, or sigmoid regions.
    """

    shares: Tensor
    known: Tensor
    exclusive: bool

    @classmethod
    def from_masks(
        cls, masks: Tensor, heads: int, regions: Sequence[Sequence[int]] | None, ignore_label: int | None
    ) -> "Target":
        """Takes label values, (batch, 1, *spatial). Negative ones are ignored too. A lone head is the region of 1."""
        known = masks >= 0 if ignore_label is None else (masks >= 0) & (masks != ignore_label)
        exclusive = regions is None and heads > 1
        members = [[value] for value in range(heads)] if exclusive else regions or [[1]]
        shares = masks.new_zeros((len(masks), heads, *masks.shape[2:]), dtype=torch.float32)
        for head, values in zip(shares.split(1, 1), members, strict=True):
            for value in values:
                if value != ignore_label:
                    head += masks == value
        return cls(shares, known.float(), exclusive)

    def pooled(self, shape: Sequence[int], extent: Sequence[int]) -> "Target":
        """On a coarser grid of `shape`, which covers the masks as padded to `extent`."""
        padding: list[int] = []
        for length, padded in zip(self.shares.shape[2:], extent, strict=True):
            padding = [0, padded - length, *padding]
        both = functional.pad(torch.cat([self.shares, self.known], 1), padding)
        pool = functional.avg_pool2d if len(shape) == 2 else functional.avg_pool3d
        both = pool(both, [padded // length for padded, length in zip(extent, shape, strict=True)])
        return Target(both[:, :-1], both[:, -1:], self.exclusive)

    @property
    def foreground(self) -> Tensor:
        """(batch, 1, *spatial)."""
        return self.known - self.shares[:, :1] if self.exclusive else self.shares.amax(1, keepdim=True)

    def mean(self, weighted: Tensor) -> Tensor:
        """The mean over known pixels of values that are already weighted by `known`; 0 if none is known."""
        return weighted.sum() / self.known.sum().clamp_min(1)
