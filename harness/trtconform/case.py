"""What to test, as plain data."""

from __future__ import annotations

import dataclasses
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import onnx
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.compare.tolerance import Tolerance
from trtconform.data.dataset import Dataset
from trtconform.errors import InputError
from trtconform.graph.fingerprint import fingerprint
from trtconform.graph.loading import ModelSource, load_graph
from trtconform.graph.packing import Portable
from trtconform.graph.pytorch import is_module
from trtconform.graph.saving import to_proto
from trtconform.graph.signature import Profile
from trtconform.model.precision import Precision
from trtconform.model.samples import Precomputed, Sample, Step
from trtconform.model.settings import BuilderSettings
from trtconform.model.summation import Summation
from trtconform.parallel.collectives import collectives, rank_count
from trtconform.parallel.placement import Placements
from trtconform.parallel.shard import Sharding
from trtconform.plugins import catalog
from trtconform.plugins.network import Network
from trtconform.plugins.plugin import Plugin

if TYPE_CHECKING:
    import torch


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
        samples: The inputs to try. By default, those of `steps`. A `Dataset`, or what that takes, becomes `dataset`.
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
        lifecycle: Some `Stage`s of an engine's life to take it through, or True for all that can be run.
        decode: For a language model with a KV cache, how many tokens to decode after each sample, which is a prompt.
        cache: By input, the output that it gets in the next step, for pairs that are not found by name or in the graph.
        dropped_outputs: The outputs of `against` that `source` lacks on purpose. Any other that it lacks is a failure.
        dataset: More samples than memory holds, which stream through the engine.
        metrics: What to score the dataset by: names such as ``"top1"``, or functions of a prediction and its label.
        postprocess: A function from the outputs to the prediction that the metrics take.
        max_drop: How much worse than the float model's a score may be; one limit, or one for each metric by name.
        calibration: The data on which to calibrate a quantized precision, as for `dataset`.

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
    dropped_outputs: Sequence[str] = ()
    dataset: Dataset | None = None
    metrics: Sequence[str | Callable[..., Any]] = ()
    postprocess: str | Callable[..., Any] | None = None
    max_drop: float | dict[str, float] | None = None
    calibration: Dataset | None = None

    def __post_init__(self) -> None:
        self._take_datasets()
        if self.steps and not self.samples:
            object.__setattr__(self, "samples", list(dict.fromkeys(step.sample for step in self.steps)))
        for name in ("keep_fp32", "dropped_outputs", "metrics"):
            if isinstance(getattr(self, name), str) or callable(getattr(self, name)):
                object.__setattr__(self, name, (getattr(self, name),))
        for name in ("goldens", "engine", "against", "save_model"):
            if isinstance(path := getattr(self, name), str) and not path:
                raise InputError(f"{name} is empty. Give a path, or leave it out.")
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

    def _take_datasets(self) -> None:
        samples: Any = self.samples
        if isinstance(samples, Dataset | str | os.PathLike) or callable(samples):
            if self.dataset is not None:
                raise InputError(f"case {self.name!r} has two datasets. Give one Dataset both sources.")
            object.__setattr__(self, "dataset", samples)
            object.__setattr__(self, "samples", ())
        for name in ("dataset", "calibration"):
            if not isinstance(source := getattr(self, name), Dataset | None):
                object.__setattr__(self, name, Dataset(source))

    @classmethod
    def of(cls, source: Case | Network | ModelSource) -> Case:
        """A case as it is, or one without samples that is named after its graph or file."""
        if isinstance(source, Case):
            return source
        if isinstance(source, Network):
            return cls(source.name, source)
        return cls(Path(source).stem if isinstance(source, str | os.PathLike) else str(source.graph.name), source)

    def replace(self, **changes: Any) -> Self:
        """A case with other values of some fields. Unless `source` is among them, the graph is not read again."""
        case = dataclasses.replace(self, **changes)
        if "source" not in changes:
            kept = ("graphs", "model", "digest")
            vars(case).update({name: vars(self)[name] for name in kept if name in vars(self)})
        return case

    @cached_property
    def graphs(self) -> list[ir.Model]:
        """The model in onnx-ir, or that of each rank. External weights stay in their file."""
        if is_module(self.source):
            raise InputError(f"case {self.name!r} is a torch module, and has no graph until a run exports it.")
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

    @property
    def came_sharded(self) -> bool:
        """Whether the source is the ranks' graphs, and not the model of one device."""
        return len(self.graphs) > 1 or bool(collectives(self.graph))

    @property
    def is_mixed(self) -> bool:
        """Whether each layer may compute in fp32 in place of the precision: no graph of ours has fixed its type."""
        return bool(self.builder.weakly_typed or self.engine or self.outputs)

    @property
    def all_steps(self) -> list[Step]:
        """`steps`, or else each sample once."""
        return list(self.steps or map(Step, self.samples))

    def register_plugins(self) -> None:
        """Tell this process of the case's plugins."""
        catalog.register(*self.plugins)
        if isinstance(self.source, Network):
            catalog.register(self.source)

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
