"""Models of one layer each, with seeded random attributes and shapes, for ONNX Runtime to judge."""

import random

import numpy as np

from support.models import Net

MAKERS = {}


class Layer(Net):
    """Each operand is an input or a constant by chance, and an input's extents may be dynamic."""

    def __init__(self, seed):
        super().__init__(22, seed)
        self.random, self.values = random.Random(seed), []
        self.is_dynamic = self.flip()

    def flip(self):
        return self.random.randrange(2)

    def pick(self, *options):
        return self.random.choice(options)

    def ints(self, count, low, high):
        return [self.random.randint(low, high) for _ in range(count)]

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def given(self, array, dynamic=()):
        name = f"x{len(self.values)}"
        free = [axis % array.ndim for axis in dynamic if self.is_dynamic]
        shape = [f"{name}_{axis}" if axis in free else n for axis, n in enumerate(array.shape)]
        self.values.append(array)
        return self.input(name, shape, array.dtype)

    def image(self, *shape):
        return self.given(self.normal(*shape), [0, *range(2, len(shape))])

    def operand(self, value, dtype=np.float32):
        array = np.asarray(value, dtype)
        return self.given(array) if self.flip() else self.constant(array)

    def maybe(self, value, dtype=np.float32):
        return self.operand(value, dtype) if self.flip() else ""


def maker(function):
    MAKERS[function.__name__] = function
    return function


@maker
def resize(net):
    mode, shape = net.pick("nearest", "linear", "cubic"), [2, 2, *net.ints(2, 2, 11)]
    ways = [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
    ]
    options = {"mode": mode, "coordinate_transformation_mode": net.pick(*ways)}
    if mode == "nearest":
        options["nearest_mode"] = net.pick(
            "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
        )
    else:
        options["antialias"] = net.flip()
    if mode == "cubic":
        options |= {"cubic_coeff_a": net.pick(-0.5, -0.75), "exclude_outside": net.flip()}
    x = net.image(*shape)
    if net.flip():
        scales = [net.pick(0.5, 0.625, 0.75, 1.25, 1.5, 2, 3) for _ in range(2)]
        return net.Resize(x, "", net.operand([1, 1, *scales]), **options)
    policy = net.pick("stretch", "stretch", "not_larger", "not_smaller")
    sizes = net.operand(net.ints(2, 4, 16), np.int64)
    return net.Resize(x, "", "", sizes, axes=[2, 3], keep_aspect_ratio_policy=policy, **options)


@maker
def crop_and_resize(net):
    (top, left), (bottom, right) = net.rng.uniform(-0.2, 0.5, 2), net.rng.uniform(0.5, 1.2, 2)
    return net.Resize(
        net.image(2, 2, *net.ints(2, 5, 6)),
        net.operand([0, 0, top, left, 1, 1, bottom, right]),
        "",
        net.operand([2, 2, net.pick(1, 3, 9), net.pick(4, 7)], np.int64),
        mode=net.pick("nearest", "linear", "cubic"),
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=7.0,
    )


@maker
def old_resize(net):
    net.opset = net.pick(9, 10)
    scales = [net.pick(1, 1.5, 2, 3, *[0.5, 0.75] * (net.opset - 9)) for _ in range(2)]
    add = net.Upsample if net.opset == 9 else net.Resize
    x = net.image(1, 2, *net.ints(2, 2, 7))
    return add(x, net.operand([1, 1, *scales]), mode=net.pick("nearest", "linear"))


@maker
def grid_sample(net):
    rank = net.pick(2, 2, 3)
    x = net.image(2, net.pick(1, 3, 17), *net.ints(rank, 2, 6))
    grid = net.given(net.normal(2, *net.ints(rank, 1, 5), rank) * 1.5, range(rank + 1))
    mode = net.pick("linear", "nearest", *["cubic"] * (rank == 2))
    padding = net.pick("zeros", "border", "reflection")
    return net.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=net.flip())


@maker
def affine_grid(net):
    rank = net.pick(2, 3)
    size = net.operand([2, 3, *net.ints(rank, 2, 6)], np.int64)
    return net.AffineGrid(
        net.given(net.normal(2, rank, rank + 1), [0]), size, align_corners=net.flip()
    )


def _boxes(net, count):
    corners = net.rng.uniform(-3, 14, (count, 2))
    return np.hstack([corners, corners + net.rng.uniform(0.1, 14, (count, 2))]).astype(np.float32)


@maker
def roi_align(net):
    net.opset, count = net.pick(10, 16), net.pick(1, 5)
    modes = {"coordinate_transformation_mode": net.pick("half_pixel", "output_half_pixel")}
    return net.RoiAlign(
        net.image(2, 3, *net.ints(2, 1, 12)),
        net.given(_boxes(net, count), [0]),
        net.given(net.rng.integers(0, 2, count), [0]),
        mode=net.pick("avg", "max"),
        output_height=net.pick(1, 3),
        output_width=net.pick(2, 5),
        sampling_ratio=net.pick(0, 0, 1, 2),
        spatial_scale=net.pick(1.0, 0.5),
        **modes if net.opset == 16 else {},
    )


@maker
def max_roi_pool(net):
    net.opset = 17
    rois = np.hstack([net.rng.integers(0, 2, (4, 1)), _boxes(net, 4)]).astype(np.float32)
    x, scale = net.image(2, 3, *net.ints(2, 1, 12)), net.pick(1.0, 0.5)
    return net.MaxRoiPool(
        x, net.given(rois, [0]), pooled_shape=net.ints(2, 1, 4), spatial_scale=scale
    )


def _window(net, rank):
    sizes = net.ints(rank, 1, 3)
    pads = [net.random.randrange(size) for size in sizes * 2]
    steps = {"strides": net.ints(rank, 1, 3), "dilations": net.ints(rank, 1, 2)}
    return {"kernel_shape": sizes, "pads": pads, **steps}


@maker
def pool(net):
    rank, kind = net.pick(1, 2, 3), net.pick("max", "average", "lp")
    x, options = net.image(2, 3, *net.ints(rank, 5, 8)), _window(net, rank)
    options["ceil_mode"] = net.flip()
    if kind == "max":
        return net.MaxPool(x, outputs=2, storage_order=net.flip(), **options)
    if kind == "lp":
        return net.LpPool(x, p=net.pick(1, 2, 3), **options)
    return net.AveragePool(x, count_include_pad=net.flip(), **options)


@maker
def unpool(net):
    rank = net.pick(1, 2, 3)
    sizes = net.ints(rank, 1, 3)
    x = net.image(2, 2, *(size * net.pick(1, 2, 3) for size in sizes))
    pooled = net.MaxPool(x, outputs=2, kernel_shape=sizes, strides=sizes)
    return net.MaxUnpool(*pooled, *[net.Shape(x)] * net.flip(), kernel_shape=sizes, strides=sizes)


@maker
def conv_transpose(net):
    rank, groups = net.pick(1, 2, 2, 3), net.pick(1, 2)
    options, extents = _window(net, rank), net.ints(rank, 5, 7)
    options["output_padding"] = [net.random.randrange(stride) for stride in options["strides"]]
    if net.flip():
        options |= {"pads": None, "auto_pad": net.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        options["kernel_shape"] = [n + 2 for n in options["kernel_shape"]]
    weights = net.operand(net.normal(2 * groups, 3, *options["kernel_shape"]))
    x = net.image(2, 2 * groups, *extents)
    return net.ConvTranspose(x, weights, net.maybe(net.normal(3 * groups)), group=groups, **options)


@maker
def deform_conv(net):
    groups, offset_groups = net.ints(2, 1, 2)
    options, extents = _window(net, 2), net.ints(2, 5, 8)
    sizes, pads, strides, dilations = map(np.array, options.values())
    steps = (extents + pads[:2] + pads[2:] - (sizes - 1) * dilations - 1) // strides + 1
    points = offset_groups * sizes.prod()
    return net.DeformConv(
        net.image(2, 4, *extents),
        net.operand(net.normal(6, 4 // groups, *sizes)),
        net.image(2, 2 * points, *steps),
        net.maybe(net.normal(6)),
        net.maybe(net.normal(2, points, *steps)),
        group=groups,
        offset_group=offset_groups,
        **options,
    )


@maker
def recurrent(net):
    op, gates, functions = net.pick(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    way = net.pick("forward", "reverse", "bidirectional")
    ways, steps, batch, units = (
        1 + (way == "bidirectional"),
        net.pick(1, 3, 6, 70),
        net.pick(1, 3),
        5,
    )
    options = {"direction": way, "hidden_size": units, "clip": net.pick(None, 0.8)}
    if net.flip():
        bounded = ("Sigmoid", "Softsign", "Tanh", "HardSigmoid", "ScaledTanh")
        names = [net.pick(*bounded[: 3 if op == "RNN" else 5]) for _ in range(functions * ways)]
        parameters = list(net.rng.uniform(0.2, 0.9, len(names)))
        options |= {
            "activations": names,
            "activation_alpha": parameters,
            "activation_beta": parameters,
        }
    operands = [
        net.given(net.normal(steps, batch, 4), [0, 1]),
        *(net.operand(net.normal(ways, gates * units, n) * 0.3) for n in (4, units)),
        net.maybe(net.normal(ways, 2 * gates * units) * 0.3),
        net.maybe(net.ints(batch, 0, steps), np.int32),
        net.maybe(net.normal(ways, batch, units)),
    ]
    if op == "LSTM":
        operands += [
            net.maybe(net.normal(ways, batch, units)),
            net.maybe(net.normal(ways, 15) * 0.3),
        ]
        options["input_forget"] = net.flip()
    if op == "GRU":
        options["linear_before_reset"] = net.flip()
    return getattr(net, op)(*operands, outputs=2 + (op == "LSTM"), **options)


@maker
def einsum(net):
    extents = dict(zip("abcDE", net.ints(5, 1, 5), strict=True))
    terms = [
        net.random.sample(sorted(extents), net.pick(1, 2, 3)) for _ in range(net.pick(1, 2, 3, 4))
    ]
    terms[0] += terms[0][:1] * net.flip()
    used, dots = sorted({label for term in terms for label in term}), "..." * net.flip()
    shapes = [[net.pick(1, 3)] * bool(dots) + [extents[label] for label in term] for term in terms]
    kept = "".join(net.random.sample(used, net.random.randint(0, len(used))))
    equation = ",".join(dots + "".join(term) for term in terms) + f" -> {dots}{kept}"
    return net.Einsum(*(net.given(net.normal(*shape), [0]) for shape in shapes), equation=equation)


@maker
def determinant(net):
    size = net.pick(1, 2, 3, 4, 5, 9)
    x = net.normal(*net.ints(net.pick(0, 1, 2), 1, 3), size, size)
    return net.Det(net.given(x * (net.rng.random(x.shape) < 0.8), range(x.ndim)))


@maker
def normalization(net):
    net.opset, x = net.pick(9, 17), net.image(2, 5, *net.ints(2, 2, 6))
    return [
        net.LRN(x, size=net.pick(1, 3, 5), alpha=0.3, beta=net.pick(0.5, 0.75), bias=2.0),
        net.LpNormalization(x, axis=net.pick(-1, 1, 2), p=net.pick(1, 2)),
        net.MeanVarianceNormalization(x, axes=net.pick([0, 2, 3], [2, 3])),
        net.GlobalLpPool(x, p=net.pick(1, 2, 3)),
        net.Hardmax(x, axis=net.pick(0, 1, 3)),
    ]


@maker
def loss(net):
    net.opset, extents = 17, net.ints(net.pick(0, 1, 2), 1, 4)
    ignored, labels = net.pick(None, -100, 2), net.rng.integers(0, 5, (4, *extents))
    labels.flat[:2] = 1, ignored or 0
    operands = net.image(4, 5, *extents), net.given(labels, [0]), net.maybe(abs(net.normal(5)))
    add = net.pick(net.NegativeLogLikelihoodLoss, net.SoftmaxCrossEntropyLoss)
    given = filter(None, operands)
    return add(*given, ignore_index=ignored, reduction=net.pick("none", "sum", "mean"))


@maker
def attention(net):
    net.opset, (shared, each), (queries, keys) = 23, net.ints(2, 1, 3), net.ints(2, 1, 9)
    heads, past, options = shared * each, net.pick(0, 3), {"softcap": net.pick(0.0, 2.0)}
    shapes = [(2, heads, queries, 8), (2, shared, keys, 8), (2, shared, keys, 4)]
    if net.flip():
        operands = [net.given(net.normal(b, n, h * d), [0, 1]) for b, h, n, d in shapes]
        options |= {"q_num_heads": heads, "kv_num_heads": shared}
    else:
        operands = [net.given(net.normal(*shape), [0, 2]) for shape in shapes]
    mask = net.normal(*net.pick((), (2, 1), (2, heads)), queries, keys + past)
    mask[..., 0] = 1
    operands.append(net.pick("", "bool", "float"))
    operands[-1] = operands[-1] and net.given(
        mask > 0 if operands[-1] == "bool" else mask, [-1, -2]
    )
    operands += [net.given(net.normal(2, shared, past, d), [0, 2]) for d in (8, 4) if past]
    return net.Attention(*operands, is_causal=net.flip(), outputs=3 if past else 1, **options)


@maker
def rotary_embedding(net):
    net.opset, tokens, turned = 23, net.pick(1, 5), net.pick(0, 4)
    x = net.given(net.normal(*net.pick((2, 3, tokens, 8), (2, tokens, 24))), [0, -2])
    tables = [net.operand(net.normal(9, (turned or 8) // 2)) for _ in range(2)]
    positions = net.given(net.rng.integers(0, 9, (2, tokens)), [0, 1])
    options = {"interleaved": net.flip(), "rotary_embedding_dim": turned, "num_heads": 3}
    return net.RotaryEmbedding(x, *tables, positions, **options)


@maker
def window_function(net):
    net.opset, size = 17, net.operand(net.pick(2, 25, 80), np.int64)
    functions = net.HannWindow, net.HammingWindow, net.BlackmanWindow
    return [add(size, periodic=net.flip()) for add in functions]


@maker
def mel_weight_matrix(net):
    sizes = [net.pick(8, 23, 80), net.pick(64, 400), net.pick(16000, 22050)]
    edges = [net.pick(0.0, 125.0), net.pick(3800.0, 7600.0)]
    add = net.pick(net.constant, net.given)
    return net.MelWeightMatrix(
        *map(add, [*map(np.array, sizes), *(np.array(x, np.float32) for x in edges)])
    )
