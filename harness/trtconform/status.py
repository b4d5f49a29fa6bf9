"""The ways in which building and running a graph can end."""

from enum import StrEnum


class Status(StrEnum):
    PASSED = "passed"
    BUILT = "built"
    UNSUPPORTED = "unsupported"
    BUILD_ERROR = "build error"
    RUN_ERROR = "run error"
    WRONG_VALUES = "wrong values"
    WRONG_SHAPE = "wrong shape"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"
    NOT_JUDGED = "not judged"

    @property
    def failed(self) -> bool:
        return self not in (Status.PASSED, Status.BUILT, Status.NOT_JUDGED)
