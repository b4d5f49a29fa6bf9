"""How messages name ranks."""

import signal
from collections.abc import Iterable

from trtconform._util.plurals import noun


def name_ranks(ranks: Iterable[int]) -> str:
    """As in ``rank 1`` or ``ranks 0, 2``."""
    numbers = sorted(ranks)
    return f"{noun(len(numbers), 'rank')} {', '.join(map(str, numbers))}"


def count_ranks(count: int) -> str:
    """As in ``1 rank`` or ``4 ranks``."""
    return f"{count} {noun(count, 'rank')}"


def name_exit(code: int) -> str:
    """How a process ended, by the code that `subprocess` gives."""
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name} ({signal.strsignal(-code)})"
    except ValueError:
        return f"was killed by signal {-code}"
