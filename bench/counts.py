"""Launches, host reads and bytes moved in each kind of round: `python -m bench.counts`. It needs no GPU.

The real engines run on meta tensors of the true shapes, with Triton's launches noted in place of being run.

It counts one round, at batch 1 or on a server's eight slots, with top-p, after 400 tokens, in bfloat16 and
with an H100's tiles. The bytes are the matmuls' operands and results, the keys and values that attention
reads, and the logits that the sweeps read, each once. They leave out the small operators and top-p's
rereading. A delta rule's state is read once and written once. Of the experts' weights, it counts those that
rows would choose at random. cuBLAS may take two kernels for one matmul.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from poebridge_fast.backends import triton as triton_backend
from poebridge_fast.engine.method import Runtime
from poebridge_fast.engine.state import DeviceState, Reading

from .records import RESULTS
from .report import counts_table
from .workloads import PAIRS, Models, Setting, begin, distinct_experts, engine_for, random_models

HEADING = """# The work in a round

`python -m bench.counts` writes this, and its docstring gives the method.
A sweep is the sampler's pass over the logits."""

SERVED = tuple(Setting(batch=8, busy=busy) for busy in (1, 2, 8))
SETTINGS = {
    "block": (Setting(plain=True), Setting(tree_size=64), Setting(tree_size=128), Setting(), *SERVED),
    "causal": (Setting(tree_size=64), *SERVED),
    "masked": (Setting(), Setting(tree_size=128), Setting(fp8=True)),
    "hybrid": (Setting(plain=True), Setting(tree_size=16), Setting(tree_size=64)),
    "experts": (Setting(plain=True), Setting(tree_size=16), Setting(tree_size=64)),
}
MATMULS = {"mm", "addmm", "_scaled_mm"}
ALLOCATIONS = {"empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view"}


class Counts(TorchDispatchMode):
    """It is also the engine's graph runner. Only what a graph holds is counted."""

    def __init__(self, text: int) -> None:
        super().__init__()
        self.totals: Counter[str] = Counter()
        self._text, self._in_graph, self._experts_read = text, False, 0.0

    def run(self, step: Callable[[Any], Any], key: Any, capturable: bool) -> Any:
        assert capturable
        self.totals["graph_launches"] += 1
        self._in_graph = True
        with self:
            result = step(key)
        self._in_graph = False
        return result

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__
        if name in MATMULS:
            self.totals["matmuls"] += 1
            self.totals["matmul_bytes"] += sum(
                x.nbytes for x in tree_leaves((args, result)) if torch.is_tensor(x)
            )
        elif operator.namespace == "aten" and not operator.is_view and name not in ALLOCATIONS:
            self.totals["other_operators"] += 1
        return result

    def note_launch(self, kernel: Any, *args: Any, **kwargs: Any) -> None:
        if not self._in_graph:
            return
        self.totals["triton_kernels"] += 1
        given = dict(zip(kernel.arg_names, args, strict=False))
        if kernel.__name__ == "attention_kernel":  # the text's keys and values, and the pass's own
            entry_bytes = given["keys_ptr"][0, 0].nbytes * len(given["q_ptr"])
            is_cached = given["tokens"] < self._text
            self.totals["attention_bytes"] += 2 * entry_bytes * (given["tokens"] + is_cached * self._text)
        elif kernel.__name__ == "delta_scan_kernel":
            self.totals["state_bytes"] += 2 * given["states_ptr"][0].nbytes * len(given["out_ptr"])
        elif kernel.__name__ == "choose_experts_kernel":
            self._experts_read = distinct_experts(
                kwargs["EXPERTS"], kwargs["CHOICES"], len(given["logits_ptr"])
            )
        elif kernel.__name__ == "expert_matmul_kernel":
            weights = round(self._experts_read * given["expert_stride"] * given["weight_ptr"].itemsize)
            self.totals["matmul_bytes"] += weights + given["x_ptr"].nbytes + given["y_ptr"].nbytes
        elif kernel.__name__.endswith("sweep_kernel"):
            self.totals["sweep_bytes"] += sum(
                given[name].nbytes for name in ("a_ptr", "d_ptr") if name in given
            )


@contextlib.contextmanager
def _noting(counts: Counts, order: list[str], snapshot: Callable[[], Any]) -> Iterator[None]:
    """As on an H100, whose rounds never end: each read gives the state that the batch began with."""
    driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    read = DeviceState.read

    def noted(event: str, result: Any) -> Any:
        order.append(event)
        return result

    with (
        torch.no_grad(),
        mock.patch.object(triton.runtime, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(triton.JITFunction, "run", lambda *a, **k: counts.note_launch(*a, **k)),
        mock.patch.object(torch, "autocast", lambda *_, **__: contextlib.nullcontext()),
        mock.patch.object(DeviceState, "read", lambda state: noted("queue", read(state))),
        mock.patch.object(Reading, "wait", lambda _: noted("read", snapshot())),
    ):
        yield


def count(models: Models, setting: Setting) -> dict[str, Any]:
    counts = Counts(setting.prefix)
    order: list[str] = []
    with _noting(counts, order, lambda: engine.snapshot):
        backend: Any = triton_backend
        engine, sequences = engine_for(models, setting, Runtime(backend, lambda *_: counts))
        begin(engine, sequences)
        engine.step(run_ahead=True)
        counts.totals.clear()
        order.clear()
        engine.step(run_ahead=True)
    return {
        **dict(sorted(counts.totals.items())),
        "host_reads": order.count("read"),
        "queued_early": order[0] == "queue",
    }


def main() -> None:
    rows = []
    for kind, settings in SETTINGS.items():
        models = random_models(kind, False, torch.device("meta"))
        for setting in settings:
            rows.append({"pair": PAIRS[kind], **asdict(setting), **count(models, setting)})
    print(table := counts_table(rows))
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / "counts.json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    (RESULTS / "counts.md").write_text(f"{HEADING}\n\n{table}\n")


if __name__ == "__main__":
    main()
