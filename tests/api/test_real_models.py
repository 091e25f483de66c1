"""Transformations of the zoo's models."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime as ort
import pytest

import onnx2jax
from benchmarks import zoo
from tests.kit import optimized
from tests.test_zoo import TRACEABLE

pytestmark = pytest.mark.filterwarnings("ignore:.*JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS")


@pytest.fixture(scope="module", params=["resnet50", "yolo", "ppocr_rec", "minilm", "vit"])
def real(request):
    """A model, two examples, and a check of outputs for the first rows of them."""
    name = request.param
    feeds = {key: x[:2] for key, x in zoo.inputs(name, 1).items()}
    want = ort.InferenceSession(zoo.path(name), providers=["CPUExecutionProvider"]).run(None, feeds)

    def check(outputs, rows=2):
        zoo.assert_close(name, outputs.values(), [y[:rows] for y in want])

    return onnx2jax.load(zoo.path(name)), feeds, check


@pytest.mark.zoo
def test_jit_and_vmap(real):
    model, feeds, check = real
    check(jax.jit(lambda model, feeds: model(feeds))(model, feeds))
    singles = {name: x[:, None] for name, x in feeds.items()}
    outputs = jax.vmap(lambda feeds: model(feeds))(singles)
    check({name: y[:, 0] for name, y in outputs.items()})


@pytest.mark.zoo
def test_gradient_predicts_the_change_in_the_loss(real):
    model, feeds, _ = real
    [before] = model(feeds).values()
    direction = np.random.default_rng(0).normal(size=before.shape).astype(np.float32)

    def loss(params):
        [y] = model.apply(params, feeds).values()
        return jnp.vdot(y, direction)

    def dot(a, b):
        return np.vdot(np.asarray(a, np.float64), b)

    params, grads = jax.device_get((model.params, jax.jit(jax.grad(loss))(model.params)))
    step = 5e-4 * np.linalg.norm(before) / sum(dot(g, g) for g in grads.values())
    up, down = ({k: w + np.float32(s) * grads[k] for k, w in params.items()} for s in (step, -step))
    # So small a step is mostly rounded away, so predict from what is left of it.
    predicted = sum(dot(grads[name], up[name] - down[name]) for name in params)
    [high], [low] = (model.apply(moved, feeds).values() for moved in (up, down))
    assert dot(high - low, direction) == pytest.approx(predicted, rel=0.02)


@pytest.mark.zoo
def test_batch_sharded_over_two_devices(real):
    model, feeds, check = real
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    outputs = model(jax.device_put(feeds, sharding))
    check(outputs)
    assert all(y.addressable_shards[0].data.shape[0] == 1 for y in outputs.values())


@pytest.mark.zoo
def test_export_with_a_symbolic_batch(real):
    model, feeds, check = real
    inputs = [feeds[spec.name] for spec in model.inputs]
    dims = {
        f"{name}:{axis}": x.shape[axis] for name, x in feeds.items() for axis in range(1, x.ndim)
    }
    dynamic = {
        f"{s.name}:{axis}"
        for s in model.inputs
        for axis, n in enumerate(s.shape)
        if not isinstance(n, int)
    }
    exported = model.export(dims={place: dims[place] for place in dynamic & dims.keys()})
    exported = jax.export.deserialize(exported.serialize())
    for rows in (1, 2):
        check(exported.call(*(x[:rows] for x in inputs)), rows)


@pytest.mark.zoo
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", TRACEABLE)
def test_lowers_for_accelerators_without_cpu_tactics(name, platform):
    import onnx

    feeds = zoo.inputs(name, 1)
    loaded = onnx2jax.load(zoo.path(name))
    traced = jax.jit(lambda model, feeds: model(feeds)).trace(loaded.freeze(feeds), feeds)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    ops = [node.op_type for node in onnx.load(zoo.path(name), load_external_data=False).graph.node]
    convolutions = sum(op in ("Conv", "ConvTranspose", "QLinearConv") for op in ops)
    # One whose result a Where may discard is traced again for its derivatives. XLA drops that.
    twice = sum(x.op_type == "Conv" and x.discardable for x in optimized(loaded).graph.nodes)
    assert text.count("stablehlo.convolution") == convolutions + twice
    assert "callback" not in text
    # Only a narrowing Cast needs a barrier on every platform.
    assert text.count("optimization_barrier") <= ops.count("Cast")


@pytest.mark.downloads
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fine_tuned_model_runs_in_onnxruntime(tmp_path):
    import optax

    model, feeds = onnx2jax.load(zoo.path("minilm")), zoo.inputs("minilm", 1)
    optimizer = optax.adam(1e-4)

    def loss(params):
        logits = model.apply(params, feeds)["last_hidden_state"][:, 0, :3]
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(3)).mean()

    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    params, state, losses = model.params, optimizer.init(model.params), []
    for _ in range(10):
        params, state, value = step(params, state)
        losses.append(value)
    assert losses[-1] < losses[0] / 2

    tuned = model.with_params(params)
    tuned.save(tmp_path / "tuned.onnx")
    session = ort.InferenceSession(tmp_path / "tuned.onnx", providers=["CPUExecutionProvider"])
    zoo.assert_close("minilm", tuned(feeds).values(), session.run(None, feeds))
