"""What to test, as plain data."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
import onnx
import onnx_ir as ir

from trtconform import tensors
from trtconform.errors import InputError
from trtconform.graph.fingerprint import fingerprint
from trtconform.graph.loading import ModelSource, load_graph
from trtconform.graph.saving import to_proto
from trtconform.graph.signature import Profile, ShapeRange, Signature, ValueRange
from trtconform.parallel.shard import Sharding
from trtconform.plugins import catalog
from trtconform.plugins.network import Network
from trtconform.plugins.plugin import Plugin
from trtconform.precision import Precision
from trtconform.settings import BuilderSettings
from trtconform.summation import Summation

_LONGEST_SHAPE_INPUT = 64


class Reference(Protocol):
    """A case's own implementation, used in place of evaluating its graph."""

    @property
    def description(self) -> str: ...

    def oracle(self, inputs: tensors.Tensors) -> tensors.Tensors:
        """The outputs, computed in float64."""

    def baseline(self, inputs: tensors.Tensors, precision: Precision) -> tensors.Tensors | None:
        """The outputs with every step rounded to `precision`, or None to have the cpu backend compute them."""

    def summation(self, inputs: tensors.Tensors) -> Summation: ...


class Sample:
    """One named set of inputs. Given a function, it makes them when they are first needed."""

    def __init__(
        self, name: str, inputs: tensors.Tensors | Callable[[], tensors.Tensors], *, needs_golden: bool = True
    ) -> None:
        self.name = name
        self.needs_golden = needs_golden
        """If false and there is no golden, the oracle is run on the spot."""
        self._source = inputs

    @cached_property
    def inputs(self) -> Mapping[str, np.ndarray]:
        given = self._source() if callable(self._source) else self._source
        return {name: tensors.to_host(value) for name, value in given.items()}

    @cached_property
    def digest(self) -> str:
        return tensors.digest(self.inputs)

    def __repr__(self) -> str:
        return f"Sample({self.name!r})"


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """A graph with its inputs. Hashes are computed once, so change neither after making the case."""

    name: str
    source: ModelSource | Network
    """An fp32 ONNX model, its path, or a graph written against TensorRT's network API."""
    samples: Sequence[Sample] = ()
    profiles: Sequence[Profile] = field(default=(), kw_only=True)
    """By default, one that spans the samples."""
    keep_fp32: Sequence[str] = field(default=(), kw_only=True)
    sharding: Sharding | None = field(default=None, kw_only=True)
    reference: Reference | None = field(default=None, kw_only=True)
    plugins: Sequence[Plugin] = field(default=(), kw_only=True)
    builder: BuilderSettings = field(default=BuilderSettings(), kw_only=True)

    def __post_init__(self) -> None:
        names = [sample.name for sample in self.samples]
        if len(set(names)) != len(names):
            raise InputError(f"case {self.name!r} has samples with the same name: {names}. Give each its own.")
        if isinstance(self.keep_fp32, str):
            object.__setattr__(self, "keep_fp32", (self.keep_fp32,))

    @cached_property
    def graph(self) -> ir.Model:
        """The model in onnx-ir. External weights stay in their file."""
        return load_graph(self.source.model if isinstance(self.source, Network) else self.source)

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The model as ONNX's message."""
        return to_proto(self.graph)

    def register_plugins(self) -> None:
        catalog.register(*self.plugins, *([self.source] if isinstance(self.source, Network) else []))

    @cached_property
    def digest(self) -> str:
        return fingerprint(self.graph)

    def samples_on(self, ranks: int) -> list[Sample]:
        """The samples that can be split evenly over so many ranks. There is always at least one."""
        axes = self.sharding.split_axes if self.sharding else {}
        lengths = [[sample.inputs[name].shape[axis] for name, axis in axes.items()] for sample in self.samples]
        fitting = [sample for sample, own in zip(self.samples, lengths, strict=True) if not any(n % ranks for n in own)]
        if not fitting:
            raise InputError(
                f"no sample of case {self.name!r} can be split evenly over {ranks} ranks: their lengths are "
                f"{sorted({n for own in lengths for n in own})}. Use a multiple of {ranks}."
            )
        return fitting

    def shape_profiles(self) -> Sequence[Profile]:
        dynamic = [name for name, port in Signature.of(self.graph).inputs.items() if port.dynamic]
        if self.profiles or not dynamic or not self.samples:
            return self.profiles
        inputs = [Signature.of(self.graph).conform(sample.inputs) for sample in self.samples]
        shapes = {name: np.array([each[name].shape for each in inputs]) for name in dynamic}
        return [{name: ShapeRange(seen.min(0), seen.max(0), seen.max(0)) for name, seen in shapes.items()}]

    def value_ranges(self) -> dict[str, ValueRange]:
        """For the small integer inputs, any of which TensorRT may take as a shape: the values that the samples span."""
        ports = Signature.of(self.graph).inputs
        small = [
            name
            for name, port in ports.items()
            if port.dtype.kind == "i"
            and not port.dynamic
            and math.prod(filter(None, port.shape or ())) <= _LONGEST_SHAPE_INPUT
        ]
        seen = {name: [np.ravel(each.inputs[name]) for each in self.samples if name in each.inputs] for name in small}
        return {
            name: (np.min(own, 0).tolist(), own[-1].tolist(), np.max(own, 0).tolist())
            for name, own in seen.items()
            if len({each.shape for each in own}) == 1
        }

    def __repr__(self) -> str:
        return f"Case({self.name!r})"
