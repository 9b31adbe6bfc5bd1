"""LiteRT: converts a model with `litert-torch`, and runs a `.tflite` file on the interpreter."""
