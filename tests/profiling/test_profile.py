import json
from pathlib import Path

import jax
import pytest

from onnx2jax import InputError
from tests.kit import f32, load, make, rand, rename
from tests.models import convnet


@pytest.fixture(scope="module")
def profile():
    case = rename(convnet(), {"d": "/block.1/depth wise"})
    return load(case).profile(case.feeds)


def test_kernels_are_traced_back_to_nodes_and_methods(profile):
    methods = {node: g.method for g in profile.groups for node in g.nodes if g.flops and g.method}
    assert "depthwise" in methods["/block.1/depth wise"]
    assert {"Conv", "MaxPool", "ConvTranspose"} <= profile.by_op_type.keys()
    assert all(group.seconds > 0 for group in profile.groups)
    assert "depthwise" in str(profile)


def test_each_product_is_counted_once(profile):
    per_output = 3 * 3 * 3 + 3 * 3 + 4  # the dense, depthwise and pointwise convolutions
    multiplications = 4 * 4 * 6 * 6 * per_output + 4 * 4 * 3 * 3 * (2 * 2 * 2)
    assert sum(group.flops for group in profile.groups) == 2 * multiplications


def test_memory_adds_up():
    memory = load(convnet(), kernels="xla").profile(rand(4, 3, 6, 6)).memory
    assert memory.weights == 4 * (108 + 4 * 4 + 36 + 4 + 16 + 32)
    assert memory.packed_weights == 4 * (108 + 4 + 36 + 4 + 16 + 32)  # BatchNorm is folded
    assert memory.outputs == 4 * 4 * 2
    assert 0 < memory.temporaries < memory.intermediates


def test_json_and_trace(profile, tmp_path):
    assert json.loads(json.dumps(profile.to_dict()))["groups"][0]["seconds"] > 0
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads(Path(tmp_path / "trace.json").read_text())["traceEvents"]
    assert any("depth wise" in event["name"] and event["ph"] == "X" for event in events)


def test_every_stage_is_profiled():
    body = "m = Greater(x, zero)\n n = NonZero(m)\n f = Cast<to=1>(n)\n y = Exp(f)"
    case = make(17, body, {"x": rand(50)}, {"zero": f32(0)})
    assert {"Greater", "Exp"} <= load(case).profile(case.feeds).by_op_type.keys()


def test_traced_inputs_are_refused():
    with pytest.raises(InputError, match="outside jax"):
        jax.jit(load(convnet()).profile)(rand(1, 3, 6, 6))
