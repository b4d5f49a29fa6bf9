"""From a case file's data to cases, and the order in which to run their samples."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trtconform._util import resources, tensors
from trtconform.backends.plugin_loading import load_plugin
from trtconform.case import Case
from trtconform.data import arrays
from trtconform.errors import InputError
from trtconform.graph import fp32_regions, walk
from trtconform.graph.quantized import is_quantized
from trtconform.graph.retype import own_precision
from trtconform.graph.signature import Profile, Shape, Signature
from trtconform.model.samples import GIVEN, ExtraSample, Precomputed, Sample, Step
from trtconform.prepare.datasets import first_samples
from trtconform.prepare.prompts import decoding_steps
from trtconform.prepare.sharding import interface, steps_on
from trtconform.sources import memory
from trtconform.sources.axes import Axes
from trtconform.sources.choices import Choices
from trtconform.sources.generating import Generator
from trtconform.sources.hints import Hints
from trtconform.sources.model_files import model_files
from trtconform.sources.spec import CaseSpec
from trtconform.sources.tokens import Range


class LoadedModel:
    """A case file with its model read. Making one checks all that can be checked without running the model."""

    def __init__(self, spec: CaseSpec, files: Case | None = None, choices: Choices | None = None) -> None:
        self.spec = spec
        self.choices = choices or Choices()
        for source in spec.plugins:
            load_plugin(source, spec.folder)
        self.files = files or model_files(spec)
        """A case of just the graphs, and of how they relate."""
        model = interface(self.files)
        self.signature = Signature.of(model)
        self.sharded = self.files.ranks > 1
        fp32_regions.marked_nodes(self.files.graph.graph, spec.keep_fp32)
        self.hints = Hints(spec.path(spec.hints), model) if spec.hints else None
        self.ranks = self._ranks()
        self.own_precision = own_precision(self.files.graph)
        self.generator = Generator(model, spec.inputs)
        self.ranges = self._ranges()
        if spec.inputs and not self.ranges:
            raise InputError(
                "[inputs] says how to generate inputs, and none are generated. Give a profile, or drop it."
            )
        self.too_large: dict[str, int] = {}
        """By name, the bytes that a generated sample would need which is left out for that."""
        self.steps = [*map(Step, self.files.samples), *self._given(), *self._of_the_dataset(), *self._sweep()]
        self._profiles_in_all: Sequence[Profile] = self._profiles()
        if spec.decode:
            self.steps, self._profiles_in_all = decoding_steps(
                self.files, self.steps, self._profiles_in_all, needs_golden=spec.goldens
            )
        if not self.steps:
            raise InputError("skip leaves no sample to check. Remove some of it.")
        self._cases: dict[tuple[bool, bool], Case] = {}

    @functools.cached_property
    def axes(self) -> Axes:
        return Axes(interface(self.files), self.spec.profiles, self.choices.count_of_axes)

    def replace(self, **changes: Any) -> "LoadedModel":
        """The same model with other values of some keys of its spec."""
        return LoadedModel(dataclasses.replace(self.spec, **changes), self.files, self.choices)

    def choosing(self, **changes: Any) -> "LoadedModel":
        """The same model with other `Choices`."""
        return LoadedModel(self.spec, self.files, dataclasses.replace(self.choices, **changes))

    def _ranks(self) -> tuple[int, ...]:
        spec = self.spec
        if self.sharded and (self.hints or spec.shard):
            raise InputError(f"{spec.model} is sharded already. Drop shard and hints, or give the model of one device.")
        if self.sharded:
            return (self.files.ranks,)
        if not (self.hints or spec.shard):
            if max(spec.ranks, default=1) > 1:
                raise InputError(
                    f"{spec.model} has no collectives, so it has to be sharded for {max(spec.ranks)} ranks. Give "
                    "--shard tensor or context for a transformer, or a hints file of Polygraphy's with --hints."
                )
            return (1,)
        if spec.ranks == (1,):
            raise InputError(f"sharding by {spec.shard or 'hints'} needs several ranks. Give 2 or more.")
        return spec.ranks or (self.hints.ranks if self.hints else 2,)

    def _notes(self) -> list[str]:
        notes = [*self.files.notes, *(self.spec.tokens.limits()[2] if self.spec.tokens else [])]
        notes += [f"{self.spec.title}: {note}" for note in self.choices.notes]
        if is_quantized(self.files.graph) and not self.spec.against:
            notes.append(f"{self.spec.title} came quantized; with its float model as --against, you see the cost")
        if not (self.ranges or self.spec.outputs or self.spec.decode) and (fixed := self._fixed_axes()):
            sizes = ", ".join(f"{axis} is {size}" for axis, size in fixed.items())
            notes.append(
                f"{self.spec.title}: the engine is not dynamic where its samples do not vary ({sizes}). "
                "Give a range with --shape or [[profiles]]."
            )
        for name, size in self.too_large.items():
            notes.append(f"{self.spec.title}: the sample {name!r} is left out: it would need {size / 2**30:,.1f} GiB")
        return notes + [f"{self.spec.title}: the sample {name!r} is left out" for name in self.spec.skip]

    def _fixed_axes(self) -> dict[str, int]:
        """The dynamic axes that have one size in all samples. Faults of dynamic shapes cannot show along them."""
        fixed = {}
        for value in walk.real_inputs(interface(self.files).graph):
            name = walk.name_of(value)
            for axis, title in enumerate(walk.axis_names(value)):
                sizes = {step.sample.inputs[name].shape[axis] for step in self.steps}
                if (self.signature.inputs[name].shape or ())[axis] is None and len(sizes) == 1:
                    fixed[title or f"axis {axis} of {name!r}"] = sizes.pop()
        return fixed

    def _ranges(self) -> list[dict[str, Range]]:
        """By profile. With samples of the user's own and no profile, there are none and nothing is generated."""
        spec = self.spec
        if spec.tokens:
            return self.axes.from_budget(spec.tokens)
        if (spec.samples or self.files.samples or spec.decode) and not spec.profiles:
            return []
        return [next(self.axes.guesses(self.axes.ranges(each))) for each in spec.profiles or [{}]]

    def _memory(self, shapes: Mapping[str, Shape]) -> int:
        return self.files.ranks * memory.needed(interface(self.files), shapes, builds=not self.spec.outputs)

    def _require_memory(self, shapes: Mapping[str, Shape]) -> None:
        subject = f"judging {self.spec.title} at the shapes {', '.join(str(list(each)) for each in shapes.values())}"
        resources.require_memory(self._memory(shapes), subject, "Use smaller shapes.")

    def _given(self) -> Iterator[Step]:
        signature = dataclasses.replace(self.signature, profiles=self._profiles())
        for each in arrays.read(self.spec.files(), signature.inputs, "input"):
            title = each.name if each.name == GIVEN else f"{GIVEN}-{each.name}"
            if self.spec.decode and each.values.keys() != signature.inputs.keys():  # a prompt
                yield Step(Sample(title, each.values, needs_golden=self.spec.goldens))
                continue
            try:
                if each.values.keys() == signature.inputs.keys():
                    self._require_memory(tensors.shapes(each.values))
                signature.profile_for(conformed := signature.conform(each.values))
            except InputError as error:
                raise InputError(f"{each.name}: {error}") from None
            yield Step(Sample(title, conformed, needs_golden=self.spec.goldens))

    def _of_the_dataset(self) -> Iterator[Step]:
        spec = self.spec
        if dataset := spec.dataset():
            case = self.files.replace(profiles=self._profiles(), decode=spec.decode)
            streams = self.ranks == (1,) and not (spec.decode or spec.outputs)
            yield from map(Step, first_samples(case, dataset, streams=streams))

    def _sweep(self) -> Iterator[Step]:
        extra = {"wide", "tall", "matched", *(name for _, name in self.choices.moved)}
        for profile, ranges in enumerate(self.ranges):
            steps = {}
            sweep = self.axes.sweep(ranges)
            sweep |= {name: sizes for (own, name), sizes in self.choices.moved.items() if own == profile}
            sweep |= {"matched": sweep["largest"]} if self.choices.matched else {}
            all_fit = self._memory(self.axes.shapes(sweep["largest"])) <= resources.memory()
            if not all_fit:
                self._require_memory(self.axes.shapes({axis: low for axis, (low, _, _) in ranges.items()}))
            for name, sizes in sweep.items():
                shapes = self.axes.shapes(sizes)
                axes = self.axes.row_axes() if name == "equal-rows" else {}
                rows = {shapes[each][axis] for each, axis in axes.items()}
                if name in self.spec.skip or (name == "equal-rows" and (len(rows) != 1 or max(rows) < 2)):
                    continue
                title = name if ranges or axes or name in extra else "generated"
                title = f"profile{profile + 1}-{name}" if len(self.ranges) > 1 else title
                if not all_fit and self._memory(shapes) > resources.memory():
                    self.too_large[name] = self._memory(shapes)
                    continue
                make = functools.partial(self._generate, shapes, axes, name)
                # The oldest goldens of a decoder are of other samples.
                sample = Sample(title, make, needs_golden=self.spec.goldens and not self.axes.growth)
                steps[name] = Step(
                    ExtraSample(title, make) if name in extra else sample, profile, max(rows, default=0), name
                )
            yield from steps.values()
            if "largest" in steps and len(steps) > 1:  # a context must come back from smaller shapes
                yield steps["largest"]

    def _generate(
        self, shapes: Mapping[str, Shape], equal_along: Mapping[str, int], kind: str
    ) -> dict[str, np.ndarray]:
        generator = self.generator
        if kind == "matched":
            generator = Generator(interface(self.files), {**self.spec.inputs, **self.choices.matched})
        inputs = generator.inputs(shapes, kind)
        return inputs | {name: inputs[name].take([0] * shapes[name][axis], axis) for name, axis in equal_along.items()}

    def _profiles(self) -> list[Profile]:
        return [profile for ranges in self.ranges if (profile := self.axes.profile(ranges))]

    @functools.cached_property
    def outputs(self) -> list[Precomputed]:
        """Those that were made elsewhere, a set for each step; none if the spec names none."""
        spec = self.spec
        if not spec.outputs:
            return []
        if not spec.samples:
            raise InputError("outputs made elsewhere need the inputs that made them. Give those with --inputs.")
        if self.ranges or spec.engine or self.ranks != (1,):
            raise InputError("outputs made elsewhere need no engine. Drop --shape, --engine, --ranks and --shard.")
        names = list(self.signature.outputs)
        sets = arrays.read(map(spec.named, spec.outputs), self.signature.outputs, "output")
        if len(sets) != len(self.steps):
            raise InputError(f"there are {len(self.steps)} sets of inputs and {len(sets)} of outputs. Give as many.")
        for found in sets:
            if found.values.keys() != set(names):
                raise InputError(
                    f"{found.name}: the outputs given are {sorted(found.values)}, and the model's {sorted(names)}."
                )
        return [Precomputed(found.values, found.relative_error) for found in sets]

    def case(self, ranks: int = 1, *, own_goldens: bool = False) -> Case:
        """The case to run on so many ranks. With `own_goldens` it names those beside its file, if it has any."""
        spec = self.spec
        cache = spec.builder.calibration_cache
        lifecycle = spec.lifecycle and (ranks == 1 or 1 not in self.ranks)
        if (lifecycle, own_goldens) not in self._cases:
            self._cases[lifecycle, own_goldens] = self.files.replace(
                steps=self.steps,
                samples=(),
                profiles=self._profiles_in_all,
                keep_fp32=spec.keep_fp32,
                sharding=self.hints,
                builder=dataclasses.replace(spec.builder, calibration_cache=cache and str(spec.path(cache))),
                tolerances=spec.tolerances,
                goldens=spec.folder / "golden" if own_goldens and spec.goldens else None,
                engine=spec.engine and spec.path(spec.engine),
                outputs=self.outputs,
                shard=spec.shard,
                save_model=spec.save_model and spec.path(spec.save_model),
                notes=self._notes(),
                layers=spec.layers,
                lifecycle=lifecycle,
                max_loss=spec.max_loss,
                dataset=spec.dataset(),
                metrics=[spec.function(metric) for metric in spec.metrics],
                postprocess=spec.postprocess and spec.function(spec.postprocess),
                max_drop=spec.max_drop,
                calibration=spec.calibration_data(),
            )
        return self._cases[lifecycle, own_goldens]

    def typical(self, ranks: int) -> Step:
        """The one to time: at the optimal shape, or else the first."""
        steps = steps_on(self.case(ranks), ranks)
        return next((each for each in steps if each.kind == "optimal"), steps[0])
