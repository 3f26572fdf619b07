"""The order of calls around a capture, and which graphs are kept, with stand-ins for CUDA's objects."""

import contextlib
import gc
from unittest import mock

import pytest
import torch

from poebridge_fast.backends import streams
from poebridge_fast.engine import graphs


@pytest.fixture
def log(monkeypatch):
    events = []

    class Graph:
        voided = False

        def capture_begin(self, pool=None, capture_error_mode="global"):
            self._pool = pool
            events.append(f"begin in {pool}")

        def capture_end(self):
            events.append("end")
            if Graph.voided:
                Graph.voided = False
                raise RuntimeError("capture invalidated")

        def pool(self):
            return self._pool

        def replay(self):
            events.append("replay")

        def reset(self):
            events.append("reset")

    pools = iter(range(1, 9))
    stand_ins = {
        "CUDAGraph": Graph,
        "graph_pool_handle": lambda: next(pools),
        "empty_cache": lambda: events.append("empty_cache"),
        "current_stream": mock.Mock(),
        "current_device": lambda: 0,
        "stream": lambda _: contextlib.nullcontext(),
        "device": lambda _: contextlib.nullcontext(),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    for name in ("clearCublasWorkspaces", "endAllocateToPool", "releasePool"):
        monkeypatch.setattr(torch._C, f"_cuda_{name}", lambda *_, n=name: events.append(n), raising=False)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: events.append("empty") or mock.Mock())
    monkeypatch.setattr(graphs, "capture_stream", mock.Mock())
    monkeypatch.setattr(graphs, "RESET_DROPS_WORKSPACE", False)  # which would add captures to the log
    return events


def test_a_step_runs_once_for_real_and_then_replays(log):
    kept, results = graphs.Graphs(torch.device("cuda:0")), iter(["eager", "captured"])

    def step(key):
        log.append(f"step, gc {gc.isenabled()}")
        return next(results)

    assert [kept.run(step, "key", True) for _ in range(2)] == ["eager", "captured"]
    clear = "clearCublasWorkspaces"
    assert log == [
        "empty_cache",
        "step, gc True",
        clear,
        "begin in 1",
        "empty",
        "step, gc False",
        "end",
        clear,
        "replay",
    ]


def test_graphs_share_a_pool_and_the_least_recently_used_goes(log, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    kept = graphs.Graphs(torch.device("cuda:0"))
    for key in "abacab":
        kept.run(lambda key: None, key, True)
    captured = "begin in 1"
    assert [e for e in log if e.startswith(("begin", "replay"))] == [
        captured,
        *[captured, "replay"] * 2,
        captured,
    ]
    assert len(kept) == 2 and log.count("empty") == log.count("empty_cache") == 1


def test_pinned_graphs_stay_however_many_follow(log, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    kept = graphs.Graphs(torch.device("cuda:0"))
    kept.run(lambda key: None, "a", True)
    with graphs.pinned():
        for key in "abcd":
            kept.run(lambda key: None, key, True)
    for key in "wxyz":
        kept.run(lambda key: None, key, True)
    log.clear()
    for key in "abcdyz":
        kept.run(lambda key: None, key, True)
    assert log == ["replay"] * 6 and len(kept) == 6


def test_a_torch_without_its_private_calls_still_captures_and_cleans_up(log, monkeypatch):
    for name in ("clearCublasWorkspaces", "endAllocateToPool", "releasePool"):
        monkeypatch.delattr(torch._C, f"_cuda_{name}")
    kept = graphs.Graphs(torch.device("cuda:0"))
    assert kept.run(lambda key: 1, "sound", True) == 1 and len(kept) == 1
    runs = iter([False, True])

    def step(key):
        if next(runs):
            torch.cuda.CUDAGraph.voided = True
            raise RuntimeError("not permitted")

    with pytest.raises(RuntimeError, match="capture of voided failed"):
        kept.run(step, "voided", True)


def test_nothing_is_captured_in_eager_mode_or_if_uncapturable(log):
    kept = graphs.Graphs(torch.device("cuda:0"))
    with graphs.eager():
        assert kept.run(lambda key: 1, "key", True) == 1
    assert kept.run(lambda key: 2, "key", False) == 2 and log == []


def test_a_voided_capture_raises_and_is_cleaned_up(log):
    kept = graphs.Graphs(torch.device("cuda:0"))

    def step(key):
        if "begin in 1" in log:
            torch.cuda.CUDAGraph.voided = True
            raise RuntimeError("not permitted when stream is capturing")

    with pytest.raises(RuntimeError, match=r"capture of round failed \(not permitted"):
        kept.run(step, "round", True)
    assert log[-7:-1] == ["endAllocateToPool", "releasePool", "empty", "begin in None", "end", "reset"]
    assert log[-1] == "clearCublasWorkspaces"
    assert len(kept) == 0 and gc.isenabled()


def test_our_graphs_own_their_cublas_workspaces_and_no_other_is_dropped(log, monkeypatch):
    """As in PyTorch, a stream's first matmul allocates its workspace, and resetting a graph drops that."""
    device, current, pool = torch.device("cuda:0"), [mock.Mock()], [None]
    workspaces, used = {"the user's stream": "the user's"}, []

    class Graph(torch.cuda.CUDAGraph):
        def capture_begin(self, **options):
            super().capture_begin(**options)
            self.stream, pool[0] = current[-1], self._pool

        def capture_end(self):
            pool[0] = None

        def reset(self):
            workspaces.pop(self.stream, None)

    @contextlib.contextmanager
    def on_stream(stream):
        current.append(stream)
        yield
        current.pop()

    def matmul():
        used.append(workspaces.setdefault(current[-1], pool[0]))

    stand_ins = {"CUDAGraph": Graph, "stream": on_stream, "Stream": lambda _: mock.Mock()}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", workspaces.clear)
    monkeypatch.setattr(streams, "_side_streams", {})
    monkeypatch.setattr(graphs, "RESET_DROPS_WORKSPACE", True)
    for _ in range(2):
        graphs.Graphs(device).run(lambda _: streams.side_by_side(device, [matmul] * 3), "key", True)
    assert used == [None] * 3 + [1] * 3 + [None] * 3 + [2] * 3  # each engine's first run, and its capture
    assert workspaces == {"the user's stream": "the user's"}


@pytest.mark.gpu
@pytest.mark.skipif(not graphs.RESET_DROPS_WORKSPACE, reason="this torch can only drop all workspaces")
def test_a_capture_frees_no_workspace_of_another_stream(device):
    x, stream = torch.ones(256, 256, device=device), torch.cuda.Stream(device, priority=-1)

    def allocations_of_a_matmul():
        before = torch.cuda.memory_stats(device)["allocation.all.allocated"]
        with torch.cuda.stream(stream):
            x @ x
        return torch.cuda.memory_stats(device)["allocation.all.allocated"] - before

    _, warm = allocations_of_a_matmul(), allocations_of_a_matmul()
    kept = graphs.Graphs(device)
    kept.run(lambda _: x @ x, "key", True)
    assert allocations_of_a_matmul() == warm
    assert (kept.run(lambda _: x @ x, "key", True) == 256).all()


def test_side_streams_are_joined_even_after_an_error(log, monkeypatch):
    main, side = torch.cuda.current_stream(), mock.Mock()
    monkeypatch.setattr(streams, "_side_streams", {torch.device("cuda:0"): [side, mock.Mock()]})
    assert streams.side_by_side(torch.device("cuda:0"), [lambda: 1, lambda: 2]) == [1, 2]
    with pytest.raises(ZeroDivisionError):
        streams.side_by_side(torch.device("cuda:0"), [lambda: 1, lambda: 1 / 0])
    assert side.wait_stream.mock_calls == [mock.call(main)] * 2
    assert main.wait_stream.mock_calls == [mock.call(side)] * 2
