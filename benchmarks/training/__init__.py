"""A training step beside eager PyTorch's: `python -m benchmarks.training`."""
