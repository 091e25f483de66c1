"""Seeded damage to small models, and trying the result."""

import contextlib
import copy
import random
import warnings

import jax
import onnx
from google.protobuf.descriptor import FieldDescriptor as Field
from onnx import helper

import onnx2jax
from onnx2jax.reading import text_forms

INTEGERS = (0, 1, -1, 2, 3, -2, 7, 16, 64, -1000, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63))
FLOATS = (0.0, -1.0, 0.5, 3.0, 1e30, float("inf"), float("nan"))
WORDS = ("", " ", "é", "a\0b", "a/b", "\x1b[2J", "-1", "9" * 30, "ai.onnx.ml", "com.microsoft")
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})
LIMITS = {"tensor_bytes": 1 << 24, "folded_bytes": 1 << 24}


def messages(message):
    yield message
    for field, value in message.ListFields():
        if field.type == Field.TYPE_MESSAGE:
            for item in value if field.is_repeated else [value]:
                yield from messages(item)


def pick(rng, model, kind):
    found = [message for message in messages(model) if isinstance(message, kind)]
    return rng.choice(found) if found else kind()


def scalar(rng, model, field):
    if field.type in (Field.TYPE_FLOAT, Field.TYPE_DOUBLE):
        return rng.choice(FLOATS)
    if field.type in (Field.TYPE_STRING, Field.TYPE_BYTES):
        node = pick(rng, model, onnx.NodeProto)
        word = rng.choice(rng.choice([WORDS, [node.op_type, *node.input, *node.output]]))
        return word if field.type == Field.TYPE_STRING else word.encode()
    return rng.choice(INTEGERS) if rng.random() < 0.6 else rng.randrange(-4, 30)


def change_field(rng, model, message, name=None):
    """Clear, replace, shorten or lengthen a field. Mostly it is one that is set."""
    present = [field for field, _ in message.ListFields()]
    fields = present if present and rng.random() < 0.85 else list(message.DESCRIPTOR.fields)
    field = message.DESCRIPTOR.fields_by_name[name] if name else rng.choice(fields)
    value, nested = getattr(message, field.name), field.type == Field.TYPE_MESSAGE
    with contextlib.suppress(ValueError):  # the field is too narrow for the number
        if rng.random() < 0.1 or (nested and not field.is_repeated):
            message.ClearField(field.name)
        elif not field.is_repeated:
            setattr(message, field.name, scalar(rng, model, field))
        elif value and rng.random() < 0.3:
            del value[rng.randrange(len(value))]
        elif nested and value:
            value.append(copy.deepcopy(pick(rng, model, type(value[0]))))
        elif nested:
            value.add()
        elif value and rng.random() < 0.7:
            value[rng.randrange(len(value))] = scalar(rng, model, field)
        else:
            value.append(scalar(rng, model, field))


def changing(kind, *names):
    return lambda rng, model: change_field(
        rng, model, pick(rng, model, kind), rng.choice(names) if names else None
    )


def change_anything(rng, model):
    change_field(rng, model, rng.choice(list(messages(model))))


def change_operator(rng, model):
    pick(rng, model, onnx.NodeProto).op_type = rng.choice(OPERATORS)


def change_dtype(rng, model):
    """The tensor stays whole, so that the new type reaches the operators."""
    tensor = pick(rng, model, onnx.TensorProto)
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        dtype = helper.tensor_dtype_to_np_dtype(rng.randrange(1, 24))
        array = onnx.numpy_helper.to_array(tensor).astype(dtype)
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def change_values(rng, model):
    tensor = pick(rng, model, onnx.TensorProto)
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        array = onnx.numpy_helper.to_array(tensor).copy()
        array.flat[rng.randrange(array.size)] = rng.choice(INTEGERS)
        array = rng.choice([array, array, array[None], array.reshape(-1), array.reshape(-1)[1:]])
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def add_attribute(rng, model):
    """One that the operator has, of the right type."""
    node = pick(rng, model, onnx.NodeProto)
    with contextlib.suppress(Exception):
        declared = onnx.defs.get_schema(node.op_type, domain=node.domain).attributes
        name = rng.choice(sorted(declared))
        pool = {"INT": INTEGERS, "FLOAT": FLOATS, "STRING": WORDS}
        kind = declared[name].type.name
        values = rng.choices(pool[kind.removesuffix("S")], k=rng.choice([1, 2, 2, 4]))
        node.attribute.append(helper.make_attribute(name, values if kind[-1] == "S" else values[0]))


def move_out(rng, model):
    """Name the data file that `try_mutant` writes."""
    tensor = pick(rng, model, onnx.TensorProto)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=rng.choice(["data", "data", "absent", "."]))
    for key in rng.sample(["offset", "length", "checksum"], rng.randrange(3)):
        tensor.external_data.add(key=key, value=str(rng.choice(INTEGERS + WORDS)))


def move_into_function(rng, model):
    node = pick(rng, model, onnx.NodeProto)
    inputs, name = list(dict.fromkeys(filter(None, node.input))), f"F{len(model.functions)}"
    model.functions.append(
        helper.make_function("local", name, inputs, node.output, [node], model.opset_import)
    )
    node.CopyFrom(helper.make_node(name, inputs, node.output, domain="local"))
    change_field(rng, model, rng.choice([model.functions[-1], node]))


STRUCTURAL = (
    *(change_anything, change_anything, change_operator, change_dtype, change_values),
    *(add_attribute, move_out, move_into_function),
    changing(onnx.AttributeProto),
    changing(onnx.TensorProto, "dims", "data_type", "name", "raw_data"),
    changing(onnx.NodeProto, "input", "output", "input", "output", "name", "attribute"),
    changing(onnx.OperatorSetIdProto, "version"),
    changing(onnx.GraphProto, "input", "output", "node", "initializer"),
    changing(onnx.TypeProto.Tensor),
)


def damage_bytes(rng, data):
    data, place = bytearray(data), rng.randrange(len(data))
    other = rng.randrange(len(data))
    match rng.randrange(6):
        case 0:
            del data[place:]
        case 1:
            del data[place : place + rng.randrange(1, 9)]
        case 2:
            data[place:place] = data[other : other + rng.randrange(1, 20)]
        case 3:
            data[place] = rng.randrange(256)
        case _:
            data[place] ^= 1 << rng.randrange(8)
    return bytes(data)


def mutant(model, seed):
    """The bytes of a damaged copy."""
    rng = random.Random(seed)
    if (choice := rng.random()) < 0.1:
        return damage_bytes(rng, rng.choice(text_forms.ALL).write(model).encode())
    if choice < 0.25:
        return damage_bytes(rng, model.SerializeToString())
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for mutate in rng.choices(STRUCTURAL, k=rng.choice([1, 1, 2, 3])):
        mutate(rng, model)
    return model.SerializeToString()


def try_mutant(case, seed, folder):
    """The name of our error, or else "ran". Any other error is let through."""
    (folder / "model.onnx").write_bytes(mutant(case.model, seed))
    (folder / "data").write_bytes(bytes(4096))
    try:
        with warnings.catch_warnings(action="ignore"):
            model = onnx2jax.load(folder / "model.onnx", limits=LIMITS)
            names = {spec.name for spec in model.inputs}
            jax.block_until_ready(model({k: x for k, x in case.feeds.items() if k in names}))
    except onnx2jax.Onnx2JaxError as error:
        return type(error).__name__
    return "ran"
