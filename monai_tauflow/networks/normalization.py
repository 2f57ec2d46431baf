"""BatchNorm that can lean towards one case's own statistics, without the network holding any state."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.nn import functional

USUAL_DEVIATIONS = 0.5
UNKNOWN_SPREAD = 100.0  # nothing is unusual to a layer that has not been surveyed


class CaseStatistics:
    """Each layer's mean and variance for one case. A layer measures them the first time that it runs `in_use`.

    Args:
        mean: the share of the case's own mean; the rest is the training data's.
        variance: the same for the variance.
        excess: the share that is made good of the case's log-variance beyond the range of the surveyed cases.
    """

    def __init__(self, mean: float = 0.0, variance: float = 0.0, excess: float = 0.0, measure: bool = False) -> None:
        self.mean, self.variance, self.excess = mean, variance, excess
        self.active = bool(mean or variance or excess or measure)
        self.layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self.log_variances: dict[CaseNorm, Tensor] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Holds for this thread alone, so cases that run at the same time cannot meet."""
        token = _STATISTICS.set(self if self.active else None)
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
                self.log_variances[layer] = (own_variance + 1e-4).log()
                distance, usual = self.log_variances[layer] - layer.usual_level, USUAL_DEVIATIONS * layer.usual_spread
                correction = (self.excess * (distance - distance.clamp(-usual, usual))).exp()
                mean, variance = mean.lerp(own_mean, self.mean), variance.lerp(own_variance, self.variance) * correction
            self.layers[layer] = mean, variance
        return self.layers[layer]


_STATISTICS: ContextVar[CaseStatistics | None] = ContextVar("case_statistics", default=None)


class CaseNorm(nn.modules.batchnorm._BatchNorm):
    """Plain BatchNorm in any number of dimensions, unless `CaseStatistics` are in use.

    Attributes:
        usual_level: the mean, over surveyed cases, of each channel's log-variance within a case.
        usual_spread: its deviation from case to case.
    """

    usual_level: Tensor
    usual_spread: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.register_buffer("usual_level", torch.zeros(channels))
        self.register_buffer("usual_spread", torch.full((channels,), UNKNOWN_SPREAD))

    def _check_input_dim(self, x: Tensor) -> None:
        """The convolution before it has done so."""

    def forward(self, x: Tensor) -> Tensor:
        statistics = None if self.training or torch.compiler.is_compiling() else _STATISTICS.get()
        if statistics is None:
            return super().forward(x)
        return functional.batch_norm(x, *statistics.of(self, x), self.weight, self.bias, eps=self.eps)


@torch.no_grad()
def survey(network: nn.Module, cases: Iterable[Tensor]) -> None:
    """Puts the network in eval mode, and stores in each layer what is usual in `cases`, each a batch of one."""
    network.eval()
    seen: dict[CaseNorm, list[Tensor]] = {}
    for case in cases:
        statistics = CaseStatistics(measure=True)
        with statistics.in_use():
            network(case)
        for layer, log_variance in statistics.log_variances.items():
            seen.setdefault(layer, []).append(log_variance)
    for layer, rows in seen.items():
        if len(rows) > 1:
            layer.usual_level.copy_(torch.stack(rows).mean(0))
            layer.usual_spread.copy_(torch.stack(rows).std(0))
