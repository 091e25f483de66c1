import jax
import pytest


@pytest.fixture(autouse=True)
def _quick_compiles():
    """These programs are many and tiny, so optimising them would be most of the time."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
