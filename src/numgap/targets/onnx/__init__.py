"""The target `onnxruntime`."""

import os

# ONNX Runtime's own builds send telemetry unless this is set before they load. Both numgap's
# process and the child pass through here first.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
