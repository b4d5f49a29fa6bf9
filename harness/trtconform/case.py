"""What to test, as plain data."""

from __future__ import annotations

import dataclasses
import math
import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import onnx
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.compare.tolerance import Tolerance
from trtconform.compare.verdict import Verdict
from trtconform.errors import InputError
from trtconform.graph import walk
from trtconform.graph.aligning import align
from trtconform.graph.fingerprint import fingerprint
from trtconform.graph.input_axes import InputAxes
from trtconform.graph.loading import ModelSource, load_graph
from trtconform.graph.packing import Portable
from trtconform.graph.pytorch import is_module
from trtconform.graph.quantized import is_quantized
from trtconform.graph.saving import to_proto
from trtconform.graph.signature import Profile, ShapeRange, Signature, ValueRange
from trtconform.model.precision import Precision
from trtconform.model.samples import GIVEN, Precomputed, Sample, Step
from trtconform.model.settings import BuilderSettings
from trtconform.model.summation import Summation
from trtconform.parallel.collectives import collectives, rank_count
from trtconform.parallel.placement import Placements, RankGraphs, Shard, resolve
from trtconform.parallel.shard import Sharding
from trtconform.parallel.unrolling import by_rank, for_all_ranks, unroll
from trtconform.plugins import catalog
from trtconform.plugins.network import Network
from trtconform.plugins.plugin import Plugin

if TYPE_CHECKING:
    import torch

    from trtconform.graph.pytorch.export import Export

_LONGEST_SHAPE_INPUT = 64
STRATEGIES = ("tensor", "context")


class Reference(Protocol):
    """A case's own implementation, used in place of evaluating its graph. Pass one as ``Case(reference=...)``.

    Example:
        >>> class Doubling:
        ...     description = "2x in NumPy"
        ...     def oracle(self, inputs): return {"y": 2 * inputs["x"].astype("float64")}
        ...     def baseline(self, inputs, precision): return None
        ...     def summation(self, inputs): return Summation()
    """

    @property
    def description(self) -> str:
        """What the reports call it."""

    def oracle(self, inputs: tensors.Tensors) -> tensors.Tensors:
        """The outputs, computed in float64."""

    def baseline(self, inputs: tensors.Tensors, precision: Precision) -> tensors.Tensors | None:
        """The outputs with every step rounded to `precision`, or None to have the cpu backend compute them."""

    def summation(self, inputs: tensors.Tensors) -> Summation:
        """How long its sums are."""


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """A graph with its inputs: the whole input of a run. Hashes are computed once, so change neither afterwards.

    Args:
        name: Its name in the reports, and its folder among the goldens.
        source: An fp32 ONNX model or its path, a list of them with one for each rank, a `Network`, or a torch module.
        samples: The inputs to try. By default, those of `steps`.
        profiles: TensorRT's optimization profiles. By default, one that spans the samples.
        keep_fp32: The nodes that stay in fp32 in every precision: by name, operator type or torch module, with or
            without shell wildcards. ``"auto"`` finds those that have to.
        sharding: How to split the graph over several ranks.
        reference: What computes the expected values, in place of the graph in float64.
        plugins: Those that the graph uses.
        builder: Settings of TensorRT's builder.
        steps: The order in which to run the samples. By default, each once.
        tolerances: By output, a tolerance that takes the place of the error budget.
        goldens: The folder of its goldens. Without one, `run` computes the expected values on the spot.
        engine: The path of a plan that was built elsewhere, to run in place of building one.
        outputs: For each step, outputs that were made elsewhere, to judge in place of running an engine.
        notes: Lines for the reports.
        against: The model that `source` was optimized, converted or sharded from. The expected values are its.
            For a quantized `source` it is the float model, and shows what quantizing cost.
        max_loss: The relative error against the float model above which a quantized case fails. By default 0.25 for
            one that came quantized, and none for one that trtconform quantizes.
        layers: Whether to judge the engine kernel by kernel too. None leaves it to the backend, as a case file does.
        shard: ``"tensor"`` or ``"context"``: on several ranks, shard this transformer in that way.
        placements: For a model that came sharded, how its inputs and outputs lie on the ranks. Samples are whole.
        save_model: A folder for the ONNX graphs that are built, one for each rank.
        lifecycle: True, or some `Stage`s, to take the engine through its life once it has passed.
        decode: For a language model with a KV cache, how many tokens to decode after each sample, which is a prompt.
        cache: By input, the output that it gets in the next step, for pairs that are not found by name or in the graph.
        export_verdicts: By sample, how the graph agrees with the module that it came from. The runner fills them in.

    Example:
        >>> case = Case("mlp", "mlp.onnx", [Sample("ones", {"x": np.ones((2, 32), np.float32)})])
        >>> trtconform.run(case, "fp16").passed
        True
    """

    name: str
    source: ModelSource | Network | Sequence[ModelSource] | torch.nn.Module
    samples: Sequence[Sample] = ()
    _: KW_ONLY
    profiles: Sequence[Profile] = ()
    keep_fp32: Sequence[str] = ()
    sharding: Sharding | None = None
    reference: Reference | None = None
    plugins: Sequence[Plugin] = ()
    builder: BuilderSettings = field(default_factory=BuilderSettings)
    steps: Sequence[Step] = ()
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    goldens: str | os.PathLike[str] | None = None
    engine: str | os.PathLike[str] | None = None
    outputs: Sequence[Precomputed] = ()
    notes: Sequence[str] = ()
    against: ModelSource | None = None
    layers: bool | None = False
    shard: str | None = None
    placements: Placements = field(default_factory=dict)
    save_model: str | os.PathLike[str] | None = None
    lifecycle: bool | Sequence[str] = False
    max_loss: float | None = None
    decode: int = 0
    cache: Mapping[str, str] = field(default_factory=dict)
    export_verdicts: Mapping[str, Verdict] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.steps and not self.samples:
            object.__setattr__(self, "samples", list(dict.fromkeys(step.sample for step in self.steps)))
        if isinstance(self.keep_fp32, str):
            object.__setattr__(self, "keep_fp32", (self.keep_fp32,))
        if self.shard not in (None, *STRATEGIES):
            raise InputError(f"shard is {self.shard!r}. Use {' or '.join(STRATEGIES)}.")
        if self.shard and self.sharding:
            raise InputError(f"case {self.name!r} has both shard and a sharding of its own, such as hints. Drop one.")
        if self.max_loss is not None and not (isinstance(self.max_loss, int | float) and self.max_loss >= 0):
            raise InputError(f"max_loss is {self.max_loss!r}. Give a relative error of 0 or more, such as 0.1.")
        names = [sample.name for sample in self.samples]
        if len(set(names)) != len(names):
            raise InputError(f"case {self.name!r} has samples with the same name: {names}. Give each its own.")
        if any(step.sample not in self.samples for step in self.steps):
            raise InputError(f"case {self.name!r} has a step whose sample is not among its samples. Add it there.")

    @classmethod
    def of(cls, source: Case | Network | ModelSource) -> Case:
        """A case as it is, or one without samples that is named after its graph or file."""
        if isinstance(source, Case):
            return source
        if isinstance(source, Network):
            return cls(source.name, source)
        return cls(Path(source).stem if isinstance(source, str | os.PathLike) else str(source.graph.name), source)

    def replace(self, **changes: Any) -> Case:
        """A case with other values of some fields. Unless `source` is among them, the graph is not read again."""
        case = dataclasses.replace(self, **changes)
        if "source" not in changes:
            kept = ("export", "graphs", "model", "digest")
            vars(case).update({name: vars(self)[name] for name in kept if name in vars(self)})
        return case

    def trial(self, **changes: Any) -> Case:
        """As `replace`, for a search: it is built and judged afresh, and leaves no files."""
        afresh: dict[str, Any] = {"goldens": None, "engine": None, "outputs": (), "save_model": None}
        return self.replace(**afresh | changes)

    @cached_property
    def export(self) -> Export:
        """For a source that is a torch module: its graph, with the axes dynamic that vary in samples or profiles."""
        from trtconform.graph.pytorch.export import Export

        assert is_module(self.source)
        return Export(
            self.source, [sample.inputs for sample in self.samples], self.profiles, decoding=bool(self.decode)
        )

    @cached_property
    def graphs(self) -> list[ir.Model]:
        """The model in onnx-ir, or that of each rank. External weights stay in their file."""
        if is_module(self.source):
            return [self.export.graph]
        if isinstance(self.source, Network):
            return [load_graph(self.source.model)]
        if isinstance(self.source, Sequence) and not isinstance(self.source, str):
            return [load_graph(source) for source in self.source]
        return [load_graph(self.source)]

    @property
    def graph(self) -> ir.Model:
        """The first of `graphs`."""
        return self.graphs[0]

    @cached_property
    def model(self) -> onnx.ModelProto:
        """`graph` as ONNX's message."""
        return to_proto(self.graph)

    @cached_property
    def digest(self) -> str:
        """A hash of what `graph` computes."""
        return fingerprint(self.graph)

    @cached_property
    def identity(self) -> uuid.UUID:
        """The same for the copies of this case that other processes get."""
        return uuid.uuid4()

    @property
    def ranks(self) -> int:
        """How many ranks its graphs are made for: 1, unless they came sharded."""
        return max(len(self.graphs), rank_count(self.graph))

    @cached_property
    def _unrolled(self) -> Case:
        own = self.rank_graphs(self.ranks)
        assert own is not None
        graph = unroll(own.graphs, own.placements)
        on_other_ranks = [f"{pattern}@rank*" for pattern in self.keep_fp32 if self.ranks > 1]
        tolerances = by_rank([self.tolerances] * self.ranks, graph)
        return self.replace(
            source=graph,
            keep_fp32=(*self.keep_fp32, *on_other_ranks),
            tolerances=tolerances,
            against=for_all_ranks(self._against.graph, graph) if self._against else None,
            placements={},
        )

    @property
    def came_sharded(self) -> bool:
        """Whether the source is the ranks' graphs, and not the model of one device."""
        return len(self.graphs) > 1 or bool(collectives(self.graph))

    @cached_property
    def _rank_graphs(self) -> dict[int, RankGraphs]:
        return {}

    def rank_graphs(self, ranks: int) -> RankGraphs | None:
        """Those that it came with, or that `shard` makes for so many ranks. None for any other case."""
        if ranks in self._rank_graphs:
            return self._rank_graphs[ranks]
        if self.came_sharded:
            if self.shard:
                raise InputError(f"case {self.name!r} is sharded already. Drop shard, or give the model of one device.")
            graphs = self.graphs * (self.ranks // len(self.graphs))
            single = self._against.graph if self._against else None
            made = RankGraphs(graphs, resolve(self.placements, graphs, single))
        elif self.placements:
            raise InputError(f"case {self.name!r} has placements, and no graph for each rank. Drop them.")
        elif self.shard and ranks > 1:
            from trtconform.parallel.transformer.sharding import shard_model

            if not self.samples:
                raise InputError(f"case {self.name!r} has no samples, and sharding it needs one. Give it some.")
            first = walk.name_of(walk.real_inputs(self.graph.graph)[0])
            largest = max(self.samples, key=lambda sample: np.size(sample.inputs.get(first, ())))
            made = shard_model(self.graph, self.shard, ranks, largest.inputs, uneven=bool(self.decode))
            made = dataclasses.replace(made, placements=resolve(made.placements, made.graphs, None))
        else:
            return None
        self._rank_graphs[ranks] = made
        return made

    @property
    def interface(self) -> ir.Model:
        """A graph that takes the samples as they are: whole, however they are placed on the ranks."""
        own = self.rank_graphs(self.ranks) if self.came_sharded else None
        if not (own and own.placements):
            return self.graph
        return (self._against or self._unrolled).graph

    def unrolled(self) -> Case:
        """For graphs that came sharded, one ordinary graph with the outputs of every rank. Otherwise this case."""
        return self._unrolled if self.came_sharded and not self.reference else self

    @property
    def original(self) -> Case | None:
        """The case of `against`, if the expected values are its."""
        return None if self.unquantized else self._against

    @cached_property
    def unquantized(self) -> Case | None:
        """The case of `against`, if this one is quantized and that is not. It has no part in judging an engine."""
        source = self._against
        return source if source and is_quantized(self.graph) and not is_quantized(source.graph) else None

    @cached_property
    def _against(self) -> Case | None:
        """The case of `against`, with the names of this case's inputs and outputs. Its notes say how they pair up."""
        if self.against is None:
            return None
        if self.reference:
            raise InputError(f"case {self.name!r} has both a reference and a model to be held against. Drop one.")
        source = load_graph(self.against)
        if collectives(source):
            raise InputError(f"case {self.name!r} is held against a model with collectives. Give that of one device.")
        graph, notes = align(source, self.graph)
        return Case(self.name, graph, notes=[f"{self.name}: {note}" for note in notes])

    def register_plugins(self) -> None:
        """Tell this process of the case's plugins."""
        catalog.register(*self.plugins)
        if isinstance(self.source, Network):
            catalog.register(self.source)

    def samples_on(self, ranks: int) -> list[Sample]:
        """The samples that can be split evenly over so many ranks. There is always at least one."""
        generated = {step.sample for step in self.steps if step.kind != GIVEN}
        lengths = {
            sample: [sample.inputs[name].shape[axis] for name, axis in self._even_axes(ranks, sample in generated)]
            for sample in self.samples
        }
        fitting = [sample for sample, own in lengths.items() if not any(length % ranks for length in own)]
        if not fitting:
            raise InputError(
                f"no sample of case {self.name!r} can be split evenly over {ranks} ranks: their lengths are "
                f"{sorted({length for own in lengths.values() for length in own})}. Use a multiple of {ranks}."
            )
        return fitting

    def split_axes(self, ranks: int) -> Mapping[str, int]:
        """By input, the axis whose length must be a multiple of the rank count."""
        own = self.sharding or self.rank_graphs(ranks)
        return own.split_axes if own else {}

    def _even_axes(self, ranks: int, generated: bool) -> list[tuple[str, int]]:
        """Few sharded graphs take parts of unlike lengths, so only the user's own samples are split so."""
        axes = list(self.split_axes(ranks).items())
        if generated and (own := self.rank_graphs(ranks)):
            for value in walk.real_inputs(self.graph.graph):
                placement = own.placements.get(walk.name_of(value))
                if isinstance(placement, Shard) and not placement.sizes:
                    axes.append((walk.name_of(value), placement.axis))
        return axes

    def steps_on(self, ranks: int = 1) -> list[Step]:
        """The steps whose samples can be split evenly over so many ranks."""
        if not self.samples:
            raise InputError(f"case {self.name!r} has no samples, so there is nothing to judge. Give it some.")
        fitting = self.samples_on(ranks)
        return [step for step in self.steps or map(Step, self.samples) if step.sample in fitting]

    def shape_profiles(self) -> Sequence[Profile]:
        """`profiles`, or else one that spans the samples; for a decoder, one for prefills and one for steps."""
        signature = Signature.of(self.interface)
        dynamic = [name for name, spec in signature.inputs.items() if spec.dynamic]
        if self.profiles or not dynamic or not self.samples:
            return self.profiles
        inputs = [signature.conform(sample.inputs) for sample in self.samples]
        by_sample = [{name: array.shape for name, array in arrays.items()} for arrays in inputs]
        if of_decoder := InputAxes(self.interface).spanning(by_sample):
            return of_decoder
        shapes = {name: np.array([arrays[name].shape for arrays in inputs]) for name in dynamic}
        return [{name: ShapeRange(seen.min(0), seen.max(0), seen.max(0)) for name, seen in shapes.items()}]

    def value_ranges(self) -> dict[str, ValueRange]:
        """For the small integer inputs, any of which TensorRT may take as a shape: the values that the samples span."""
        ranges = {}
        for name, spec in Signature.of(self.graph).inputs.items():
            if (
                spec.dtype.kind != "i"
                or spec.dynamic
                or math.prod(filter(None, spec.shape or ())) > _LONGEST_SHAPE_INPUT
            ):
                continue
            seen = [np.ravel(sample.inputs[name]) for sample in self.samples if name in sample.inputs]
            if len({values.shape for values in seen}) == 1:
                ranges[name] = (np.min(seen, 0).tolist(), seen[-1].tolist(), np.max(seen, 0).tolist())
        return ranges

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets a file by its path, and a graph without the weights that it can read itself."""

        def portable(source: Any) -> Any:
            if isinstance(source, list | tuple):
                return [portable(graph) for graph in source]
            return Portable(source) if isinstance(source, ir.Model) else source

        state = {entry.name: getattr(self, entry.name) for entry in dataclasses.fields(self)}
        return state | {"source": portable(self.source), "against": portable(self.against), "identity": self.identity}

    def __repr__(self) -> str:
        return f"Case({self.name!r})"
