"""The rules of CUDA graphs on which training relies. On a real GPU, these tests check the mock itself."""

import subprocess
import sys

import mockgpu
import torch
from torch.testing import assert_close


def captured(function, **options):
    function()  # the first product of a thread allocates, and the first run of a kernel is timed
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = function()
    return graph, result


def test_a_capture_computes_nothing_and_each_replay_computes_once():
    total = torch.zeros(3, device="cuda")
    graph, _ = captured(lambda: total.add_(1))
    assert total.tolist() == [1, 1, 1]
    graph.replay()
    graph.replay()
    assert total.tolist() == [3, 3, 3]


def test_a_replay_reads_the_recorded_addresses_with_the_recorded_scalars():
    pinned = torch.ones(2, 2).pin_memory()
    scale = torch.tensor(2.0)
    inputs = {"weight": torch.eye(2, device="cuda")}
    graph, result = captured(lambda: scale * pinned.to("cuda", non_blocking=True) @ inputs["weight"])
    torch.cuda.synchronize()
    pinned.fill_(3)
    scale.fill_(100)
    recorded = inputs["weight"].mul_(5)
    inputs["weight"] = torch.zeros_like(recorded)
    graph.replay()
    assert result.tolist() == [[30, 30], [30, 30]]


def test_graphs_that_share_a_pool_overwrite_each_other():
    x = torch.ones(4, device="cuda")
    first, _ = captured(lambda: (x + 1).sum())
    second, result = captured(lambda: x + 7, pool=first.pool())
    second.replay()
    assert result.tolist() == [8] * 4
    first.replay()
    assert result.tolist() == [2] * 4


def test_a_backward_pass_and_a_second_stream_are_captured():
    x = torch.ones(3, device="cuda", requires_grad=True)
    side = torch.cuda.Stream()

    def slope():
        (gradient,) = torch.autograd.grad((x**3).sum(), x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            gradient += 1
        torch.cuda.current_stream().wait_stream(side)
        return gradient

    graph, result = captured(slope)
    x.detach().fill_(2)
    graph.replay()
    assert result.tolist() == [13] * 3


def test_compiled_kernels_are_replayed_and_counted():
    x = torch.rand(50, 7, device="cuda")
    function = torch.compile(lambda x: x.tanh().sum(1))
    graph, result = captured(lambda: function(x))
    x.mul_(2)
    graph.replay()
    assert_close(result.cpu(), x.cpu().tanh().sum(1))
    if mockgpu.MODE:
        x.sum().item()  # the first read pins a buffer
        before = mockgpu.counts()
        function(x).neg().sum().item()
        graph.replay()
        expected = mockgpu.Counts(launches=3, outside=2, triton=1, to_host=1, syncs=1, graph_launches=1)
        assert mockgpu.counts() - before == expected


# A failed capture leaves torch's allocator and generator in disorder, so these have a process of their own.
_FORBIDDEN = """
import threading, torch
x = torch.ones(3, device="cuda")
earlier = torch.cuda.Event()
earlier.record()
def in_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()
def fork():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)
actions = {
    "item": lambda: x.sum().item(),
    "nonzero": x.nonzero,
    "synchronize": torch.cuda.synchronize,
    "unpinned": lambda: torch.ones(3).cuda(),
    "earlier event": earlier.wait,
    "other thread": lambda: in_thread(earlier.synchronize),
    "unjoined": fork,
}
for name, action in actions.items():
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            try:
                x.add_(1)
                action()
            finally:
                graph.capture_end()
    except RuntimeError as error:
        if "captur" in str(error):
            print(name)
"""


def test_what_a_capture_forbids():
    output = subprocess.run([sys.executable, "-c", _FORBIDDEN], capture_output=True, text=True)
    expected = ["item", "nonzero", "synchronize", "unpinned", "earlier event", "other thread", "unjoined"]
    assert output.stdout.splitlines() == expected, output.stderr
