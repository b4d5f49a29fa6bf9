"""From a case file's data to cases, and the order in which to run their samples."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtconform._util import resources
from trtconform._util.toml import suggestion
from trtconform.backends.plugin_loading import load_plugin
from trtconform.case import Case, Sample
from trtconform.errors import InputError
from trtconform.graph import fp32_regions
from trtconform.graph.footprint import least_bytes
from trtconform.graph.loading import load_graph
from trtconform.graph.retype import own_precision
from trtconform.graph.signature import Profile, Shape, Signature
from trtconform.graph.widen import upcast
from trtconform.parallel.collectives import rank_count
from trtconform.parallel.unrolling import unroll
from trtconform.precision import Precision
from trtconform.sources import arrays
from trtconform.sources.axes import Axes
from trtconform.sources.generating import Generator
from trtconform.sources.hints import Hints
from trtconform.sources.spec import CaseSpec
from trtconform.sources.tokens import Range

GIVEN = "given"


class Step(NamedTuple):
    sample: Sample
    profile: int = 0
    rows: int = 0
    """If not 0, the sample has so many equal batch rows."""
    kind: str = GIVEN
    """Or its name in the sweep."""


class LoadedModel:
    """Making one checks all that can be checked without running the model."""

    def __init__(self, spec: CaseSpec, graphs: list[ir.Model] | None = None) -> None:
        self.spec = spec
        for source in spec.plugins:
            load_plugin(source, spec.folder)
        self.graphs = graphs or _graphs(spec)
        """One for each rank if they are sharded already."""
        model = self.graphs[0]
        self.signature, self.sharded = Signature.of(model), len(self.graphs) > 1
        fp32_regions.marked_nodes(model.graph, spec.keep_fp32)
        for name in spec.tolerances.keys() - self.signature.outputs.keys():
            raise InputError(
                f"[tolerances.{name}]: there is no such output. {suggestion(name, self.signature.outputs)}"
            )
        self.ranks = (len(self.graphs),) if self.sharded else spec.ranks or (1,)
        self.hints = Hints(spec.path(spec.hints), model) if spec.hints and not self.sharded else None
        if max(self.ranks) > 1 and not (self.hints or self.sharded):
            raise InputError(
                f"{spec.model} has no collectives, so {max(self.ranks)} ranks need a hints file of Polygraphy's. "
                "Give it with --hints or, in a case file, with hints."
            )
        self.own_precision = own_precision(model)
        self._generator = Generator(model, spec.inputs)
        self.ranges = self._ranges()
        self.steps = [*self._given(), *self._sweep()]
        if not self.steps:
            raise InputError("skip leaves no sample to check. Remove some of it.")
        self._cases: dict[tuple[bool, int | None], Case] = {}

    @functools.cached_property
    def axes(self) -> Axes:
        return Axes(self.graphs[0])

    def notes(self, precision: Precision) -> list[str]:
        notes = self.spec.tokens.limits()[2] if self.spec.tokens else []
        if self.own_precision not in (Precision.FP32, precision):
            notes.append(
                f"{self.spec.title} is in {self.own_precision}; for other precisions it is widened and retyped"
            )
        if self.sharded:
            notes.append(f"{self.spec.title} came sharded, so it is held against itself and not the unsharded model")
        return notes + [f"{self.spec.title}: the sample {name!r} is left out" for name in self.spec.skip]

    def _ranges(self) -> list[dict[str, Range]]:
        """By profile. With samples of the user's own and no profile, there are none and nothing is generated."""
        spec = self.spec
        if spec.tokens:
            return self.axes.from_budget(spec.tokens)
        if spec.samples and not spec.profiles:
            return []
        return [next(self.axes.guesses(self.axes.ranges(each))) for each in spec.profiles or [{}]]

    def _require_memory(self, shapes: Mapping[str, Shape]) -> None:
        subject = f"judging {self.spec.title} at the shapes {', '.join(str(list(each)) for each in shapes.values())}"
        resources.require_memory(len(self.graphs) * least_bytes(self.graphs[0], shapes), subject, "Use smaller shapes.")

    def _given(self) -> Iterator[Step]:
        signature = dataclasses.replace(self.signature, profiles=self._profiles())
        for each in arrays.read(self.spec, self.spec.samples, list(signature.inputs), "input"):
            try:
                if each.values.keys() == signature.inputs.keys():
                    self._require_memory({name: array.shape for name, array in each.values.items()})
                signature.profile_for(conformed := signature.conform(each.values))
            except InputError as error:
                raise InputError(f"{each.name}: {error}") from None
            title = each.name if each.name == GIVEN else f"{GIVEN}-{each.name}"
            yield Step(Sample(title, conformed, needs_golden=self.spec.goldens))

    def _sweep(self) -> Iterator[Step]:
        for profile, ranges in enumerate(self.ranges):
            steps = {}
            for name, sizes in self.axes.sweep(ranges).items():
                shapes = self.axes.shapes(sizes)
                axes = self.axes.row_axes() if name == "equal-rows" else {}
                rows = {shapes[each][axis] for each, axis in axes.items()}
                if name in self.spec.skip or (name == "equal-rows" and (len(rows) != 1 or max(rows) < 2)):
                    continue
                if name == "largest":
                    self._require_memory(shapes)
                title = (
                    f"profile{profile + 1}-{name}" if len(self.ranges) > 1 else name if ranges or axes else "generated"
                )
                sample = Sample(title, functools.partial(self._generate, shapes, axes), needs_golden=self.spec.goldens)
                steps[name] = Step(sample, profile, max(rows, default=0), name)
            yield from steps.values()
            if "largest" in steps and len(steps) > 1:  # a context must come back from smaller shapes
                yield steps["largest"]

    def _generate(self, shapes: Mapping[str, Shape], equal_along: Mapping[str, int]) -> dict[str, np.ndarray]:
        inputs = self._generator.inputs(shapes)
        return inputs | {name: inputs[name].take([0] * shapes[name][axis], axis) for name, axis in equal_along.items()}

    def _profiles(self) -> list[Profile]:
        return [profile for ranges in self.ranges if (profile := self.axes.profile(ranges))]

    def case(self, precision: Precision, rank: int | None = None) -> Case:
        """The case to judge by or, given a `rank`, the one to build there."""
        key = (self.own_precision not in (Precision.FP32, precision), rank if self.sharded else None)
        if key not in self._cases:
            graphs, keep = [*map(upcast, self.graphs)] if key[0] else self.graphs, self.spec.keep_fp32
            whole = self.sharded and rank is None
            self._cases[key] = Case(
                self.spec.title,
                unroll(graphs) if whole else graphs[key[1] or 0],
                list(dict.fromkeys(step.sample for step in self.steps)),
                profiles=self._profiles(),
                keep_fp32=(*keep, *(f"{pattern}@rank*" for pattern in keep if whole)),
                sharding=self.hints,
                builder=self.spec.builder,
            )
        return self._cases[key]

    def steps_on(self, ranks: int) -> list[Step]:
        """Those that can be split evenly over so many ranks."""
        fitting = self.case(self.own_precision, 0).samples_on(ranks)
        return [step for step in self.steps if step.sample in fitting]

    def typical(self, ranks: int) -> Step:
        """The one to time: at the optimal shape, or else the first."""
        steps = self.steps_on(ranks)
        return next((each for each in steps if each.kind == "optimal"), steps[0])


def _graphs(spec: CaseSpec) -> list[ir.Model]:
    first = load_graph(spec.path(spec.model.replace("{rank}", "0")))
    count = rank_count(first)
    if count > 1 and spec.ranks not in ((), (count,)):
        raise InputError(
            f"{spec.model} is sharded for {count} ranks, not {', '.join(map(str, spec.ranks))}. Use {count}."
        )
    if "{rank}" not in spec.model:
        return [first] * count
    return [first, *(load_graph(spec.path(spec.model.replace("{rank}", str(rank)))) for rank in range(1, count))]
