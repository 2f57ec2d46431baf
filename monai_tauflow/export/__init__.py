"""Writing a model in another format."""

from monai_tauflow.export.bundle import export_bundle
from monai_tauflow.export.onnx import export_onnx, write_onnx

__all__ = ["export_bundle", "export_onnx", "write_onnx"]
