"""ONNX export and the gRPC inference service."""
