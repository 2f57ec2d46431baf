"""Whether a case looks unlike the training cases, judged by how strongly each of the first filters answers it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

USUAL_SHARE = 0.99
SHRINKAGE = 0.01


def signature(stem: nn.Conv2d | nn.Conv3d, images: Tensor) -> Tensor:
    """Each filter's log-variance over one case, (parts, channels, *spatial), away from any padding of zeros."""
    pool = functional.max_pool2d if images.ndim == 4 else functional.max_pool3d
    padding = functional.pad((images == 0).all(1, keepdim=True).float(), [1, 1] * (images.ndim - 2), value=1)
    clear = pool(padding, 3, stem.stride).flatten() == 0
    answers = stem(images).movedim(1, -1).flatten(0, -2)
    answers = answers[clear] if clear.any() else answers
    return ((answers - answers.mean(0)).square().mean(0) + 1e-4).log()


class Novelty(nn.Module):
    """A signature's Mahalanobis distance from the surveyed ones, scaled so that 1 is the edge of the usual.

    Before a survey of at least three cases, nothing is unusual.
    """

    centre: Tensor
    precision: Tensor

    def __init__(self, filters: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(filters))
        self.register_buffer("precision", torch.zeros(filters, filters))

    def forward(self, signature: Tensor) -> Tensor:
        return _distance(signature, self.centre, self.precision)

    def survey(self, signatures: Sequence[Tensor]) -> None:
        """The edge is measured with each case left out in turn, since a new case lies farther off than a known one."""
        if len(signatures) < 3:
            return
        rows = torch.stack(list(signatures)).cpu().double()
        distances = [_distance(row, *_gaussian(torch.cat([rows[:i], rows[i + 1 :]]))) for i, row in enumerate(rows)]
        centre, precision = _gaussian(rows)
        self.centre.copy_(centre)
        self.precision.copy_(precision / torch.stack(distances).quantile(USUAL_SHARE).clamp_min(1.0))


def _gaussian(rows: Tensor) -> tuple[Tensor, Tensor]:
    covariance = rows.T.cov()
    return rows.mean(0), (covariance + (SHRINKAGE * covariance.diag() + 1e-6).diag()).inverse()


def _distance(row: Tensor, centre: Tensor, precision: Tensor) -> Tensor:
    return (row - centre) @ precision @ (row - centre)
