"""BatchNorm that can lean towards one case's own statistics, without the network holding any state."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.nn import functional


class CaseStatistics:
    """Each layer's blended mean and variance. A layer measures them the first time that it runs `in_use`.

    Args:
        mean: the share of the case's own mean; the rest is the training data's.
        variance: the same for the variance.
    """

    def __init__(self, mean: float, variance: float) -> None:
        self.shares = mean, variance
        self.layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Holds for this thread alone, so cases that run at the same time cannot meet."""
        token = _STATISTICS.set(self if any(self.shares) else None)
        try:
            yield
        finally:
            _STATISTICS.reset(token)

    def of(self, layer: "CaseNorm", x: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self.layers:
            mean, variance = layer.running_mean, layer.running_var
            assert mean is not None and variance is not None
            values = x.detach().movedim(1, -1).reshape(-1, x.shape[1]).to(mean.dtype)
            if len(values) > 1:
                own_mean = values.mean(0)
                own_variance = (values - own_mean).square_().mean(0)
                mean, variance = mean.lerp(own_mean, self.shares[0]), variance.lerp(own_variance, self.shares[1])
            self.layers[layer] = mean, variance
        return self.layers[layer]


_STATISTICS: ContextVar[CaseStatistics | None] = ContextVar("case_statistics", default=None)


class CaseNorm(nn.modules.batchnorm._BatchNorm):
    """Plain BatchNorm in any number of dimensions, unless `CaseStatistics` are in use."""

    def _check_input_dim(self, x: Tensor) -> None:
        """The convolution before it has done so."""

    def forward(self, x: Tensor) -> Tensor:
        statistics = None if self.training or torch.compiler.is_compiling() else _STATISTICS.get()
        if statistics is None:
            return super().forward(x)
        return functional.batch_norm(x, *statistics.of(self, x), self.weight, self.bias, eps=self.eps)
