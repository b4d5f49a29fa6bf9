"""What a decoder takes in each run: tokens, masks, positions and its cache."""

import enum
from collections.abc import Mapping

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform._util import tensors
from trtconform.errors import InputError
from trtconform.graph import walk
from trtconform.graph.input_axes import InputAxes
from trtconform.graph.kv_cache import is_of_encoder, pair_cache, token_input, updates
from trtconform.graph.signature import Shape, Signature

Arrays = dict[str, np.ndarray]
_LENGTHS_OF_ATTENTION = 6


class Role(enum.Enum):
    """What an input is to a decoder."""

    TOKENS = enum.auto()
    MASK = enum.auto()
    POSITIONS = enum.auto()
    """The places of the new tokens in their sequences. Padding does not count."""
    SLOTS = enum.auto()
    """The places of the new tokens in the cache."""
    PAST_LENGTH = enum.auto()
    TOTAL_LENGTH = enum.auto()
    HAS_PAST = enum.auto()
    CACHE = enum.auto()
    OTHER = enum.auto()
    """The same in every run, as an encoder's output is."""


class Decoder:
    """A graph that can be run token by token. `cache` names pairs of an input and an output that would not be found."""

    def __init__(self, model: ir.Model, cache: Mapping[str, str]) -> None:
        pairs = pair_cache(model, cache)
        self.cache = {past: present for past, present in pairs.items() if past in cache or not is_of_encoder(past)}
        if not self.cache:
            raise InputError(
                "the model has no KV cache to decode on: no output is the next value of an input. Export it with its "
                "cache, or name the pairs with --cache PAST=PRESENT or, in a case file or a Case, with cache."
            )
        self.signature = Signature.of(model)
        self.axes = InputAxes(model)
        self._updates = updates(model)
        tokens = token_input(model, self.cache)
        self.tokens = walk.name_of(tokens)
        if tokens is None or self.signature.inputs[self.tokens].dtype.kind not in "iu" or len(tokens.shape or ()) != 2:
            raise InputError("decoding needs an input of token ids, shaped [batch, tokens]. Export the model with one.")
        if isinstance(fixed := self.axes.of[self.tokens][1], int):
            raise InputError(
                f"axis 1 of {self.tokens!r} is fixed at {fixed}, so the model cannot run both a prefill and single "
                "tokens. Export it with that axis dynamic."
            )
        rest = [name for name in self.signature.outputs if name not in self.cache.values()]
        scores = [name for name in rest if tensors.is_float(self.signature.outputs[name].dtype)]
        if not scores:
            raise InputError("decoding needs an output of logits beside the cache. Export the model with one.")
        self.logits = next((name for name in scores if "logit" in name.lower()), scores[0])
        self.roles = {walk.name_of(value): self._role(value) for value in walk.real_inputs(model.graph)}
        if self.named(Role.HAS_PAST) and self.cache != pairs:
            raise InputError(
                "this merged decoder of an encoder-decoder model cannot be decoded. Give decoder_with_past_model.onnx, "
                "with the encoder's keys and values among the prompt's inputs."
            )

    def _role(self, value: ir.Value) -> Role:
        name = walk.name_of(value)
        axes = self.axes.of[name]
        dtype = self.signature.inputs[name].dtype
        words = name.lower()
        if name in self.cache:
            return Role.CACHE
        if name == self.tokens:
            return Role.TOKENS
        if is_of_encoder(name) or "type" in words:
            return Role.OTHER
        if "mask" in words or (self.axes.growth and axes[-1:] == [self.axes.growth.total]):
            return Role.MASK
        if dtype.kind == "b" and "cache" in words:
            return Role.HAS_PAST
        if dtype.kind not in "iu":
            return Role.OTHER
        if axes[-1:] == self.axes.of[self.tokens][1:] or ("pos" in words and len(axes) == 2):
            return Role.SLOTS if "cache" in words else Role.POSITIONS
        if _is_operand(value, "TensorScatter", 2) or "past" in words:
            return Role.PAST_LENGTH
        if _is_operand(value, "Attention", _LENGTHS_OF_ATTENTION) or "total" in words:
            return Role.TOTAL_LENGTH
        return Role.SLOTS if "cache" in words and isinstance(axes[-1] if axes else 0, str) else Role.OTHER

    def named(self, role: Role) -> list[str]:
        return [name for name, own in self.roles.items() if own == role]

    def time_axis(self, past: str) -> int | None:
        """The axis of a cache's input along which its tokens lie; None for a state that has none."""
        if past in self._updates:
            return self._updates[past].axis
        axes = self.axes.of[past]
        of_masks = [self.axes.of[name][-1] for name in self.named(Role.MASK)]
        batch = self.axes.of[self.tokens][0]
        found = [
            at for at, axis in enumerate(axes) if at and axis != batch and (isinstance(axis, str) or axis in of_masks)
        ]
        return found[0] if found else None

    def grows(self, past: str) -> bool:
        axis = self.time_axis(past)
        return axis is not None and isinstance(self.axes.of[past][axis], str)

    @property
    def capacity(self) -> int | None:
        """How many tokens a cache of a fixed size holds."""
        sizes = [self.axes.of[past][axis] for past in self.cache if (axis := self.time_axis(past)) is not None]
        return min((size for size in sizes if isinstance(size, int)), default=None)

    def inputs(self, tokens: np.ndarray, kept: np.ndarray, span: range, others: tensors.Tensors) -> Arrays:
        """The inputs of the run that takes `span` of the sequences. Only the first run's include the cache.

        Args:
            tokens: The whole sequences.
            kept: False where they are padding.
            span: Positions in them.
            others: The inputs that are the same in every run.
        """
        shapes = self.shapes(len(tokens), span, others)
        made = {}
        for name, role in self.roles.items():
            if role == Role.OTHER:
                made[name] = others[name]
            elif role != Role.CACHE or not span.start:
                values = self._values(name, tokens, kept, span, shapes[name])
                made[name] = np.array(np.broadcast_to(values, shapes[name]), self.signature.inputs[name].dtype)
        return made

    def _values(self, name: str, tokens: np.ndarray, kept: np.ndarray, span: range, shape: Shape) -> np.ndarray | int:
        match self.roles[name]:
            case Role.TOKENS:
                return tokens[:, span]
            case Role.MASK:
                return _mask(kept, span, shape, self.signature.inputs[name].dtype)
            case Role.POSITIONS if len(shape) > 1:
                return np.maximum(kept.cumsum(1) - 1, 0)[:, span]
            case Role.POSITIONS | Role.SLOTS:
                return np.array(span)
            case Role.TOTAL_LENGTH:
                return span.stop
            case Role.PAST_LENGTH | Role.HAS_PAST:
                return span.start
        return 0

    def shapes(self, batch: int, span: range, others: tensors.Tensors) -> dict[str, Shape]:
        """The shapes of all inputs in one run."""
        if missing := [name for name in self.named(Role.OTHER) if name not in others]:
            raise InputError(
                f"input {missing[0]!r} is none of tokens, mask, positions and cache, so decoding cannot make it. Give "
                "it with the prompt or, if it is part of the cache, name its output with --cache PAST=PRESENT."
            )
        shapes = {}
        for name, role in self.roles.items():
            axes = self.axes.of[name]
            lengths = {}
            if role == Role.CACHE and (axis := self.time_axis(name)) is not None:
                lengths = {axis: span.start}
            elif role == Role.MASK:
                lengths = {len(axes) - 1: span.stop}
                if len(axes) > 2:
                    lengths[len(axes) - 2] = len(span)
            elif role in (Role.TOKENS, Role.POSITIONS, Role.SLOTS):
                lengths = {len(axes) - 1: len(span)}
            own = tuple(axis if isinstance(axis, int) else lengths.get(at, batch) for at, axis in enumerate(axes))
            shapes[name] = tuple(others[name].shape) if role == Role.OTHER else own
        return shapes

    def kept(self, inputs: tensors.Tensors) -> np.ndarray:
        """For the inputs of a prefill: which tokens are not padding."""
        batch, length = inputs[self.tokens].shape
        for name in self.named(Role.MASK):
            if name in inputs:
                mask = inputs[name]
                last_query = mask.reshape(batch, -1, mask.shape[-1])[:, -1, :length]
                return last_query > -1 if _is_additive(mask.shape, mask.dtype) else last_query != 0
        return np.ones((batch, length), bool)


def _is_additive(shape: Shape, dtype: np.dtype) -> bool:
    return len(shape) > 2 and tensors.is_float(dtype)


def _mask(kept: np.ndarray, span: range, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Ones for the tokens so far. With an axis for the queries it is causal too; as floats it is then a bias."""
    seen = np.zeros((len(kept), shape[-1]), bool)
    seen[:, : span.stop] = kept[:, : span.stop]
    if len(shape) <= 2:
        return seen
    seen = seen[:, None] & (np.arange(shape[-1]) <= np.array(span)[-shape[-2] :, None])
    seen = np.expand_dims(seen, tuple(range(1, len(shape) - 2)))
    return np.where(seen, 0, ml_dtypes.finfo(np.float16).min) if _is_additive(shape, dtype) else seen


def _is_operand(value: ir.Value, operator: str, position: int) -> bool:
    """Whether a tensor is this input of such a node, perhaps in another shape or type."""
    for node, index in value.uses():
        if (node.op_type, index) == (operator, position):
            return True
        info = ops.of(node)
        passes = index == 0 and (info.reshapes or info.expands or info.casts)
        if passes and _is_operand(node.outputs[0], operator, position):
            return True
    return False
