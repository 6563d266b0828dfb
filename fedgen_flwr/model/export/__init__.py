"""A saved model as ONNX. This needs the extra `onnx`."""
