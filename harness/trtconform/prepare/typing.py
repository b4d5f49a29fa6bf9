"""Whether a case's engine is weakly typed, so that TensorRT chooses the precision of each layer."""

import dataclasses

from trtconform._util.memo import per_object
from trtconform.backends import sessions
from trtconform.case import Case
from trtconform.errors import Unavailable
from trtconform.graph.quantized import is_quantized
from trtconform.model.precision import Precision


def typed_for(case: Case, backend: str) -> Case:
    """The case as this backend builds it: weakly typed also where TensorRT has no strong typing."""
    if case.engine or case.outputs:
        return case
    if backend != "tensorrt" and case.builder.weakly_typed:
        raise Unavailable(
            f"{case.name} is weakly typed, which needs TensorRT 8.5 to 10 and a GPU. Run it where they are, with "
            "--tensorrt-python or `trtconform pack`"
        )
    release = sessions.release() if backend == "tensorrt" else None
    if release and not release.types_strongly and case.builder.weakly_typed is None:
        return with_typing(case, True)
    return case


@per_object
def with_typing(case: Case, weakly_typed: bool | None) -> Case:
    """The case with this choice. The same arguments give the same object."""
    return case.replace(builder=dataclasses.replace(case.builder, weakly_typed=weakly_typed))


def is_calibrated(case: Case, precision: Precision) -> bool:
    """Whether its engine has int8 layers by TensorRT's own calibration, and no Q/DQ nodes say which."""
    return precision == Precision.INT8 and case.is_mixed and not is_quantized(case.graph)
