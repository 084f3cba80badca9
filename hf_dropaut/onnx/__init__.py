"""ONNX files that serve a model, with its skipping and scale vectors, where this package is not installed."""

from .export import FULL, QUANTIZED, OnnxExport, OnnxFile, export_onnx, require_onnx
from .runtime import OnnxModel

__all__ = ["FULL", "QUANTIZED", "OnnxExport", "OnnxFile", "OnnxModel", "export_onnx", "require_onnx"]
