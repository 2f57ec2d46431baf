"""The one predictor. Importing it loads neither torch nor MONAI; an engine imports what it runs on."""

from typing import Any

from monai_tauflow.inferers.folders import predict_files
from monai_tauflow.inferers.predictor import Predictor

__all__ = ["Predictor", "SMNInferer", "predict_files"]


def __getattr__(name: str) -> Any:
    if name != "SMNInferer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from monai_tauflow.inferers.smn import SMNInferer

    return SMNInferer


def __dir__() -> list[str]:
    return [*globals(), "SMNInferer"]
