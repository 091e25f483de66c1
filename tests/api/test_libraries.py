"""The model among the JAX ecosystem's training libraries."""

import jax
import numpy as np
import pytest

from tests.kit import load, rand
from tests.models import mlp

# These libraries lag behind JAX's own deprecations.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

X = rand(5, 4)


def loss(model):
    return (model(X)["y"] ** 2).mean()


def test_optax_trains_the_params():
    import optax

    model, optimizer = load(mlp()), optax.adam(0.05)

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(
            jax.grad(lambda p: loss(model.with_params(p)))(params), state
        )
        return optax.apply_updates(params, updates), state

    params, state = model.params, optimizer.init(model.params)
    for _ in range(40):
        params, state = step(params, state)
    assert loss(model.with_params(params)) < loss(model) / 10


def test_equinox_module_receives_gradients():
    import equinox as eqx

    class Head(eqx.Module):
        backbone: object

    head = Head(load(mlp()))
    grads = eqx.filter_jit(eqx.filter_grad(lambda head: loss(head.backbone)))(head)
    np.testing.assert_allclose(
        grads.backbone.params["w1"], jax.grad(loss)(head.backbone).params["w1"], atol=1e-6
    )
    assert loss(eqx.apply_updates(head, jax.tree.map(lambda g: -0.05 * g, grads)).backbone) < loss(
        head.backbone
    )


def test_flax_nnx_module_receives_gradients():
    import optax

    try:
        from flax import nnx
    except ImportError as error:
        if not (error.name or "").startswith("jax._src"):
            raise
        # Flax uses JAX's private names, so a new jax can break it. CI's oldest jax still runs this.
        pytest.skip(f"this Flax cannot be imported with jax {jax.__version__}: {error}")

    class Head(nnx.Module):
        def __init__(self, backbone):
            self.backbone = nnx.Param(backbone)

    head = Head(load(mlp()))
    optimizer = nnx.Optimizer(head, optax.sgd(0.05), wrt=nnx.Param)

    @nnx.jit
    def step(head, optimizer):
        value, grads = nnx.value_and_grad(lambda head: loss(head.backbone.get_value()))(head)
        optimizer.update(head, grads)
        return value

    first, second = step(head, optimizer), step(head, optimizer)
    assert second < first


def test_orbax_checkpoints_params_with_awkward_names(tmp_path):
    import orbax.checkpoint as ocp

    from tests.kit import rename

    model = load(rename(mlp(), {"w1": "/layer.0/weight", "b1": "onnx::Add_7"}))
    tuned = jax.tree.map(lambda w: w * 2, model)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", tuned.params)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", model.params)
    assert loss(model.with_params(restored)) == loss(tuned)
