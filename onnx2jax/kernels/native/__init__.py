"""Optional CPU kernels in C++, called through `jax.ffi`. Each has a twin in plain JAX."""
