"""A graph as a list of patterns and named choices, from which it can be made again, and made simpler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from trtconform import seeded
from trtconform.case import Case
from trtconform.errors import InputError
from trtconform.model.precision import Precision
from trtconform.parallel.collectives import Collective
from trtconform.tools.fuzz.patterns import PATTERNS, QUANTIZED_PATTERNS
from trtconform.tools.fuzz.patterns.base import Context
from trtconform.tools.fuzz.sampled_graph import InvalidGraph, SampledGraph, Value, product

Choices = tuple[tuple[str, Any], ...]
"""The choices that are not the plainest option."""
_LENGTHS = (1, 1, 1, 2, 2, 2, 3, 4)
"""Mostly short: a later pattern can hide a fault, and a short graph is quick to try and to cut down."""
_PLAINNESS = (2, 6, 6)
"""Some graphs have nearly every feature. Most have few, as one can switch off the fusion that another breaks."""
_ALWAYS_VARIED = ("kind", "differing", "function", "layout", "batch_axis", "block_width")
"""Choices with these names are drawn evenly, as none of their options is more special than another."""
_ON_RANKS_ONE_IN = 12
_BLOCK_ONE_IN = 5
"""So many graphs are a slice of a real architecture, by itself."""
_MOST_FUSED = ("attention",) * 8 + ("convolution", "products") * 2
"""These come more often, as they have the most choices and the most fusions."""
_QUANTIZED = (*QUANTIZED_PATTERNS, "quantized_products")


@dataclass(frozen=True)
class Step:
    """One pattern of a recipe, with its choices."""

    pattern: str
    choices: Choices = ()

    def __str__(self) -> str:
        return f"{self.pattern}({_listed(self.choices)})"


@dataclass(frozen=True)
class Recipe:
    """All that is needed to make a generated graph again."""

    steps: tuple[Step, ...]
    shared: Choices = ()
    precision: Precision = Precision.FP32
    ranks: int = 1

    def __str__(self) -> str:
        text = ", then ".join(map(str, self.steps))
        if self.shared:
            text += f" with {_listed(self.shared)}"
        text += f", in {self.precision}"
        if self.ranks > 1:
            text += f" on {self.ranks} ranks"
        return text


def _listed(choices: Choices) -> str:
    return ", ".join(f"{name}={value}" for name, value in choices)


class _Picker:
    """Takes the given choice, or draws one if it has a seed, or takes the plainest."""

    def __init__(self, given: Choices, seed: str | None, plain: int = 0) -> None:
        """In `plain` of ten draws, a feature is left at its plainest."""
        self._given = dict(given)
        self._seed = seed
        self._plain = plain
        self._made: dict[str, Any] = {}

    def __call__(self, name: str, *options: Any) -> Any:
        if self._seed is not None and name not in self._given:
            plain = not name.endswith(_ALWAYS_VARIED) and _draw(f"{self._seed}/{name}/plain", 10) < self._plain
            self._given[name] = options[0 if plain else _draw(f"{self._seed}/{name}", len(options))]
        if (chosen := self._given.get(name, options[0])) == options[0] or chosen not in options:
            return options[0]
        return self._made.setdefault(name, chosen)

    @property
    def made(self) -> Choices:
        return tuple(sorted(self._made.items()))


def _draw(seed: str, below: int) -> int:
    return int(seeded.integers(seed, (1,), below)[0])


def realize(recipe: Recipe, name: str = "hunt", *, seed: str | None = None) -> tuple[Recipe, Case]:
    """The recipe with just the choices that took effect, and its case. With `seed`, the open ones are drawn."""
    plain = _PLAINNESS[_draw(f"{seed}/plainness", len(_PLAINNESS))]
    g = SampledGraph()
    shared = _Picker(recipe.shared, seed and f"{seed}/shared", plain)
    x: Value | None = None
    if recipe.ranks > 1:  # every rank is given the whole input, and takes rows of its own
        c = Context(g, shared, shared, recipe.ranks)
        x = g.input(product(c.batch(), recipe.ranks), c.length(), c.width())
        x = g.exchange(x, Collective("reduce_scatter", recipe.ranks, "max"))
    steps = []
    results = []
    for at, step in enumerate(recipe.steps):
        pick = _Picker(step.choices, seed and f"{seed}/{at}", plain)
        pattern = PATTERNS.get(step.pattern) or QUANTIZED_PATTERNS[step.pattern]
        results.append(x := pattern(Context(g, pick, shared, recipe.ranks), x))
        steps.append(Step(step.pattern, pick.made))
    if len(results) == 1 or shared("returns", "the last", "the last", "every piece") == "the last":
        results = results[-1:]
    return Recipe(tuple(steps), shared.made, recipe.precision, recipe.ranks), g.case(name, *results)


def generate(seed: int, trial: int, precisions: Sequence[Precision], ranks: Sequence[int]) -> Recipe:
    """The same on every machine."""
    several = [each for each in ranks if each > 1]
    alone = 1 in ranks and (not several or _draw(f"{seed}/{trial}/alone", _ON_RANKS_ONE_IN) > 0)
    kinds = [*(each for each in PATTERNS if each not in ("collective", "block")), *_MOST_FUSED]
    weighted = [*precisions, *(each for each in precisions if each.dtype.itemsize == 2)]  # these have more fusions
    for attempt in count():
        own = f"{seed}/{trial}/{attempt}"
        size = 1 if alone else several[_draw(f"{own}/ranks", len(several))]
        names = [
            kinds[_draw(f"{own}/piece{at}", len(kinds))]
            for at in range(_LENGTHS[_draw(f"{own}/pieces", len(_LENGTHS))])
        ]
        if _draw(f"{own}/block", _BLOCK_ONE_IN) == 0:
            names = ["block"]
        if size > 1:
            names.insert(_draw(f"{own}/collective", len(names) + 1), "collective")
        precision = weighted[_draw(f"{own}/precision", len(weighted))]
        shared: Choices = ()
        if precision.quantized:  # one piece is quantized, and the others compute in fp16 around it
            names[_draw(f"{own}/quantized", len(names))] = _QUANTIZED[_draw(f"{own}/quantized piece", len(_QUANTIZED))]
            shared = (("format", str(precision)),)
        if size > 1 and "collective" not in names:
            continue
        try:
            return realize(Recipe(tuple(map(Step, names)), shared, precision.compute, size), seed=own)[0]
        except InvalidGraph:
            continue
    raise AssertionError


def compose(name: str, *steps: tuple[str, Mapping[str, Any]], **shared: Any) -> Case:
    """The case of these patterns, each with its choices."""
    asked = Recipe(
        tuple(Step(pattern, tuple(sorted(own.items()))) for pattern, own in steps), tuple(sorted(shared.items()))
    )
    made, case = realize(asked, name)
    if made != asked:
        raise InputError(f"{name}: of {asked}, only {made} takes effect. Leave out the other choices.")
    return case
