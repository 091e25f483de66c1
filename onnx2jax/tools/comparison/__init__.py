"""Running other runtimes beside onnx2jax, for the `check` and `bench` commands alone."""
