"""What tests need: tiny models from ONNX text, the oracles, and `check`, which compares."""

import re
import warnings
from dataclasses import dataclass

import jax
import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import onnx2jax
from onnx2jax.api.model import structure_of
from onnx2jax.reading import protos
from tests.verifying import assert_types_hold
from tests.versions import asking

I64_MAX = 2**63 - 1
I64_MIN = -(2**63)
NAN = float("nan")
INF = float("inf")


@dataclass
class Case:
    """One model, one set of inputs and the tolerance its float outputs are held to."""

    model: onnx.ModelProto
    feeds: dict[str, np.ndarray]
    rtol: float = 1e-5
    atol: float = 1e-6
    # No shape, intermediate ones included, depends on an input's value, and no strings.
    traceable: bool = True
    # "onnxruntime", "reference" (onnx.reference), or the outputs worked out from the spec.
    oracle: str | list = "onnxruntime"


def _array_maker(dtype):
    return lambda values: np.array(values, dtype=dtype)


f16, f32, f64 = map(_array_maker, ("float16", "float32", "float64"))
i8, i32, i64 = map(_array_maker, ("int8", "int32", "int64"))
u8, u32, u64 = map(_array_maker, ("uint8", "uint32", "uint64"))
bools, strings = map(_array_maker, (bool, object))


def rand(*shape, seed=0, dtype="float32"):
    """Repeatable values in [-1, 1)."""
    return np.random.RandomState(seed + sum(shape)).uniform(-1, 1, shape).astype(dtype)


def randint(*shape, dtype, seed=0):
    """Repeatable values over the whole range of a narrow integer type."""
    info = np.iinfo(dtype)
    return np.random.RandomState(seed).randint(info.min, info.max + 1, shape).astype(dtype)


def ramp(*shape, dtype="float32"):
    """1, 2, 3, ... laid out in the given shape."""
    return np.arange(1, np.prod(shape, dtype=int) + 1).astype(dtype).reshape(shape)


def make(
    opset, body, feeds, consts=None, *, outputs="y", dims=None, functions="", ml_opset=3, **options
):
    """Build a Case from nodes in ONNX text syntax.

    `feeds` become graph inputs, declared with their own shape unless `dims` gives another.
    `consts` become initializers. Outputs listed without a type get it from shape inference,
    or else are float.
    `functions` is the text of model-local functions in the domain "local".
    """
    known = min(opset, onnx.defs.onnx_opset_version())
    ir_version = max(4, helper.find_min_ir_version_for([helper.make_opsetid("", known)]))
    imports = f'"" : {opset}'
    for domain, version in {"ai.onnx.ml": ml_opset, "com.microsoft": 1, "custom": 1}.items():
        if f"{domain}." in body:
            imports += f', "{domain}" : {version}'
    if functions:
        ir_version, imports = max(9, ir_version), imports + ', "local" : 1'
    model = onnx.parser.parse_model(
        f"<ir_version: {ir_version}, opset_import: [{imports}]>\n"
        f"g () => ({outputs}) {{\n{body}\n}}\n{functions}"
    )
    graph = model.graph
    for name, value in feeds.items():
        elem_type = helper.np_dtype_to_tensor_dtype(value.dtype)
        shape = (dims or {}).get(name, value.shape)
        graph.input.append(helper.make_tensor_value_info(name, elem_type, shape))
    for name, value in (consts or {}).items():
        is_proto = isinstance(value, onnx.TensorProto)
        graph.initializer.append(value if is_proto else numpy_helper.from_array(value, name))
    inferred = protos.inferred(model)
    known = {v.name: v.type for v in [*inferred.output, *inferred.value_info] if v.HasField("type")}
    for output in graph.output:
        if not output.HasField("type"):
            output.type.CopyFrom(known.get(output.name, helper.make_tensor_type_proto(1, None)))
    return Case(model, dict(feeds), **options)


def rename(case: Case, names: dict[str, str]) -> Case:
    """Give values of the main graph names that the text syntax makes awkward."""
    graph = case.model.graph
    for value in [*graph.input, *graph.output, *graph.initializer]:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    case.feeds = {names.get(name, name): value for name, value in case.feeds.items()}
    return case


def reverse_nodes(graph: onnx.GraphProto) -> None:
    """Put consumers before producers, as some exporters and graph editors do."""
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in graph.node]
    del graph.node[:]
    graph.node.extend(reversed(nodes))


def run_onnxruntime(case: Case) -> list:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    with asking(ort):
        runner = ort.InferenceSession(
            case.model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        return runner.run([output.name for output in case.model.graph.output], case.feeds)


def run_reference(case: Case) -> list:
    with asking(onnx), np.errstate(all="ignore"):
        assert protos.opsets(case.model).get("", 0) <= onnx.defs.onnx_opset_version()
        return ReferenceEvaluator(case.model).run(None, case.feeds)


def expected(case: Case) -> list:
    """The right outputs in graph order: arrays, lists for sequences, None for empty optionals."""
    if isinstance(case.oracle, list):
        return case.oracle
    return {"onnxruntime": run_onnxruntime, "reference": run_reference}[case.oracle](case)


def assert_matches(case: Case, got, want, where: str = "outputs") -> None:
    """Shapes and dtypes must be equal; floats close, with NaN equal to NaN; all else exact."""
    if want is None:
        assert got is None, f"{where}: expected an empty optional"
    elif isinstance(want, dict):
        assert list(got) == list(want), f"{where}: keys {list(got)}, expected {list(want)}"
        assert_matches(case, f32(list(got.values())), f32(list(want.values())), where)
    elif isinstance(want, (list, tuple)):
        assert isinstance(got, (list, tuple)), f"{where}: expected a sequence"
        assert len(got) == len(want), f"{where}: {len(got)} items, expected {len(want)}"
        for index, (one_got, one_want) in enumerate(zip(got, want, strict=True)):
            assert_matches(case, one_got, one_want, f"{where}[{index}]")
    else:
        got, want = np.asarray(got), np.asarray(want)
        assert got.shape == want.shape, f"{where}: shape {got.shape}, expected {want.shape}"
        if want.dtype.kind in "OUT":
            assert got.tolist() == want.tolist(), f"{where}: {got}, expected {want}"
            return
        assert got.dtype == want.dtype, f"{where}: dtype {got.dtype}, expected {want.dtype}"
        if "float" in want.dtype.name:
            got, want = got.astype(np.float64), want.astype(np.float64)
            np.testing.assert_allclose(got, want, case.rtol, case.atol, err_msg=where)
        else:
            np.testing.assert_array_equal(got, want, err_msg=where)


def node(op_type, feeds, consts=None, *, opset=21, outputs="y", inputs=None, case=None, **attrs):
    """A Case of one node. Its inputs are the feeds then the consts, unless `inputs` lists them.

    Attributes that are None are left out. `case` holds further arguments for `make`.
    """
    names = inputs if inputs is not None else ", ".join([*feeds, *(consts or {})])
    given = [helper.make_attribute(k, v) for k, v in attrs.items() if v is not None]
    text = ", ".join(map(_attribute_text, given))
    results = ", ".join(output.split()[-1] for output in outputs.split(", "))
    body = f"{results} = {op_type}{f'<{text}>' if text else ''}({names})"
    return make(opset, body, feeds, consts, outputs=outputs, **(case or {}))


def _attribute_text(attribute):
    carrier = onnx.GraphProto(node=[onnx.NodeProto(op_type="Op", attribute=[attribute])])
    text = onnx.printer.to_text(carrier)  # onnx 1.20 prints no single node
    text = text[text.index("<") + 1 : text.rindex(">")]
    if attribute.type in (attribute.FLOAT, attribute.FLOATS):  # and would read 2.0 back as an int
        return re.sub(r"(?<=[ [,])-?\d+(?=[],]|$)", r"\g<0>.0", text)
    return text


def load(case: Case, **options):
    return onnx2jax.load(case.model, **options)


def optimized(model):
    """The module that the passes make of a model."""
    return structure_of(model).runner.optimized


def operators(model) -> list[str]:
    """Without those that only an older JAX needs."""
    found = (node.operator for node in optimized(model).graph.walk())
    return [operator for operator in found if operator != "onnx2jax.Rounded"]


def check_in_32_bits(case: Case, model, want) -> None:
    """With x64 off, a jitted call is exact, given inputs that JAX can hand over whole."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "JAX has cut")
        outputs = jax.jit(lambda feeds: model(feeds))(jax.tree.map(kept_whole, case.feeds))
    want = jax.tree.map(in_32_bits, list(want))
    assert_matches(case, list(outputs.values()), want, "outputs with x64 off")


def kept_whole(x):
    """As it is if 32 bits hold it, and else as a wide JAX array, which `jit` does not cut."""
    with np.errstate(all="ignore"):
        if np.array_equal(x.astype(jax.dtypes.canonicalize_dtype(x.dtype)), x):
            return x
    with jax.enable_x64(True):
        return jax.device_put(x.copy())


def in_32_bits(x):
    """The array as a result with x64 off: the ends stay the ends, and an overflow is the lowest."""
    x = np.asarray(x)
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    if x.dtype in (np.int64, np.uint64):
        held = np.iinfo(dtype)
        lost = np.where(x == np.iinfo(x.dtype).max, held.max, held.min).astype(dtype)
        return np.where(x.astype(dtype) == x, x.astype(dtype), lost)
    with np.errstate(over="ignore"):
        return x.astype(dtype)


def check(case: Case, *, jit: bool = False, **options) -> None:
    """Assert that a direct call matches the oracle; with `jit`, also ones inside `jax.jit`."""
    model, want = load(case, **options), expected(case)
    assert_matches(case, list(model(case.feeds).values()), want)
    assert_types_hold(structure_of(model).module, case.feeds)
    if jit:
        check_in_32_bits(case, model, want)
        with jax.enable_x64(True):
            outputs = jax.jit(lambda feeds: model(feeds))(case.feeds)
        assert_matches(case, list(outputs.values()), want, "jitted outputs")
