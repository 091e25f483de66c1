import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reports home by default
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import jax
from hypothesis import HealthCheck, settings

from onnx2jax import passes
from tests.verifying import verified

passes.PIPELINE[:] = map(verified, passes.PIPELINE)

# Placement and sharding need several devices, which the CPU can pretend to be.
jax.config.update("jax_num_cpu_devices", 2)

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=300)
settings.load_profile("seeded")
