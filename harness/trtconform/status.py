"""The ways in which building and running a graph can end."""

from enum import Enum


class Status(str, Enum):  # it goes to the device with target/, and Python 3.8 has no StrEnum
    """How building and running a graph ended. It equals its text, such as ``"wrong values"``.

    Example:
        >>> trtconform.run("model.onnx").status == Status.UNSUPPORTED
    """

    PASSED = "passed"
    BUILT = "built"
    UNSUPPORTED = "unsupported"
    BUILD_ERROR = "build error"
    RUN_ERROR = "run error"
    WRONG_VALUES = "wrong values"
    WRONG_SHAPE = "wrong shape"
    EXCESSIVE_LOSS = "excessive loss"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"
    NOT_JUDGED = "not judged"

    def __str__(self) -> str:
        return self.value

    @property
    def failed(self) -> bool:
        """False for a pass, and for a graph that was only built or not judged."""
        return self not in (Status.PASSED, Status.BUILT, Status.NOT_JUDGED)


PASSED_OR_BUILT = (Status.PASSED, Status.BUILT)
"""All that a backend can show is right. One that only builds gives no more than the second."""
