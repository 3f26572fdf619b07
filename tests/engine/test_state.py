"""The engine's state: caches, the drafter's passes, and the two backends' agreement."""

import pytest
import torch

from poebridge_fast import fast_generate
from poebridge_fast.engine import auto_window
from poebridge_fast.host.engine_cache import kept_engines

from .. import factory
from ..engines import engine_for, request_for, steps, watched_engine

SAMPLED = {"do_sample": True, "temperature": 0.8, "high_temperature": 1.2, "top_k": 0, "seed": 3}


def assert_cache_is_fresh(engine, model):
    for b, length in enumerate(engine.snapshot.length):
        fresh = model.model(engine.method.state.token_ids[b : b + 1, : length - 1], use_cache=True)[1]
        for ours, layer in zip(
            engine.method.target.model.decoder.cache.whole[0].entries, fresh.layers, strict=True
        ):
            wanted = torch.cat([layer.keys, layer.values]).transpose(1, 2)
            torch.testing.assert_close(ours[:, b, : length - 1], wanted, atol=1e-4, rtol=1e-4)


def test_the_cache_equals_a_fresh_pass(backend, device):
    model, draft = factory.full_target(device=device), factory.full_drafter(device=device, layers=1)
    request = request_for(
        model, **factory.random_prompts(5, 1, device=device), backend=backend, mixture_weight=0.7,
        n_parallel_samples=3, verify_window_size=2, max_lookahead=5, max_new_tokens=12, **SAMPLED,
    )  # fmt: skip
    engine, seen = engine_for(model, draft, request), []
    for step in steps(engine, request):
        assert_cache_is_fresh(engine, model)
        seen.append(step.after)
    kinds = {(int(size), bool(w)) for s in seen for size, w in zip(s.chunk_len, s.winner, strict=True)}
    assert kinds >= {(1, True), (2, True), (2, False)}
    assert any((s.active & ~s.needs_draft).any() for s in seen), "no pass went on to a second window"


@pytest.mark.parametrize(
    "arguments",
    [
        {"top_k": 0, "kv_window": 1},
        {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3, "min_new_tokens": 3, "selection": "logit_gap"},
    ],
    ids=["plain", "truncation and penalties"],
)
@pytest.mark.kernels
def test_triton_gives_the_pytorch_paths_tokens(device, arguments):
    model, draft, _ = factory.mini_pair(device)
    common = {
        **factory.random_prompts(4, 2, device=device),
        "draft_model": draft,
        "temperature": 2.0,
        "seed": 1,
        **arguments,
    }
    common |= {"mixture_weight": 0.8, "n_parallel_samples": 2, "verify_window_size": 2, "max_new_tokens": 4}
    ours, theirs = (fast_generate(model, backend=b, max_lookahead=3, **common) for b in ("triton", "torch"))
    assert torch.equal(ours, theirs) and ours.shape == (2, 8)


def drafter_logits(draft, text, masks, first=0, cache=None, begin=0):
    """By transformers, on its own cache: positions from `begin` are recomputed, those from `first` seen."""
    ids = torch.cat([text, text.new_full((masks,), draft.mask_id)])[None, begin:]
    if cache is not None:
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[:, :, :begin], layer.values[:, :, :begin]
    mask = torch.zeros(1, 1, ids.shape[1], begin + ids.shape[1])
    mask[..., :first] = -torch.inf
    name = "cache" if "cache" in draft.model.forward.__wrapped__.__annotations__ else "past_key_values"
    out = draft.model(ids, attention_mask=mask, use_cache=True, **{name: cache})
    return out.logits[0, len(text) - begin - draft.shifted :][:masks], out[1]


@pytest.mark.parametrize("shifted", [True, False], ids=["shifted", "unshifted"])
@pytest.mark.parametrize(("kv_window", "context"), [(None, 99), (None, 9), (0, 99), (2, 99), (2, 13)])
def test_each_sequence_reads_its_own_drafter_pass(kv_window, context, shifted):
    model, draft = factory.full_target(), factory.full_drafter(context=context, shifted=shifted)
    request = request_for(
        model, **factory.random_prompts(6, 1, 3), mixture_weight=0.8, verify_window_size=2,
        max_lookahead=5, max_new_tokens=16, kv_window=kv_window, **SAMPLED,
    )  # fmt: skip
    (engine, seen), passes, caches, differed = watched_engine(model, draft, request), {}, {}, False
    for before, _, *_ in steps(engine, request):
        differed |= before.needs_draft.any() and (before.active & ~before.needs_draft).any()
        for b in before.draft_left.nonzero()[0]:
            length, ahead = int(before.length[b]), int(before.draft_left[b])
            if before.needs_draft[b]:
                text, first = engine.method.state.token_ids[b, :length], max(0, length + ahead - context)
                if kv_window is None:
                    passes[b], _ = drafter_logits(draft, text[first:], ahead)
                else:
                    begin = max(first, before.previous_draft_start[b] - kv_window)
                    passes[b], caches[b] = drafter_logits(draft, text, ahead, first, caches.get(b), begin)
            wanted = passes[b][-ahead:][:2, :-1]  # the last id is the mask
            torch.testing.assert_close(seen.d[b, : len(wanted), :-1], wanted, atol=1e-4, rtol=1e-4)
    assert differed, "the rows never differed"


def test_a_kv_window_over_the_whole_text_changes_nothing():
    model, draft = factory.full_target(), factory.full_drafter()
    arguments = {
        **factory.random_prompts(6, 2),
        "draft_model": draft,
        "max_new_tokens": 30,
        "max_lookahead": 8,
        **SAMPLED,
    }
    whole = fast_generate(model, **arguments)
    assert torch.equal(fast_generate(model, kv_window=99, **arguments), whole)
    assert not torch.equal(fast_generate(model, kv_window=0, **arguments), whole)


def test_the_auto_window_follows_chunk_lengths_and_repeats():
    model, draft = factory.full_target(), factory.full_drafter()
    arguments = {**factory.random_prompts(6), "draft_model": draft, "verify_window_size": "auto", **SAMPLED}
    for w, budget, last in ((1, 200, 64), (0, 90, 8)):
        rounds = []
        out = fast_generate(model, mixture_weight=w, max_new_tokens=budget, trace=rounds.append, **arguments)
        widths = [len(r.candidates[0].draft) for r in rounds if budget - r.position >= 64]
        assert widths[-1] == last != widths[0] and set(widths) <= set(auto_window.SIZES)
        assert torch.equal(out, fast_generate(model, mixture_weight=w, max_new_tokens=budget, **arguments))


def test_an_engines_past_does_not_show_in_its_output():
    model, draft = factory.full_target(), factory.full_drafter()
    arguments = {**factory.random_prompts(6, 2), "draft_model": draft, "max_new_tokens": 9, **SAMPLED}
    fresh = fast_generate(model, **arguments)
    fast_generate(
        model, **{**arguments, **factory.random_prompts(300, 90), "top_p": 0.5, "repetition_penalty": 2.0}
    )
    (engine,) = kept_engines(model)
    engine.method.target.model.decoder.cache.whole[0].entries.fill_(torch.nan)
    engine.method.proposer.model.decoder.cache.whole[0].entries.fill_(torch.nan)
    assert torch.equal(fast_generate(model, **arguments), fresh)
