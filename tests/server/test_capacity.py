"""The slots and the context that a server takes, by its memory."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from poebridge_fast import devices
from poebridge_fast.config import Options
from poebridge_fast.models import memory
from poebridge_fast.models.drafters.lookup import LOOKUP
from poebridge_fast.server import capacity

from .. import drafters, engines, factory, machines


@pytest.mark.parametrize(
    ("device", "tokens", "slots", "context", "wanted"),
    [
        ("cpu", 10**6, None, None, (8, 40_000)),
        ("cpu", 50_000, None, None, (3, 16_666)),
        ("cpu", 5000, None, None, (1, 5000)),
        ("cpu", 5000, 4, None, (4, 1250)),
        ("cpu", 10_000, None, 2048, (4, 2048)),
        ("cuda", 10_000, None, 2048, (2, 2048)),
        ("cuda", 10_000, 4, None, (4, 2048 - 129)),
        ("cuda", 10_000, 4, 2048, None),
    ],
)
def test_all_slots_fit_when_full(monkeypatch, device, tokens, slots, context, wanted):
    monkeypatch.setattr(memory, "cacheable_tokens", lambda *_: tokens * 5 // 4)
    pair = SimpleNamespace(model=SimpleNamespace(device=torch.device(device)), draft=LOOKUP)
    if wanted is None:
        with pytest.raises(ValueError, match="lower --batch-size"):
            capacity.choose(pair, Options(), 40_000, slots, context)
    else:
        assert capacity.choose(pair, Options(), 40_000, slots, context) == wanted


@pytest.mark.parametrize(("slots", "wanted"), [(1, 5000), (2, 3333), (4, 2000), (8, 1000)])
def test_a_second_engine_fits_beside_the_first(monkeypatch, slots, wanted):
    monkeypatch.setattr(memory, "cacheable_tokens", lambda *_: 10_000)
    pair = SimpleNamespace(model=SimpleNamespace(device=torch.device("cpu")), draft=factory.tiny_drafter())
    assert capacity.choose(pair, Options(), 40_000, slots, None) == (slots, wanted)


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
    assert memory.token_bytes(target) == ours.entries[:, :, 0, 0].nbytes
    states = drafter.reader.rows[0, 0].nbytes if kind == "eagle3" else 0
    assert (
        memory.token_bytes(draft.model, draft.spec)
        == drafter.decoder.cache.whole[0].entries[:, :, 0, 0].nbytes + states
    )
