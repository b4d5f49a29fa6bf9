"""Timing an engine, with the same number of rounds on every rank."""

import math
from dataclasses import dataclass

from trtconform.backends.base import Launch
from trtconform.ranks.world import World

_WARM_UP_ROUNDS = 3
_MOST_ROUNDS = 1000


@dataclass(frozen=True, kw_only=True)
class Effort:
    min_rounds: int = 5
    seconds: float = 1.0


def measure(launch: Launch, world: World, effort: Effort) -> list[float]:
    """The seconds of each round. The ranks start a round together, and its time is that of the slowest."""

    def timed_round() -> float:
        world.barrier()
        return launch.run()

    warm = [timed_round() for _ in range(_WARM_UP_ROUNDS)]
    estimate = max(world.allgather(min(warm)))
    rounds = max(effort.min_rounds, min(_MOST_ROUNDS, math.ceil(effort.seconds / max(estimate, 1e-9))))
    mine = [timed_round() for _ in range(rounds)]
    return [max(times) for times in zip(*world.allgather(mine), strict=True)]
