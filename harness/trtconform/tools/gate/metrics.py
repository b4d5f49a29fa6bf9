"""Whether a test's task metrics are as good as in the baseline, and on as many samples."""

from collections.abc import Iterator

from trtconform.reporting import dataset_views
from trtconform.reporting.results import Json


def worse(before: Json, after: Json) -> Iterator[str]:
    """A score may move by the larger of the two intervals' halves: that much is the rounding of a new build."""
    old, new = ((test.get("dataset") or {}).get("samples", 0) for test in (before, after))
    if 0 < new < old:
        yield f"runs {new:,} samples of its dataset, and the baseline {old:,}"
    earlier = {score.name: score for score in dataset_views.scores(before)}
    for now in dataset_views.scores(after):
        then = earlier.get(now.name)
        if then is None:
            continue
        if now.max_drop > then.max_drop:
            yield f"lets {now.name} drop by {now.max_drop:g}, and the baseline by {then.max_drop:g}"
        if then.labelled and not now.labelled:
            yield f"no longer has labels for {now.name}"
        elif then.labelled == now.labelled:
            loss = (then.score - now.score) * (1 if now.higher_is_better else -1)
            if loss > max(own.interval[1] - own.drop for own in (then, now)) + 1e-6:
                yield f"has a worse {now.name}: {now.score:.4g}, and the baseline {then.score:.4g}"
