"""Small models that several test files share."""

from tests.kit import f32, i64, make, rand


def mlp():
    body = """
        h = Gemm<transB=1>(x, w1, b1)
        a = Tanh(h)
        p = MatMul(a, w2)
        y = Add(p, b2)"""
    weights = {"w1": rand(8, 4), "b1": rand(8), "w2": rand(8, 3), "b2": rand(3)}
    return make(17, body, {"x": rand(5, 4)}, weights, dims={"x": ["batch", 4]}, atol=1e-5)


def convnet(batch="batch", dtype="float32"):
    """Each kind of convolution, with a folded BatchNormalization and a residual connection."""
    body = """
        c = Conv<pads=[1, 1, 1, 1]>(x, kernel)
        n = BatchNormalization(c, scale, shift, mean, variance)
        s = Sigmoid(n)
        a = Mul(n, s)
        d = Conv<group=4, pads=[1, 1, 1, 1]>(a, depthwise, bias)
        p = Conv(d, pointwise)
        r = Add(p, a)
        m = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
        u = ConvTranspose<strides=[2, 2]>(m, up)
        g = GlobalAveragePool(u)
        y = Flatten(g)"""
    weights = {
        "kernel": rand(4, 3, 3, 3),
        "scale": rand(4),
        "shift": rand(4, seed=1),
        "mean": rand(4, seed=2),
        "variance": f32([1, 2, 3, 4]),
        "depthwise": rand(4, 1, 3, 3),
        "bias": rand(4, seed=3),
        "pointwise": rand(4, 4, 1, 1),
        "up": rand(4, 2, 2, 2),
    }
    weights = {name: weight.astype(dtype) for name, weight in weights.items()}
    feeds = {"x": rand(4 if batch == "batch" else batch, 3, 6, 6, dtype=dtype)}
    return make(17, body, feeds, weights, dims={"x": [batch, 3, 6, 6]}, atol=1e-5)


def encoder():
    """Token ids and a mask, with shape arithmetic and positions cut to the sequence's length."""
    body = """
        shape = Shape(ids)
        length = Slice(shape, one, two)
        places = Slice(positions, zero, length)
        words = Gather(embeddings, ids)
        sum = Add(words, places)
        kept = Cast<to=1>(mask)
        column = Unsqueeze(kept, two)
        hidden = Mul(sum, column)
        best = ArgMax<axis=2, keepdims=0>(hidden)"""
    feeds = {"ids": i64([[1, 5, 9], [2, 2, 0]]), "mask": i64([[1, 1, 1], [1, 1, 0]])}
    consts = {"embeddings": rand(10, 4), "positions": rand(16, 4)}
    consts |= {"zero": i64([0]), "one": i64([1]), "two": i64([2])}
    dims = dict.fromkeys(feeds, ("batch", "sequence"))
    return make(17, body, feeds, consts, dims=dims, outputs="hidden, best")
