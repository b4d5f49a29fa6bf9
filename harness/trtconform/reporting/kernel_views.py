"""What the reports say of an engine's kernels."""

from trtconform.reporting.results import Json

_MOST_NAMES = 60


def judged(test: Json) -> Json | None:
    """The test's ``layers``, if it has any steps."""
    layers = test.get("layers")
    return layers if layers and layers["steps"] else None


def cell(test: Json) -> str:
    """In a table: whether the engine is right, kernel by kernel, unless the model differs from its source."""
    if not (layers := judged(test)):
        return ""
    if layers.get("of_source"):
        return ""
    steps = layers["steps"]
    for status, words in (("wrong", "WRONG"), ("overflow", "overflow")):
        for number, step in enumerate(steps, 1):
            if step["status"] == status:
                return f"{words} at {number} of {len(steps)}"
    return f"{len(steps)} right, {int(100 * layers['share'])}% of the graph"


def for_page(test: Json) -> Json | None:
    """What layers.js draws."""
    if not (layers := judged(test)):
        return None
    return {"title": cell(test), "sample": layers["sample"], "steps": [_step(step) for step in layers["steps"]]}


def _step(step: Json) -> Json:
    nodes = [f"{node} ({operator})" for node, operator in zip(step["nodes"], step["operators"], strict=True)]
    shown = {key: step[key] for key in ("tensor", "status", "usage", "error", "limit", "problem", "sharp")}
    return shown | {"nodes": _shortened(nodes), "kernels": _shortened(step["kernels"])}


def _shortened(names: list[str]) -> list[str]:
    if len(names) <= _MOST_NAMES:
        return names
    return [*names[:_MOST_NAMES], f"and {len(names) - _MOST_NAMES:,} more, in results.json"]
