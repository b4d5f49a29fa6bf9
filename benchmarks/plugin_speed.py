"""The two plugins against torch, in turns on one GPU: ``python -m benchmarks.plugin_speed``.

A plugin is timed as the suites run it: by its engine, with the Python of its ``enqueue`` and, for ScatterAdd, the copy
of its aliased input. Each side is timed by CUDA events around one call on an idle stream.
"""

import itertools
import statistics

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fixtures.plugins.flash.case import FLASH_ATTENTION, HEAD_SIZES, flash_fields
from fixtures.plugins.scatter.case import SCATTER_ADD, operands
from trtconform import Case, GraphBuilder, Precision
from trtconform._util import tensors
from trtconform.backends.choice import open_backend
from trtconform.execute import building
from trtconform.processes.world import World
from trtconform.runner.builders import plan_for

HEADS, EDGES = 32, 1_000_003
BACKEND = open_backend("tensorrt")


def launch_of(plugin, inputs, outputs, precision, types=None, **fields):
    op = GraphBuilder(plugin.name)
    names = [
        op.input(name, each.shape, each.dtype if each.dtype == np.int64 else np.float32)
        for name, each in inputs.items()
    ]
    op.nodes.append(plugin.node(names, list(outputs), **fields))
    built = plan_for(BACKEND, Case(plugin.name, op.model(outputs, types), plugins=[plugin]), precision)
    return building.load_engine(BACKEND, built, World())[0].prepare(inputs)


def timed(work):
    def run():
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        torch.cuda.synchronize()
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return run


def medians(rounds, *sides):
    """In milliseconds."""
    times = [[side() for side in sides] for _ in range(3 + rounds)]
    return [1000 * statistics.median(each) for each in zip(*times[3:], strict=True)]


def attention(precision, head_size, causal, length):
    shape, fields = (1, HEADS, length, head_size), flash_fields(HEADS, head_size, causal)
    qkv = [torch.randn(shape, device="cuda").to(getattr(torch, precision.dtype.name)) for _ in range(3)]
    ours = launch_of(
        FLASH_ATTENTION, dict(zip("qkv", map(tensors.to_host, qkv), strict=True)), {"y": shape}, precision, **fields
    )

    def theirs(backend):
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                *qkv, is_causal=causal, scale=fields["softmax_scale"]
            )

    peers = [timed(lambda each=each: theirs(each)) for each in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)]
    plugin, flash, cudnn = medians(30 if length < 10_000 else 9, ours.run, *peers)
    torch.testing.assert_close(ours.outputs(True)["y"], theirs(SDPBackend.FLASH_ATTENTION), atol=0.03, rtol=0.03)
    print(
        f"| {precision} | {head_size} | {'yes' if causal else 'no'} | {length:,} | {plugin:.3f} | {flash:.3f} | "
        f"{cudnn:.3f} | {flash / plugin:.2f} |"
    )


def scatter(precision, nodes, width):
    inputs = dict(zip(("x", "sources", "indices"), operands(nodes, EDGES, width), strict=True))
    ours = launch_of(SCATTER_ADD, inputs, {"y": (nodes, width), "counts": (nodes, 1)}, precision, {"counts": np.int64})
    table, sources = (
        torch.from_numpy(inputs[name]).cuda().to(getattr(torch, precision.dtype.name)) for name in ("x", "sources")
    )
    indices = torch.from_numpy(inputs["indices"] - 1).cuda()
    theirs = timed(lambda: (table.index_add_(0, indices, sources), torch.bincount(indices, minlength=nodes)))
    plugin, peer = medians(100, ours.run, theirs)
    assert torch.equal(ours.outputs(True)["counts"][:, 0], torch.bincount(indices, minlength=nodes))
    print(f"| {precision} | {nodes:,} | {width} | {plugin:.3f} | {peer:.3f} | {peer / plugin:.2f} |")


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    print("| precision | head size | causal | tokens | plugin, ms | flash, ms | cuDNN, ms | flash / plugin |")
    for each in itertools.product((Precision.FP16, Precision.BF16), HEAD_SIZES, (False, True), (4096, 16_384)):
        attention(*each)
    print("| precision | nodes | width | plugin, ms | torch, ms | torch / plugin |")
    for each in itertools.product((Precision.FP32, Precision.FP16, Precision.BF16), (4099, 100_003), (1, 5, 64)):
        scatter(*each)
