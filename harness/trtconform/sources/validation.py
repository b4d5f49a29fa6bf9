"""Settling what a user has left open: the sizes and values of generated inputs. Inputs that do not run are refused."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

from trtconform._util import progress, resources
from trtconform.data.functions import names_function
from trtconform.errors import InputError
from trtconform.graph.modelopt import blackwell_format
from trtconform.model.samples import Step
from trtconform.prepare.refusals import refuse_unusable
from trtconform.prepare.sharding import interface
from trtconform.sources.loaded_model import LoadedModel
from trtconform.sources.moving import moved
from trtconform.sources.size_search import SizeSearch
from trtconform.sources.spec import CaseSpec
from trtconform.sources.tokens import Range
from trtconform.sources.trials import Trials
from trtconform.sources.usual_sizes import usual_ranges
from trtconform.sources.usual_values import usual_values

_COUNTS_OF_AXES = (4, 3, 1, 5)
"""For an input whose shape is not declared, if it does not run with the usual two."""


def validate_model(spec: CaseSpec) -> LoadedModel:
    """The result's spec has a range for every axis, and skips the optional samples that the model cannot run."""
    progress.report(f"reading {spec.model}")
    loaded = LoadedModel(spec)
    refuse_unusable(loaded.case())
    if blackwell_format(loaded.files.graph):  # it is only built
        return loaded
    if spec.profiles or spec.tokens:
        _refuse_too_large(loaded)
    progress.report(f"trying the samples of {spec.title}")
    chooser = _Chooser(loaded)
    for candidate in chooser.candidates():
        problem, refused = chooser.trials.of(candidate)
        if problem is None:
            return _without(candidate, refused, chooser.trials)
        chooser.problems.append(problem)
    raise InputError(chooser.problems[0])


def _refuse_too_large(loaded: LoadedModel) -> None:
    """The user has asked for these shapes, so they are not left out."""
    if loaded.too_large:
        name, size = max(loaded.too_large.items(), key=lambda entry: entry[1])
        skips = " ".join(f"--skip {name}" for name in loaded.too_large)
        raise InputError(
            f"judging the sample {name!r} of {loaded.spec.title} needs {size / 2**30:,.1f} GiB of memory, and there "
            f"are {resources.memory() / 2**30:,.1f}. Use smaller shapes, or leave samples out with {skips} (in a case "
            "file, with skip)."
        )


class _Chooser:
    """Proposes sizes and values, the most realistic first."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self.trials = Trials(loaded)
        self.problems: list[str] = []
        """Of the candidates so far, the most telling first."""

    def candidates(self) -> Iterator[LoadedModel]:
        """Goldens may be of the first release's sizes and values, so for them those stand if the model runs them."""
        loaded = self._loaded
        if not loaded.ranges:
            yield loaded
            return
        model = interface(loaded.files)
        values = [each for each in usual_values(model, loaded.axes) if each.name not in loaded.spec.inputs]
        recipes = {each.name: each.recipe for each in values}
        if loaded.spec.goldens:
            yield from _released(loaded.choosing(matched=recipes))
            self.problems.clear()
        loaded = loaded.replace(inputs={**loaded.spec.inputs, **recipes})
        loaded = loaded.choosing(notes=tuple(each.note for each in values if each.note))
        for step in loaded.steps[:1]:
            _ = step.sample.inputs  # refuses an input that cannot be made up, before the slow steps
        if loaded.axes.growth:
            yield from _released(loaded)
        yield from self._found(loaded)
        for count in _COUNTS_OF_AXES if loaded.axes.assumed else ():
            yield from self._found(loaded.choosing(count_of_axes=count), is_first=False)
        if not (loaded.axes.growth or loaded.spec.goldens) and (recipes or _free_axes(loaded)):
            yield from _released(self._loaded)  # a name may have misled

    def _found(self, loaded: LoadedModel, *, is_first: bool = True) -> Iterator[LoadedModel]:
        """With the usual sizes, and then with the nearest that a search finds."""
        free = _free_axes(loaded)
        if not free:
            yield from _released(loaded)
            return
        defaults = usual_ranges(interface(loaded.files), loaded.axes)
        usual = loaded.ranges if loaded.axes.growth else [defaults | own for own in _given(loaded)]
        yield _with_ranges(loaded, usual)
        progress.report(f"looking for sizes that {loaded.spec.title} runs")
        found = []
        for ranges, given in zip(usual, _given(loaded), strict=True):
            search = SizeSearch(ranges, ranges.keys() - given.keys(), functools.partial(self.trials.at, loaded))
            if (own := search.ranges()) is None:
                if is_first and "cannot run" in str(search.problem):
                    self.problems.insert(0, f"no sizes were found for {', '.join(map(repr, free))}: {search.problem}")
                return
            found.append(own)
        if changed := [axis for axis in free if any(a[axis] != b[axis] for a, b in zip(usual, found, strict=True))]:
            names = ", ".join(map(repr, changed))
            note = f"it does not run the usual sizes of {names}, so others were found. Give yours with --shape."
            yield _with_ranges(loaded, found).choosing(notes=(*loaded.choices.notes, note))


def _given(loaded: LoadedModel) -> list[dict[str, Range]]:
    """By profile, the ranges that the user has given."""
    return [loaded.axes.ranges(each) for each in loaded.spec.profiles or [{}]]


def _has_own_ranges(loaded: LoadedModel) -> bool:
    """Those of a torch module go by input, not by axis."""
    return bool(loaded.spec.tokens) or not any(loaded.ranges) or names_function(loaded.spec.model)


def _free_axes(loaded: LoadedModel) -> list[str]:
    """Those that have no range in some profile."""
    if _has_own_ranges(loaded):
        return []
    return [axis for axis in loaded.axes.names if any(axis not in given for given in _given(loaded))]


def _released(loaded: LoadedModel) -> Iterator[LoadedModel]:
    """With each of the first release's guesses for the axes that have no range."""
    if _has_own_ranges(loaded):
        yield loaded
        return
    seen = []
    for profiles in zip(*map(loaded.axes.guesses, _given(loaded)), strict=True):
        if profiles not in seen:
            seen.append(profiles)
            yield _with_ranges(loaded, profiles)


def _with_ranges(loaded: LoadedModel, profiles: Sequence[Mapping[str, Range]]) -> LoadedModel:
    return loaded.replace(profiles=tuple({name: list(span) for name, span in each.items()} for each in profiles))


def _without(candidate: LoadedModel, refused: Sequence[Step], trials: Trials) -> LoadedModel:
    """The candidate with the samples that the model does not run at other sizes, or else left out."""
    if not refused:
        return candidate
    elsewhere = {}
    skipped = []
    for step in refused:
        ranges = candidate.ranges[step.profile]
        sweep = candidate.axes.sweep(ranges)
        sizes = None
        if step.kind in sweep and not candidate.axes.growth:
            sizes = moved(step.kind, sweep[step.kind], ranges, lambda sizes: not trials.at(candidate, sizes).problem)
        if sizes is None or sizes in sweep.values():
            skipped.append(step.kind)
        else:
            elsewhere[step.profile, step.kind] = sizes
    spec = dataclasses.replace(candidate.spec, skip=(*candidate.spec.skip, *dict.fromkeys(skipped)))
    return LoadedModel(spec, candidate.files, dataclasses.replace(candidate.choices, moved=elsewhere))
