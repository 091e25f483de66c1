import numpy as np
import onnxruntime
import pytest
from hypothesis import given

from onnx2jax.errors import OperatorError
from tests.kit import check, i32, load, node, rand
from tests.ops.drawing import check_transformed, draws
from tests.versions import is_old

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
INPUTS = ("x", "w", "r", "b", "lengths", "h0", "c0", "p")


def layer(
    op_type, optional, *, steps=4, lengths=(4, 0, 2), layout=0, oracle="onnxruntime", **given
):
    directions, batch, hidden = 1 + (given.get("direction") == "bidirectional"), len(lengths), 3
    rows = GATES[op_type] * hidden
    state = (batch, directions, hidden) if layout else (directions, batch, hidden)
    feeds = {
        "x": rand(batch, steps, 2) if layout else rand(steps, batch, 2),
        "lengths": i32(lengths),
        "h0": rand(*state),
        "c0": rand(*state, seed=1),
    }
    consts = {
        "w": rand(directions, rows, 2),
        "r": rand(directions, rows, hidden),
        "b": rand(directions, 2 * rows),
        "p": rand(directions, 3 * hidden),
    }
    names = INPUTS if op_type == "LSTM" else INPUTS[:6]
    used = {*names[:3], *optional}.intersection(names)
    return node(
        op_type,
        *({k: v for k, v in tensors.items() if k in used} for tensors in (feeds, consts)),
        inputs=", ".join(name if name in used else '""' for name in names),
        outputs="y, h, c" if op_type == "LSTM" else "y, h",
        case={"atol": 1e-5, "oracle": oracle},
        hidden_size=hidden,
        layout=layout,
        **given,
    )


@given(draws)
def test_recurrent(draw):
    op_type, steps = draw.one("LSTM", "GRU", "RNN"), draw.int(1, 4)
    # An old onnxruntime leaves RNN's last state unwritten for an empty sequence.
    shortest = int(op_type == "RNN" and is_old(onnxruntime))
    case = layer(
        op_type,
        [name for name in INPUTS[3:] if draw.flag()],
        steps=steps,
        lengths=[steps, *draw.ints(draw.int(0, 2), shortest, steps)],
        clip=draw.one(None, 0.5),
        direction=draw.one("forward", "reverse", "bidirectional"),
        input_forget=draw.flag() if op_type == "LSTM" else None,
        linear_before_reset=draw.flag() if op_type == "GRU" else None,
    )
    check(case)


@pytest.mark.parametrize("op_type", GATES)
def test_an_empty_sequence_gives_zeros_whatever_its_initial_state(op_type):
    case = layer(op_type, INPUTS, lengths=(4, 0), direction="bidirectional")
    for output in load(case)(case.feeds).values():
        full, empty = np.moveaxis(output, -2, 0)
        assert full.all()
        assert not empty.any()


def test_activations_take_their_parameters_in_turn():
    case = layer(
        "LSTM",
        INPUTS,
        direction="bidirectional",
        activations=["HardSigmoid", "Relu", "LeakyRelu", "Sigmoid", "ScaledTanh", "Softsign"],
        activation_alpha=[0.3, 0.1, 0.7],
        activation_beta=[0.4, 1.5],
    )
    check(case)


@pytest.mark.parametrize("op_type", GATES)
def test_batch_first(op_type):
    check(layer(op_type, ["b"], layout=1, oracle="reference"))


@pytest.mark.parametrize("op_type", ["GRU", "LSTM"])
def test_transformations(op_type):
    check_transformed(layer(op_type, INPUTS, direction="reverse"))


def test_unknown_activation_is_named():
    case = layer("RNN", [], activations=["Cube"])
    with pytest.raises(OperatorError, match="'cube'"):
        load(case)(case.feeds)
