"""Making a failing recipe as plain as it can be, and finding a control for it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from trtconform._util.shrinking import shrink
from trtconform.model.precision import Precision
from trtconform.tools.fuzz.recipes import Choices, Recipe, Step, realize
from trtconform.tools.fuzz.sampled_graph import InvalidGraph


def settled(recipe: Recipe) -> Recipe | None:
    """Without the choices that no longer matter; None if it makes no graph."""
    try:
        return realize(recipe)[0] if recipe.steps else None
    except InvalidGraph:
        return None


def _choices(recipe: Recipe) -> list[tuple[int, str]]:
    """Each by its step's position and its name. Those of the whole graph come last, at position -1."""
    own = [(at, name) for at, step in enumerate(recipe.steps) for name, _ in step.choices]
    return own + [(-1, name) for name, _ in recipe.shared]


def _with_only(recipe: Recipe, kept: list[tuple[int, str]]) -> Recipe:
    def those(at: int, choices: Choices) -> Choices:
        return tuple(each for each in choices if (at, each[0]) in kept)

    steps = tuple(Step(step.pattern, those(at, step.choices)) for at, step in enumerate(recipe.steps))
    return replace(recipe, steps=steps, shared=those(-1, recipe.shared))


def _without_a_step(recipe: Recipe) -> Iterator[Recipe]:
    for at in reversed(range(len(recipe.steps))):
        yield replace(recipe, steps=recipe.steps[:at] + recipe.steps[at + 1 :])


def simplify(recipe: Recipe, fails: Callable[[Recipe], bool], deadline: float) -> Recipe:
    """Until no pattern can go, and no choice can be the plainest."""

    def still(candidate: Recipe) -> Recipe | None:
        made = settled(candidate) if time.monotonic() < deadline else None
        return made if made and made != recipe and fails(made) else None

    while True:
        alone = [replace(recipe, steps=(step,), ranks=1) for step in reversed(recipe.steps)]
        quick = [replace(each, shared=()) for each in alone]
        fewer = [*quick, *alone, replace(recipe, ranks=1), *_without_a_step(recipe), _with_only(recipe, [])]
        if not (simpler := next(filter(None, map(still, fewer)), None)):
            kept, _ = shrink(_choices(recipe), lambda kept: bool(still(_with_only(recipe, kept))), deadline)  # noqa: B023
            simpler = still(_with_only(recipe, kept))
        if not simpler:
            return recipe
        recipe = simpler


def neighbours(recipe: Recipe) -> Iterator[Recipe]:
    """The recipes that differ in one thing, the most telling first."""
    choices = _choices(recipe)
    plainer = [_with_only(recipe, [each for each in choices if each != gone]) for gone in choices]
    retyped = [replace(recipe, precision=each) for each in (Precision.FP32, Precision.FP16)]
    near = map(settled, [*plainer, replace(recipe, ranks=1), *_without_a_step(recipe), *retyped])
    return (each for each in near if each and each != recipe)
