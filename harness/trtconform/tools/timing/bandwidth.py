"""A collective's bandwidth, as nccl-tests defines it."""

from trtconform.parallel.collectives import Collective


def bandwidth(collective: Collective, sent: int, seconds: float) -> dict[str, float]:
    """In bytes a second, when each rank brings `sent` bytes."""
    ranks = len(collective.group) or collective.ranks
    operation = collective.operation
    whole = sent * ranks if operation in ("all_gather", "gather") else sent
    share = (ranks - 1) / ranks
    factor = 1.0 if operation in ("broadcast", "reduce") else 2 * share if operation == "all_reduce" else share
    return {"bytes": whole, "algorithm": whole / seconds, "bus": whole / seconds * factor}
