"""The errors trtconform raises. Each message gives the cause, then the remedy."""

from __future__ import annotations

from .status import Status


class TrtconformError(Exception):
    """Base of every error that trtconform raises on purpose. Its message gives the cause, then the remedy.

    Example:
        >>> try:
        ...     trtconform.run("missing.onnx")
        ... except trtconform.TrtconformError as error:
        ...     print(error)
        cannot read missing.onnx: No such file or directory. Check the path.
    """

    failure: Status | None = None
    """For an error that is a verdict on an engine: of which kind."""

    blamed: str | None = None
    """Whose fault that is, where it is known."""

    def __init__(self, *text: object, failure: Status | None = None) -> None:
        super().__init__(*text)
        self.failure = failure or self.failure


class InputError(TrtconformError):
    """A file, argument or option cannot be used."""


class SetupError(TrtconformError):
    """This machine lacks something that the request needs."""


class Unavailable(SetupError):
    """This backend or this TensorRT lacks a feature. What needs it is not judged, and a test is skipped."""

    failure = Status.NOT_JUDGED


class NeedsGpu(Unavailable):
    """TensorRT-RTX builds most plans without a GPU, and not this one."""


class PrecisionUnavailable(Unavailable):
    """This TensorRT or this GPU does not have the precision."""


class ShardingError(TrtconformError):
    """A graph could not be split over ranks."""


class BuildError(TrtconformError):
    """A backend refused a graph."""

    failure = Status.UNSUPPORTED


class RunError(TrtconformError):
    """An engine could not be loaded or run."""

    failure = Status.RUN_ERROR


class PluginError(TrtconformError):
    """A step of a plugin's life cycle failed."""


class RankError(TrtconformError):
    """The ranks of a test disagree, or could not be started."""


class PeerStopped(RankError):
    """This rank was waiting for another that will never come."""


class GoldenError(TrtconformError):
    """A golden cannot be used."""


class GoldenMissing(GoldenError):
    """There is no golden for this sample and precision."""


class GoldenStale(GoldenError):
    """The golden was made for another graph or other inputs."""

    def __init__(self, *text: object, what_changed: str = "", only_inputs: bool = False) -> None:
        super().__init__(*text)
        self.what_changed = what_changed
        """Such as ``the graph changed``."""
        self.only_inputs = only_inputs


class GoldenDamaged(GoldenError):
    """The golden's files are not the ones that were written."""


class Mismatch(TrtconformError, AssertionError):
    """An output is wrong. The checks of the ``golden`` fixture raise it, and it is an ``AssertionError``.

    Example:
        >>> with pytest.raises(trtconform.Mismatch):
        ...     golden.check(case, sample, {"y": outputs["y"] * 2})
    """

    failure = Status.WRONG_VALUES


class NotJudged(TrtconformError, AssertionError):
    """There is nothing to hold an output against, so it neither passes nor is wrong."""

    failure = Status.NOT_JUDGED


class Nonconforming(TrtconformError, AssertionError):
    """TensorRT got a graph wrong, or crashed or hung on it. `failure` says which."""
