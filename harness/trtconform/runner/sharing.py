"""--no-gpu-sharing: every rank gets a GPU of its own, or the run is refused."""

from trtconform.backends import machine
from trtconform.errors import SetupError
from trtconform.model.result import CaseResult


def require_gpus(ranks: int, backend: str) -> None:
    """Refuse more ranks than GPUs. That is known beforehand for ranks that this process starts itself."""
    if ranks > 1 and backend == "cpu":
        raise SetupError(
            f"--no-gpu-sharing: the cpu backend gives the {ranks} ranks no GPUs. Use the tensorrt backend, or drop "
            "the option."
        )
    if ranks > 1 and ranks > (count := len(machine.gpus())):
        raise SetupError(
            f"--no-gpu-sharing: {ranks} ranks need {ranks} GPUs, and this machine shows {count}. Choose fewer ranks "
            "with --ranks, or check CUDA_VISIBLE_DEVICES."
        )


def refuse_shared_gpu(result: CaseResult) -> None:
    """Refuse ranks that have found themselves on one GPU. A launcher may show each rank other GPUs than this one."""
    if result.shared_gpu:
        raise SetupError(
            f"--no-gpu-sharing: some of the {result.ranks} ranks are on the same GPU. Start one rank for each GPU, "
            "and check what CUDA_VISIBLE_DEVICES shows each of them."
        )
