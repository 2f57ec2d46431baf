"""TauFlow for nnU-Net and MONAI. Import the subpackage that you need; this module loads nothing heavy."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime, which MONAI may import, otherwise reports usage

__version__ = "0.3.1"
