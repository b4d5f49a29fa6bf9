"""The graphs that a case file names: one model, one for each rank, or a torch module's."""

import itertools
from pathlib import Path

from trtconform.case import Case
from trtconform.data.functions import names_function
from trtconform.errors import InputError
from trtconform.parallel.placement import parse_placement
from trtconform.sources.spec import CaseSpec
from trtconform.sources.torch_module import from_function


def model_files(spec: CaseSpec) -> Case:
    """A case of just the graphs, and of how they relate."""

    def path(rank: int) -> Path:
        return spec.path(spec.model.replace("{rank}", str(rank)))

    first = from_function(spec) if names_function(spec.model) else Case(spec.title, path(0))
    first = first.replace(
        against=spec.against and spec.path(spec.against),
        dropped_outputs=spec.dropped_outputs,
        placements={name: parse_placement(text) for name, text in spec.placements.items()},
        decode=spec.decode,
        cache=spec.cache,
    )
    if first.ranks > 1 and spec.ranks not in ((), (first.ranks,)):
        asked = ", ".join(map(str, spec.ranks))
        raise InputError(f"{spec.model} is sharded for {first.ranks} ranks, not {asked}. Use {first.ranks}.")
    if "{rank}" not in spec.model:
        return first
    count = first.ranks
    if count == 1:  # without collectives, only the files or the user can say
        count = max(spec.ranks, default=0) or next(rank for rank in itertools.count(1) if not path(rank).exists())
    return first if count == 1 else first.replace(source=[path(rank) for rank in range(count)])
