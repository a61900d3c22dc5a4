"""ONNX networks: run them in JAX, and write them."""
