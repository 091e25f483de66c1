from tests.runtime.watching import xla  # noqa: F401
