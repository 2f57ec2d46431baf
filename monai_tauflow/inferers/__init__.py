"""The one predictor. Importing it loads neither torch nor MONAI; an engine imports what it runs on."""

from monai_tauflow.inferers.folders import predict_files
from monai_tauflow.inferers.predictor import Predictor

__all__ = ["Predictor", "predict_files"]
