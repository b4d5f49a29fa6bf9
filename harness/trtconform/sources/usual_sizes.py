"""The sizes at which models like this one are served, by its metadata and by what each axis stands for."""

import re

import onnx_ir as ir

from trtconform.graph import walk
from trtconform.graph.input_axes import Axis
from trtconform.sources.axes import BATCH, Axes
from trtconform.sources.metadata import Metadata
from trtconform.sources.tokens import Range
from trtconform.sources.usual_values import COMMONEST_RATE, is_sample_rate

_LENGTH = (1, 16, 64)
_PICTURE_SIDE = (64, 128, 224)
_VOLUME_SIDE = (16, 32, 64)
_STRIDE = 32
_AUDIO_INPUT = re.compile("wav|audio|speech|signal|pcm|input_values")
_NAMELESS = re.compile(r":\d+$|DynamicDimension|^unk__|_dim_?\d+$|dynamic_axes")
"""An axis that only its exporter has named."""


def usual_ranges(model: ir.Model, axes: Axes) -> dict[str, Range]:
    """A range for each free axis. The model may not run them."""
    metadata = Metadata.of(model.metadata_props)
    rate = metadata.sample_rate or COMMONEST_RATE
    inputs = walk.real_inputs(model.graph)
    takes_audio = bool(metadata.sample_rate) or any(map(is_sample_rate, inputs))
    found: dict[Axis, Range] = {}
    for value in reversed(inputs):
        name = walk.name_of(value)
        own = axes.of[name]
        if name in axes.pictures:
            found |= _of_picture(own, *axes.pictures[name], metadata)
        elif value.dtype and value.dtype.is_floating_point() and _is_audio(name, own, takes_audio):
            found |= dict.fromkeys(own[1:-1], (1, 1, 1)) | {own[-1]: (rate // 4, rate, 2 * rate)}
    return {name: BATCH if name in axes.batch else found.get(name, _LENGTH) for name in axes.names}


def _is_audio(name: str, own: list[Axis], takes_audio: bool) -> bool:
    """Whether the input is a waveform, perhaps with a batch and channels before it."""
    if not own or isinstance(own[-1], int):
        return False
    if len(own) > 3 or (len(own) == 3 and own[1] not in (1, 2) and not _may_be_channels(own[1])):
        return False
    return takes_audio or "sample" in str(own[-1]).lower() or bool(_AUDIO_INPUT.search(name.lower()))


def _may_be_channels(axis: Axis) -> bool:
    return isinstance(axis, str) and ("chan" in axis.lower() or axis in ("c", "C") or bool(_NAMELESS.search(axis)))


def _of_picture(own: list[Axis], height: Axis, width: Axis, metadata: Metadata) -> dict[Axis, Range]:
    others = [axis for axis in own[len(own) > 3 :] if axis not in (height, width) and isinstance(axis, str)]
    found: dict[Axis, Range] = {}
    if others and others[0] in (own[len(own) > 3], own[-1]) and _may_be_channels(others[0]):
        found[others.pop(0)] = (3, 3, 3)
    if len(own) > 4 and others:
        return found | dict.fromkeys((*others, height, width), _VOLUME_SIDE)
    if not metadata.picture:
        return found | dict.fromkeys((height, width), _PICTURE_SIDE)
    for axis, side in zip((height, width), metadata.picture, strict=True):
        found[axis] = _around(side, metadata.stride or (1 if side % _STRIDE else _STRIDE))
    return found


def _around(side: int, stride: int) -> Range:
    """From half of what a model was trained on, as a wide picture has, to a little more."""
    return max(1, side // 2 // stride) * stride, side, side + 2 * stride
