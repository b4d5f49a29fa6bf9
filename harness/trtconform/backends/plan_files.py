"""What is known of a plan's file without TensorRT."""

ALLOW_HOST_CODE = "TRTCONFORM_ALLOW_HOST_CODE"
"""The variable that lets a plan's host code run. It is the choice of whoever runs the plan, so no case file has it."""
_SUFFIXES = (".plan", ".engine", ".trt")


def is_plan(name: str) -> bool:
    """Whether a file is named as plans are."""
    return name.lower().endswith(_SUFFIXES)
