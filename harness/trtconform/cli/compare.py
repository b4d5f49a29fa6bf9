"""``trtconform compare``."""

from pathlib import Path

from trtconform._util import npy
from trtconform.compare.tolerance import Tolerance, compare


def compare_files(actual: str, expected: str, *, rtol: float, atol: float) -> int:
    """0 if they agree within the tolerance."""
    tolerance = Tolerance(rtol=rtol, atol=atol)
    verdict = compare(actual, npy.load(Path(actual)), npy.load(Path(expected)), tolerance)
    print(str(verdict).removeprefix("output "))
    return 0 if verdict.passed else 1
