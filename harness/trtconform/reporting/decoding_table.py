"""What the reports say of a decoder's tokens."""

import statistics
from collections.abc import Iterator

from trtconform.reporting import digest
from trtconform.reporting.results import Json
from trtconform.reporting.tables import aligned


def table(tests: list[Json]) -> Iterator[str]:
    """A row for each test and prompt. Times are of one run of each step, and are left out where they mean nothing."""
    rows = [["decoding", "ranks", "prompt", "batch", "tokens", "top-1", "KL", "first token", "per token", "tokens/s"]]
    for test in tests:
        for decoded in test.get("decoding") or ():
            prefill, *steps = decoded["steps"]
            wrong = decoded["first_wrong_step"]
            divergences = [step["kl"] for step in steps]
            row = [test["precision"], str(test["ranks"]), decoded["sample"], str(decoded["batch"])]
            row.append(str(len(steps)) if wrong is None else f"WRONG at {wrong} of {len(steps)}")
            row.append(f"{statistics.mean(step['top1'] for step in steps):.1%}")
            row.append("not finite" if None in divergences else f"{statistics.mean(divergences):.1e}")
            seconds = statistics.median(step["seconds"] for step in steps)
            times = [
                digest.duration(prefill["seconds"]),
                digest.duration(seconds),
                f"{decoded['batch'] / seconds:,.0f}",
            ]
            rows.append(row + (["", "", ""] if test["shared_gpu"] else times))
    if len(rows) > 1:
        yield from (*aligned(digest.used_columns(rows)), "")
