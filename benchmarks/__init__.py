"""Real models, and onnx2jax's speed on them beside its peers'."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reports home by default
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
