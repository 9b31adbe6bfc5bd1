"""An ONNX file that was made without numgap's names, and is matched to the model by value."""
