"""The ONNX frontend. It needs the `onnx` package, so it is imported only for an ONNX file."""
