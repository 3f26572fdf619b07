"""The slots and the context that a server takes, by its memory."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from poebridge_fast import devices
from poebridge_fast.config import Options
from poebridge_fast.engine.snapshots import most_snapshots
from poebridge_fast.models import memory
from poebridge_fast.models.decoder.stores import LEAST_JOURNAL
from poebridge_fast.models.drafters.causal import CausalDraftModel
from poebridge_fast.models.drafters.lookup import LOOKUP
from poebridge_fast.server import capacity

from .. import drafters, engines, factory, machines


def with_room_for(monkeypatch, tokens):
    budget = SimpleNamespace(tokens=lambda engines, share=1: int(share * tokens))
    monkeypatch.setattr(memory, "CacheBudget", lambda *_: budget)


MARGIN = 128 + 1 + capacity.DRAFTER_ROWS  # a slot's, in a pool


@pytest.mark.parametrize(
    ("device", "tokens", "slots", "context", "wanted"),
    [
        ("cpu", 10**6, None, None, (8, 40_000, None)),
        ("cpu", 50_000, None, None, (8, 40_000, 50_000 - 8 * MARGIN)),
        ("cpu", 5000, None, None, (8, 5000 - 8 * MARGIN, 5000 - 8 * MARGIN)),
        ("cpu", 1000, None, None, (3, 1000 - 3 * MARGIN, 1000 - 3 * MARGIN)),
        ("cpu", 5000, 4, None, (4, 5000 - 4 * MARGIN, 5000 - 4 * MARGIN)),
        ("cpu", 10_000, 4, 2048, (4, 2048, None)),
        ("cpu", 10_000, None, 2048, (8, 2048, 10_000 - 8 * MARGIN)),
        ("cuda", 10_000, 4, 2048, (4, 2048, 10_000 - 4 * MARGIN)),
        ("cuda", 10_000, 4, 9900, None),
    ],
)
def test_the_slots_share_the_memory_unless_each_can_have_a_context(
    monkeypatch, device, tokens, slots, context, wanted
):
    with_room_for(monkeypatch, tokens * 5 // 4)
    pair = SimpleNamespace(model=SimpleNamespace(device=torch.device(device)), draft=LOOKUP)
    if wanted is None:
        with pytest.raises(ValueError, match="lower --batch-size"):
            capacity.choose(pair, Options(), 40_000, slots, context)
    else:
        assert capacity.choose(pair, Options(), 40_000, slots, context) == wanted


@pytest.mark.parametrize(("slots", "share"), [(1, 5000), (2, 6666), (4, 8000), (8, 8000)])
def test_a_second_engine_fits_beside_the_first(monkeypatch, slots, share):
    with_room_for(monkeypatch, 10_000)
    pair = SimpleNamespace(model=SimpleNamespace(device=torch.device("cpu")), draft=factory.tiny_drafter())
    found = capacity.choose(pair, Options(), 40_000, slots, None)
    assert found.context == found.pool == share - slots * MARGIN
    assert (
        found.other_context == (later := found.sizes.later).pool <= 10_000 - share - later.slots * MARGIN + 1
    )


def test_a_containers_limit_bounds_the_memory(monkeypatch, tmp_path):
    machines.with_cgroups(monkeypatch, tmp_path, {"memory.max": "max"})
    assert devices.host_memory().total == psutil.virtual_memory().total
    machines.with_cgroups(monkeypatch, tmp_path, {"memory.max": 10**6})
    total, available = devices.host_memory()
    assert available < total == 10**6


@pytest.mark.parametrize("kind", ["block", "eagle3"])
def test_a_tokens_bytes_are_those_of_the_engines_caches(kind):
    target = factory.full_target("qwen2")
    draft = drafters.full(kind, target)
    request = engines.request_for(
        target, torch.tensor([[5]]), draft, backend="torch", tree_size=4, max_new_tokens=2
    )
    method = engines.engine_for(target, draft, request).method
    ours, drafter = method.target.model.decoder.cache, method.proposer.model
    assert memory.token_bytes(target) == ours.whole[0].entries[:, :, 0, 0].nbytes
    states = drafter.reader.rows[0, 0].nbytes if kind == "eagle3" else 0
    assert (
        memory.token_bytes(draft.model, draft.spec)
        == drafter.decoder.cache.whole[0].entries[:, :, 0, 0].nbytes + states
    )


def nbytes(within):
    if isinstance(within, tuple):
        return sum(map(nbytes, within))
    return within.nbytes if torch.is_tensor(within) else 0


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5_text", "gemma4_text", "gemma4_unified_text"])
def test_a_slots_bytes_are_those_of_the_engines_caches_and_snapshots(family):
    target = factory.full_target(family, dtype=torch.bfloat16)
    draft, prompts = CausalDraftModel(target, None), factory.random_prompts(70, 70)
    request = engines.request_for(target, draft=draft, **prompts, tree_size=4, max_new_tokens=900)
    engine = engines.engine_for(target, draft, request)
    engines.begin(engine, request)
    config = engine.method.config
    for (model, _), spec in zip(engine.method.caches(), (None, draft.spec), strict=True):
        cache = getattr(model, "network", model).decoder.cache
        rounds = memory.Rounds(cache.capacity, config.max_rows, config.max_chunk)
        fixed = memory.slot_bytes(target, rounds, spec is not None)
        assert cache.nbytes == 2 * (cache.capacity * memory.token_bytes(target, spec) + fixed.slot)
        assert nbytes(model.snapshot(0, 69 + LEAST_JOURNAL)) == fixed.snapshot


def test_a_hybrids_states_and_snapshots_cost_it_slots_and_context(monkeypatch):
    target = factory.full_target("qwen3_5_text")
    fixed = memory.slot_bytes(target, memory.Rounds(1000, 128, 1))
    needs = (
        3 * fixed.slot + (1000 + 3 * MARGIN) * memory.token_bytes(target) + most_snapshots(3) * fixed.snapshot
    )
    pair = SimpleNamespace(model=target, draft=LOOKUP)

    def choose(free, slots=None):
        monkeypatch.setattr(memory, "_for_caches", lambda *_: free / capacity.CACHE_SHARE)
        return capacity.choose(pair, Options(), 1000, slots, None if slots else 1000)[:2]

    assert choose(needs + 1) == (3, 1000)
    assert choose(needs - 1) == (2, 1000)
    assert choose(needs - 1, slots=3) == (3, 999)
    with pytest.raises(ValueError, match="caches for 0 tokens"):
        choose(needs, slots=16)
