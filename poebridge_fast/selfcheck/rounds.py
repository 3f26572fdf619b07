"""Whole rounds of a tiny pair: against PyTorch in float32 on the CPU, and in graphs against eager."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from .. import backends
from ..backends.params import Sampling
from ..engine import graphs
from ..engine.engine import Engine
from ..engine.method import Runtime
from ..engine.sequence import Logprobs, Penalties, Sequence, Workload
from ..host.planning import plan
from ..models.drafters.base import DraftModel
from ..models.pair import Pair
from ..models.vocabulary import Vocabulary
from ..models.weights.formats import FP8, FormatError, Quantized
from . import tiny
from .lockstep import Lockstep
from .tolerance import Skipped, require

# On a row of logits, relative to their size. FP8 rounds the activations too, and any rounding before that
# sends some of them to the next FP8 number.
TOLERANCE, FP8_TOLERANCE = 0.08, 0.3
_FEW_TOKENS = 12  # that a text has for the lookup, whose guesses must often be right
T = TypeVar("T")


@dataclass(frozen=True)
class Case:
    kind: str  # of the drafter
    tree_size: int = 16  # 0 is windows, and 1 plain decoding
    form: Quantized | None = None  # of both models
    constrained: bool = False
    prompts: tuple[int, ...] = (37, 6)  # their lengths
    rounds: int = 6
    idle_slots: int = 0  # before those of the prompts; the rounds skip them
    family: str = "qwen3"  # of the target


def half_precision(device: torch.device, backend_name: str) -> torch.dtype:
    """bfloat16, which older GPUs and Triton's interpreter lack."""
    if device.type != "cuda":
        return torch.float16 if backend_name == "triton" else torch.bfloat16
    with backends.on(device):
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


@torch.no_grad()
def check(case: Case, device: torch.device, backend_name: str) -> str:
    """Return what it found, or raise a `Disagreement`."""
    try:
        if case.form is not None:
            case.form.check_loads_on(device)
    except FormatError as error:
        require("wrong numbers" not in str(error), str(error))  # then the device has the format, and errs
        raise Skipped(str(error)) from error
    backend, dtype = backends.choose(backend_name, device), half_precision(device, backend_name)
    pair = tiny.pair(case.kind, device, dtype, case.form, case.family)
    lockstep = Lockstep(pair[1].is_model, FP8_TOLERANCE if case.form is FP8 else TOLERANCE)
    with graphs.eager():
        eager = _run(case, *pair, Runtime(lockstep.recording(backend)))
    model, draft = (copy.deepcopy(each).to("cpu", torch.float32) for each in pair)
    followed = _run(case, model, draft, Runtime(lockstep.following()))
    lockstep.finish()
    require([x[0] for x in eager] == [x[0] for x in followed], "it keeps other tokens than it chose")
    found = f"logits within {lockstep.worst:.1%} of PyTorch's"
    if not _captures(backend, device):
        return found

    replays: list[Any] = []
    replayed = _run(case, *pair, Runtime(backend, partial(_CountingGraphs, replays)))
    wanted = 3 if case.constrained else 2 if case.kind == "masked" else 1  # a masked drafter's pass is one
    require(len(set(replays)) >= wanted, f"{len(set(replays))} of a round's {wanted} graphs were replayed")
    require(replayed == eager, "its graphs give other tokens or logits than the same steps without graphs")
    return f"{found}; {len(replays)} graph replays equal eager"


def _captures(backend: backends.Backend, device: torch.device) -> bool:
    return backend.capturable and device.type == "cuda"


def _run(case: Case, model: Any, draft: DraftModel, runtime: Runtime) -> list[tuple[list[int], Any]]:
    """Each round's chunks, with the target's log-probabilities. No sequence ends, so no row is padding.

    A random drafter never agrees with a random target. So the bridge leans to it, and drafts are kept.
    """
    options = draft.options(
        model.device,
        mixture_weight=0.8 if draft.is_model else 0,
        n_parallel_samples=2,
        tree_size=case.tree_size,
        verify_window_size=tiny.DEPTH,
        max_lookahead=2 * tiny.DEPTH,
        prompt_lookup_num_tokens=tiny.DEPTH if case.kind != "masked" and case.tree_size > 1 else 0,
    )
    sampling = Sampling(options.temperatures(0.7), options.mixture_weight, 0.7, 0, 1.0, 0.0)
    used = _FEW_TOKENS if not draft.is_model and case.tree_size > 1 else tiny.VOCAB
    generator = torch.Generator().manual_seed(0)
    sequences = [
        Sequence(
            torch.randint(min(used, tiny.VOCAB - 1), (length,), generator=generator).tolist(),
            (case.rounds + 2) * (tiny.DEPTH + 1),
            sampling,
            stream=stream,
            penalties=Penalties(suppressed=tuple(range(used, tiny.VOCAB))),
            constraint=_NoThirds() if case.constrained else None,
            top_logprobs=4,
        )
        for stream, length in enumerate(case.prompts)
    ]
    pair = Pair(model, draft, Vocabulary.of(model, None), frozenset())
    for route in (pair.target_route, pair.drafter_route):
        require(route.own_forward is None, f"a stock model does not get the decoder: {route.own_forward}")
    method, _, workload, _ = plan(pair, draft, Workload.of(sequences, options))
    if case.idle_slots:
        slots, shared_rows = len(sequences) + case.idle_slots, len(sequences) * case.tree_size
        workload = replace(workload, slots=slots, shared_rows=shared_rows)
    engine = Engine(method(pair, workload, runtime))
    for slot, sequence in enumerate(sequences, case.idle_slots):
        engine.admit(sequence, slot)
    engine.prefill()
    chunks: list[tuple[list[int], list[Logprobs]]] = []
    for _ in range(case.rounds):
        for delta in engine.step().deltas():
            require(delta.error is None, str(delta.error))
            chunks.append((delta.tokens, delta.logprobs))
    return chunks


class _NoThirds:
    """A `Constraint` that depends on the path: no token and the one before it sum to a multiple of 3."""

    error = None

    def __init__(self) -> None:
        self._last = 0

    def allowed(self, path: tuple[int, ...]) -> np.ndarray:
        last = path[-1] if path else self._last
        return np.packbits((np.arange(tiny.VOCAB) + last) % 3 != 0, bitorder="little")

    def advance(self, tokens: list[int]) -> None:
        for token in tokens:
            require((token + self._last) % 3 != 0, "it drew a token that its constraint bans")
            self._last = token


class _CountingGraphs:
    """An engine's real `Graphs`. It notes the key of each run that found its graph ready."""

    def __init__(self, replays: list[Any], device: torch.device, reserve: int) -> None:
        self._replays, self._graphs = replays, graphs.Graphs(device, reserve)

    def run(self, step: Callable[[Any], T], key: Any, capturable: bool) -> T:
        if capturable and key in self._graphs:
            self._replays.append(key)
        return self._graphs.run(step, key, capturable)
