"""Networks that come as weights, turned into ONNX without running code from their files."""
