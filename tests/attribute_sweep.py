"""Single nodes with random attributes: the operators for which ONNX Runtime has no float64 kernel, and their kin.

Each function takes a random generator, and gives the opset, the inputs, the attributes and the number of outputs.
"""

import numpy as np


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def each(rng, count, low, high):
    return rng.integers(low, high + 1, count).tolist()


def some(rng, **attributes):
    """About half of them, so that the defaults are tried too."""
    return {name: value for name, value in attributes.items() if rng.random() < 0.5}


def real(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def image(rng, rank, channels=None):
    return real(rng, rng.integers(1, 3), channels or rng.integers(1, 5), *each(rng, rank, 5, 8))


def window(rng, rank, **more):
    kernel = each(rng, rank, 1, 3)
    attributes = {"kernel_shape": kernel} | some(rng, strides=each(rng, rank, 1, 3), **more)
    if rng.random() < 0.3:
        attributes.pop("dilations", None)  # ONNX Runtime pads as if there were none
        attributes["strides"] = np.minimum(attributes.get("strides", 1), kernel).tolist()  # or it pads by less than 0
        return attributes | {"auto_pad": pick(rng, "SAME_UPPER", "SAME_LOWER", "VALID")}
    return attributes | some(rng, pads=[int(rng.integers(size)) for size in kernel * 2])


def average_pool(rng):
    rank = rng.integers(1, 4)
    attributes = window(rng, rank, dilations=each(rng, rank, 1, 2), ceil_mode=1, count_include_pad=1)
    return 19, [image(rng, rank)], attributes, 1


def lp_pool(rng):
    rank = rng.integers(1, 4)
    return 18, [image(rng, rank)], window(rng, rank, dilations=each(rng, rank, 1, 2), ceil_mode=1, p=pick(rng, 1, 3)), 1


def conv(rng):
    rank, group = rng.integers(1, 4), pick(rng, 1, 2, 3)
    attributes = window(rng, rank, dilations=each(rng, rank, 1, 2)) | {"group": group}
    weights = real(rng, 3 * group, 2, *attributes["kernel_shape"])
    return 17, [image(rng, rank, 2 * group), weights, real(rng, 3 * group)], attributes, 1


def conv_transpose(rng):
    rank, group = rng.integers(1, 4), pick(rng, 1, 2, 3)
    attributes = window(rng, rank, dilations=each(rng, rank, 1, 2)) | {"group": group}
    x, strides = image(rng, rank, 2 * group), attributes.get("strides", [1] * rank)
    attributes |= some(rng, output_padding=[int(rng.integers(step)) for step in strides])
    if "pads" not in attributes:
        attributes |= some(rng, output_shape=(np.array(x.shape[2:]) * strides + each(rng, rank, -1, 1)).tolist())
    return 17, [x, real(rng, 2 * group, 3, *attributes["kernel_shape"]), real(rng, 3 * group)], attributes, 1


def resize(rng):
    rank = pick(rng, 1, 2, 2, 3)
    x = image(rng, rank)
    modes = ("half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel")
    attributes = {"mode": pick(rng, "nearest", "linear", "cubic"), "coordinate_transformation_mode": pick(rng, *modes)}
    if attributes["mode"] == "nearest":
        attributes |= some(rng, nearest_mode=pick(rng, "floor", "ceil", "round_prefer_ceil"))
    elif attributes["mode"] == "cubic":
        attributes |= some(rng, cubic_coeff_a=-0.5, exclude_outside=1)
    if attributes["mode"] != "nearest" and attributes["coordinate_transformation_mode"] == "half_pixel":
        attributes |= some(rng, antialias=1, exclude_outside=1)
    if rng.random() < 0.5:
        scales = [pick(rng, 0.25, 0.5, 0.7, 1, 1.5, 2, 2.3) for _ in range(rank)]
        return 19, [x, None, np.array([1, 1, *scales], np.float32)], attributes, 1
    return 19, [x, None, None, np.array([*x.shape[:2], *each(rng, rank, 1, 13)])], attributes, 1


def upsample(rng):
    scales = np.array([1, 1, pick(rng, 1, 2, 3), pick(rng, 1.5, 2)], np.float32)
    return 9, [image(rng, 2), scales], some(rng, mode="linear"), 1


def grid_sample(rng):
    x, (opset, *modes) = image(rng, 2), pick(rng, (16, "bilinear", "bicubic"), (20, "linear", "cubic"))
    attributes = some(
        rng, mode=pick(rng, "nearest", *modes), padding_mode=pick(rng, "border", "reflection"), align_corners=1
    )
    return opset, [x, real(rng, len(x), 3, 4, 2)], attributes, 1


def recurrent(gates, states):
    def node(rng):
        direction = pick(rng, "forward", "reverse", "bidirectional")
        ways, steps, batch, width, hidden = 1 + (direction == "bidirectional"), 4, 2, 3, 5
        inputs = [real(rng, steps, batch, width), *(real(rng, ways, gates * hidden, size) for size in (width, hidden))]
        optional = [real(rng, ways, 2 * gates * hidden), rng.integers(1, steps + 1, batch, np.int32)]
        optional += [real(rng, ways, batch, hidden) for _ in range(states)] + [real(rng, ways, 3 * hidden)] * (
            states - 1
        )
        attributes = {"hidden_size": hidden, "direction": direction}
        functions = {1: ["Relu"], 3: ["HardSigmoid", "Softsign"], 4: ["Sigmoid", "Relu", "Tanh"]}[gates]
        switch = {1: {}, 3: {"linear_before_reset": 1}, 4: {"input_forget": 1}}[gates]
        attributes |= some(rng, activations=functions * ways, **switch)
        if gates < 4:  # ONNX Runtime does not clip an LSTM's cell
            attributes |= some(rng, clip=0.75)
        return 14, inputs + [pick(rng, value, None) for value in optional], attributes, 1 + states

    return node


def elementwise(opset=17, **attributes):
    return lambda rng: (opset, [image(rng, rng.integers(1, 4))], some(rng, **attributes), 1)


def along_an_axis(rng):
    return pick(rng, 11, 13), [image(rng, 2)], some(rng, axis=pick(rng, -1, 0, 1, 2)), 1


def prelu(rng):
    x = image(rng, 2, 5)
    return 16, [x, real(rng, *pick(rng, (1,), (5, 1, 1), x.shape[-1:]))], {}, 1


def lrn(rng):
    return 13, [image(rng, 2, 6)], {"size": pick(rng, 1, 3, 5)} | some(rng, alpha=0.5, beta=0.5, bias=2.0), 1


def roi_align(rng):
    corners = np.sort(rng.uniform(0, 6, (3, 2, 2)), 1).reshape(3, 4).astype(np.float32)
    attributes = some(rng, mode="max", sampling_ratio=2, spatial_scale=0.5, output_height=2, output_width=3)
    return pick(rng, 10, 16), [image(rng, 2), corners, np.zeros(3, np.int64)], attributes, 1


def rotary_embedding(rng):
    rotated = pick(rng, 4, 8)
    attributes = some(rng, interleaved=1) | {"rotary_embedding_dim": rotated % 8, "num_heads": 2}
    x = real(rng, *pick(rng, (2, 2, 3, 8), (2, 3, 16)))
    return 23, [x, real(rng, 7, rotated // 2), real(rng, 7, rotated // 2), rng.integers(0, 7, (2, 3))], attributes, 1


def attention(rng):
    heads = pick(rng, 1, 2, 4)
    mask = pick(rng, None, real(rng, 3, 5), (real(rng, 2, 1, 3, 5) > 0) | (np.arange(5) == 0))
    attributes = some(rng, is_causal=1, scale=0.25, softcap=2.0)
    return 23, [real(rng, 2, 4, 3, 8), real(rng, 2, heads, 5, 8), real(rng, 2, heads, 5, 6), mask], attributes, 1


def one_hot(rng):
    inputs = [rng.integers(-5, 7, (2, 3)), np.array(5), real(rng, 2)]
    return 11, inputs, some(rng, axis=pick(rng, 0, 1, -2)), 1


def col2im(rng):
    return 18, [real(rng, 2, 8, 6), np.array([4, 6]), np.array([2, 2])], {"strides": [2, 2]}, 1


def batch_norm(rng):
    inputs = [image(rng, 2, 3), *(np.abs(real(rng, 3)) for _ in range(4))]
    return pick(rng, 9, 14, 15), inputs, some(rng, epsilon=0.125, momentum=0.5), 1


def stft(rng):
    inputs = [real(rng, 2, 40, 1), np.array(pick(rng, 3, 8)), pick(rng, None, real(rng, 10)), np.array(10)]
    return 17, inputs, some(rng, onesided=0), 1


def dft(rng):
    inputs = [real(rng, 2, 6, 8, pick(rng, 1, 2)), pick(rng, None, np.array(5), np.array(12))]
    return 17, inputs, some(rng, axis=2) | pick(rng, {}, {"inverse": 1}, {"onesided": 1}), 1


def deform_conv(rng):
    group, moved = pick(rng, 1, 2), pick(rng, 1, 2)
    inputs = [real(rng, 1, 4, 5, 5), real(rng, 4, 4 // group, 2, 2), real(rng, 1, 8 * moved, 4, 4), real(rng, 4)]
    return 19, [*inputs, pick(rng, None, real(rng, 1, 4 * moved, 4, 4))], {"group": group, "offset_group": moved}, 1


NODES = {
    "Attention": attention,
    "AveragePool": average_pool,
    "BatchNormalization": batch_norm,
    "Celu": elementwise(alpha=2.0),
    "Clip": elementwise(10, min=-0.5, max=0.25),
    "Col2Im": col2im,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "DFT": dft,
    "DeformConv": deform_conv,
    "Elu": elementwise(alpha=2.0),
    "GRU": recurrent(3, 1),
    "GlobalLpPool": elementwise(p=3),
    "GlobalMaxPool": elementwise(),
    "GridSample": grid_sample,
    "HardSigmoid": elementwise(alpha=0.5, beta=0.25),
    "Hardmax": along_an_axis,
    "LRN": lrn,
    "LSTM": recurrent(4, 2),
    "LeakyRelu": elementwise(alpha=0.25),
    "LogSoftmax": along_an_axis,
    "LpNormalization": elementwise(p=1, axis=1),
    "LpPool": lp_pool,
    "Mean": lambda rng: (13, [real(rng, *pick(rng, (3,), (2, 3))) for _ in range(3)], {}, 1),
    "MeanVarianceNormalization": lambda rng: (13, [image(rng, 2)], some(rng, axes=[2, 3]), 1),
    "Mish": elementwise(18),
    "OneHot": one_hot,
    "PRelu": prelu,
    "RNN": recurrent(1, 1),
    "Resize": resize,
    "RoiAlign": roi_align,
    "RotaryEmbedding": rotary_embedding,
    "STFT": stft,
    "Selu": elementwise(alpha=2.0, gamma=3.0),
    "Softmax": along_an_axis,
    "Softplus": elementwise(),
    "Softsign": elementwise(),
    "ThresholdedRelu": elementwise(alpha=0.5),
    "Upsample": upsample,
}
