import jax
import pytest

from onnx2jax.kernels.native import library
from tests.kernels.native.driver import Driver, built


@pytest.fixture(scope="session")
def driver(request, tmp_path_factory):
    if not (kind := request.config.getoption("--native-driver")):
        yield None
        return
    running = Driver(built(kind, tmp_path_factory.mktemp("driver")))
    yield running
    running.close()


@pytest.fixture
def instruction_sets(driver, monkeypatch):
    """A function that goes through all of them, and puts each in use in turn."""
    if driver:
        monkeypatch.setattr(jax.ffi, "ffi_call", driver.ffi_call)
    if not (sets := (driver or library.library()).instruction_sets):
        pytest.skip(f"there are no native kernels: {library.library().absence}")

    def each():
        for chosen in sets:
            monkeypatch.setattr(library, "instruction_set", lambda chosen=chosen: chosen)
            yield chosen

    return each
