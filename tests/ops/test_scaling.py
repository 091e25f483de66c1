"""Large inputs and large kernels: the values stay right, and the costs stay in proportion."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from onnx2jax.kernels import blocks
from tests.kit import check, expected, f32, i32, i64, load, make, node, rand, randint, u8

MB = 1 << 20
CLOSE = {"atol": 2e-5}


@pytest.fixture
def small_blocks(monkeypatch):
    """Small inputs take the path of large ones."""
    monkeypatch.setattr(blocks, "MOST_AT_ONCE", 0)
    monkeypatch.setattr(blocks, "PER_BLOCK", 1)


def zeros(*shape, dtype="float32"):
    """An input that takes no memory, for a program that is only compiled."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def shapes(feeds):
    return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in feeds.items()}


def lowered(case, **options):
    model = load(case, **options)
    return jax.jit(lambda feeds: model(feeds)["y"]).lower(shapes(case.feeds))


def scratch_bytes(program):
    return program.compile().memory_analysis().temp_size_in_bytes


def heads(queries, keys, fill, count=2):
    return {
        name: fill(2, count, size, 4) + np.float32(i) / 4
        if fill is rand
        else fill(2, count, size, 4)
        for i, (name, size) in enumerate({"q": queries, "k": keys, "v": keys}.items())
    }


def merged(feeds):
    return {name: x.swapaxes(1, 2).reshape(2, x.shape[2], -1) for name, x in feeds.items()}


def causal(size, fill):
    return node("Attention", heads(size, size, fill), opset=23, is_causal=1, case=CLOSE)


def masked(size, fill):
    feeds = heads(size, size - 9, fill) | {"m": fill(size, size - 9) > -0.5}
    return node("Attention", feeds, opset=23, softcap=2.0, case=CLOSE)


def multi_head(size, fill):
    feeds = merged(heads(size, size, fill)) | {"m": i32([size, size - 70])}
    op, options = "com.microsoft.MultiHeadAttention", {"num_heads": 2, "unidirectional": 1}
    return node(op, feeds, inputs='q, k, v, "", m', case=CLOSE, **options)


def grouped(size, fill):
    feeds = {name: fill(1, size, width) for name, width in {"q": 32, "k": 16, "v": 16}.items()}
    consts = {"last": i32([size - 1]), "total": i32(size), "sink": f32([1, -1, 2, 0])}
    return node(
        "com.microsoft.GroupQueryAttention",
        feeds,
        consts,
        inputs='q, k, v, "", "", last, total, "", "", "", "", sink',
        outputs="y, keys, values",
        num_heads=4,
        kv_num_heads=2,
        local_window_size=150,
        case=CLOSE,
    )


def spelled(size, fill):
    body = """
        t = Transpose<perm=[0, 1, 3, 2]>(k)
        p = MatMul(q, t)
        s = Mul(p, scale)
        b = Add(s, m)
        w = Softmax(b)
        y = MatMul(w, v)"""
    feeds = heads(size, size, fill) | {"m": fill(size, size)}
    return make(17, body, feeds, {"scale": f32(0.5)}, **CLOSE)


ATTENTIONS = [causal, masked, multi_head, grouped, spelled]


@pytest.mark.parametrize("build", ATTENTIONS)
@pytest.mark.usefixtures("plain_kernels")
def test_attention_in_blocks_matches_onnxruntime(build, small_blocks):
    case = build(301, rand)
    assert "stablehlo.while" in lowered(case).as_text()
    check(case)


@pytest.mark.cpu_only
@pytest.mark.parametrize("build", ATTENTIONS)
def test_long_attention_stores_neither_all_scores_nor_a_whole_mask(build):
    assert scratch_bytes(lowered(build(16_000, zeros))) < 200 * MB  # the scores take 4 GB


@pytest.mark.cpu_only
def test_gradient_of_long_attention_does_not_store_all_scores():
    case = causal(8000, zeros)
    model = load(case)
    gradient = jax.jit(jax.grad(lambda feeds: model(feeds)["y"].sum()))
    assert scratch_bytes(gradient.lower(shapes(case.feeds))) < 200 * MB


def convolution(image, kernel, fill=rand, **attributes):
    w = rand(*kernel) / np.float32(np.prod(kernel[1:])) ** 0.5
    return node("Conv", {"x": fill(*image)}, {"w": w}, case=CLOSE, **attributes)


def integer_convolution(image, kernel, **attributes):
    consts = {"w": randint(*kernel, dtype="uint8"), "x_zero": u8(100), "w_zero": u8(7)}
    return node("ConvInteger", {"x": randint(*image, dtype="uint8")}, consts, **attributes)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("case", "conv"),
    [
        pytest.param(
            convolution((2, 3, 34, 50), (192, 3, 16, 16), strides=[16, 16]), "auto", id="patches"
        ),
        pytest.param(convolution((2, 12, 7, 6), (15, 4, 3, 2), group=3), "auto", id="groups"),
        pytest.param(
            convolution(
                (2, 4, 9, 30),
                (6, 2, 3, 3),
                group=2,
                strides=[1, 3],
                dilations=[1, 2],
                pads=[1, 2, 0, 3],
            ),
            "im2col",
            id="im2col",
        ),
        pytest.param(
            integer_convolution((2, 3, 23, 9), (4, 3, 3, 3), pads=[2, 1, 1, 0]),
            "auto",
            id="integers",
        ),
    ],
)
@pytest.mark.usefixtures("plain_kernels")
def test_convolution_in_bands_matches_onnxruntime(case, conv, small_blocks):
    assert "stablehlo.while" in lowered(case, conv=conv).as_text()
    check(case, conv=conv)


@pytest.mark.cpu_only
@pytest.mark.parametrize("conv", ["auto", "im2col"])
def test_convolution_of_a_large_image_needs_few_copies_of_it(conv):
    case = convolution((1, 64, 1000, 1000), (64, 64, 3, 3), zeros, pads=[1] * 4)
    assert scratch_bytes(lowered(case, conv=conv)) < 3 * case.feeds["x"].nbytes


def forest(trees, rows, fill=rand):
    """Stumps."""
    ids, tree = np.tile(np.arange(3), trees), np.repeat(np.arange(trees), 3)
    leaf = ids > 0
    return node(
        "ai.onnx.ml.TreeEnsembleRegressor",
        {"x": fill(rows, 5)},
        case={"dims": {"x": ["rows", 5]}, "atol": 1e-3},
        n_targets=2,
        nodes_treeids=tree.tolist(),
        nodes_nodeids=ids.tolist(),
        nodes_featureids=(tree % 5).tolist(),
        nodes_modes=np.where(leaf, "LEAF", "BRANCH_LEQ").tolist(),
        nodes_values=rand(ids.size).tolist(),
        nodes_truenodeids=np.where(leaf, 0, 1).tolist(),
        nodes_falsenodeids=np.where(leaf, 0, 2).tolist(),
        target_treeids=tree[leaf].tolist(),
        target_nodeids=ids[leaf].tolist(),
        target_ids=(ids[leaf] - 1).tolist(),
        target_weights=rand(2 * trees).tolist(),
    )


@pytest.mark.cpu_only
def test_forest_over_many_rows():
    case = forest(1000, 2500)
    check(case)
    assert scratch_bytes(lowered(forest(1000, 200_000, zeros))) < 50 * MB
    exported, [want] = load(case).export(), expected(case)
    for rows in (3, 2500):
        np.testing.assert_allclose(
            exported.call(case.feeds["x"][:rows])["y"], want[:rows], atol=1e-3
        )


def first_input(case):
    """The model as a function of that input, for any batch."""
    for value in case.model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    model, x = load(case, conv="im2col"), next(iter(case.feeds.values()))
    return model, lambda x: model(dict.fromkeys(case.feeds, x))["y"], x


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "case",
    [causal(150, rand), convolution((2, 3, 11, 5), (4, 3, 3, 3), pads=[1] * 4)],
    ids=["attention", "convolution"],
)
def test_blocks_under_transformations(case, request):
    def results():
        _, function, x = first_input(case)
        gradient = jax.grad(lambda x: jnp.sin(function(x)).sum())
        return jax.jit(lambda x: (function(x), jax.vmap(gradient)(jnp.stack([x, -x]))))(x)

    y, gradients = results()
    request.getfixturevalue("small_blocks")
    np.testing.assert_allclose(results()[1], gradients, atol=2e-5)

    model, function, x = first_input(case)
    exported = model.export()
    assert "stablehlo.while" in exported.mlir_module()
    np.testing.assert_allclose(exported.call(*[x] * len(case.feeds))["y"], y, **CLOSE)

    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        shards = jax.device_put(x, NamedSharding(mesh, P("data")))
        for run in (function, jax.shard_map(function, out_specs=P("data"))):
            np.testing.assert_allclose(jax.jit(run)(shards), y, **CLOSE)


def pool(op_type, outputs="y", **attributes):
    options = {
        "kernel_shape": [40, 35],
        "dilations": [2, 2],
        "strides": [4, 3],
        "pads": [3, 0, 1, 5],
    }
    feeds = {"x": rand(1, 2, 90, 80).round(1)}
    return node(op_type, feeds, outputs=outputs, case={"rtol": 1e-4}, **options | attributes)


@pytest.mark.parametrize(
    ("case", "conv"),
    [
        pytest.param(pool("MaxPool", "y, i"), "auto", id="max"),
        pytest.param(pool("MaxPool", "y, i", kernel_shape=[30, 30]), "auto", id="max-by-shifts"),
        pytest.param(pool("AveragePool"), "auto", id="average"),
        pytest.param(pool("LpPool"), "auto", id="lp"),
        pytest.param(convolution((1, 2, 50, 45), (3, 2, 40, 40)), "im2col", id="im2col"),
        pytest.param(convolution((1, 2, 50, 45), (2, 1, 40, 40), group=2), "auto", id="depthwise"),
        pytest.param(
            integer_convolution((1, 4, 50, 45), (6, 2, 40, 40), group=2, pads=[1] * 4),
            "auto",
            id="integer",
        ),
        pytest.param(
            integer_convolution((1, 2, 2000), (2, 1, 1500), group=2), "auto", id="integer-depthwise"
        ),
        pytest.param(
            node("LRN", {"x": rand(1, 1600, 2, 2)}, size=1501, alpha=5.0), "auto", id="lrn"
        ),
    ],
)
def test_large_kernel_is_not_unrolled(case, conv):
    assert lowered(case, conv=conv).as_text().count("stablehlo.") < 400
    check(case, conv=conv)


def detections(images, classes, count, extent, most, threshold=None):
    rng = np.random.default_rng(0)
    low = rng.random((images, count, 2), np.float32) * extent
    boxes = np.dstack([low, low + 20 + 40 * rng.random(low.shape, np.float32)])
    scores = rng.random((images, classes, count), np.float32).round(3) - np.float32(
        0.5
    )  # with ties
    scores[:, 1::3] -= np.float32(0.45)  # some classes have far fewer candidates
    consts = {"most": i64([most]), "overlap": f32([0.4])}
    consts |= {} if threshold is None else {"threshold": f32([threshold])}
    return node("NonMaxSuppression", {"boxes": boxes, "scores": scores}, consts)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(detections(1, 1, 50_000, 4000, 300), id="the-best-suffice"),
        pytest.param(detections(1, 2, 20_000, 60, 300), id="crowded"),
        pytest.param(detections(1, 1, 4000, 1500, 2**63 - 1), id="no-limit"),
        pytest.param(detections(2, 300, 2000, 150, 30, threshold=0.04), id="many-classes"),
        pytest.param(detections(1, 20, 3000, 100, 52), id="some-classes-need-more"),
    ],
)
def test_suppression_of_many_boxes(case):
    check(case)
    [want] = expected(case)
    bounded = load(case, bounds={"y": len(want) - 5})(case.feeds)
    assert int(bounded["y.count"]) == len(want)
    np.testing.assert_array_equal(bounded["y"], want[:-5])


def test_suppression_ranks_infinite_and_zero_scores():
    case = detections(1, 1, 200, 4000, 200)
    case.feeds["scores"] = np.resize(f32([-np.inf, -0.0, 0, np.inf, -3.4028235e38]), (1, 1, 200))
    check(case)
    [want] = expected(case)
    np.testing.assert_array_equal(load(case, bounds={"y": len(want)})(case.feeds)["y"], want)


@pytest.mark.parametrize("op_type", ["AveragePool", "LpPool", "MaxPool"])
@pytest.mark.cpu_only
def test_cost_of_a_pool_does_not_follow_its_window(op_type):
    """Ten times the signal under ten times the window, with its gradient."""

    def costs(length):
        model = load(node(op_type, {"x": zeros(1, 1, length)}, kernel_shape=[length // 100 + 1]))
        both = jax.value_and_grad(lambda x: (model(x)["y"] ** 2).sum())
        program = jax.jit(both).lower(jax.ShapeDtypeStruct((1, 1, length), np.float32)).compile()
        return np.array(
            [program.cost_analysis()["flops"], program.memory_analysis().temp_size_in_bytes]
        )

    assert (costs(160_000) < 30 * costs(16_000)).all()
