"""On a model's own forward, all of a sequence's windows share one cache."""

import pytest
import torch

from poebridge_fast import fast_generate
from poebridge_fast.models.fallback import abilities, forward_target, route

from .. import engines
from ..factory import Trusted, padded, tiny_drafter, tiny_target
from ..sizes import Sizes

pytestmark = pytest.mark.filterwarnings("ignore:.*own forward")
SAMPLED = {"do_sample": True, "temperature": 1.0, "mixture_weight": 0.3, "seed": 5}
BOTH = pytest.mark.parametrize("masked", [True, False], ids=["mask", "no mask"])
BAD = 9


def hooked(target):
    """Puts it on its own forward. Returns it, and a list that gains the arguments of each pass."""
    passes = []
    target.register_forward_pre_hook(Trusted(lambda _, args, kwargs: passes.append(kwargs)), with_kwargs=True)
    return target, passes


def own_forward(masked, layers=2):
    window = None if masked else 5
    target, passes = hooked(tiny_target(family="mistral", num_hidden_layers=layers, sliding_window=window))
    assert (route.read(target).route.best_path is None) == masked
    return target, passes


def begun(target, prompts, **options):
    draft, inputs = tiny_drafter(), padded(prompts)
    request = engines.request_for(target, inputs.pop("input_ids"), draft, **inputs, **SAMPLED | options)
    engine = engines.engine_for(target, draft, request)
    with torch.no_grad():
        engines.begin(engine, request)
    return engine


@torch.no_grad()
def assert_every_window_is_fresh(target, prompts, **options):
    """Each round's rows equal those of a pass with no cache. Returns the winners and the NaN rows."""
    engine, winners, spoilt = begun(target, prompts, **options), set(), 0
    score, scored = engine.method.target.model.score, []

    def watched(state, ids, layout):
        scored[:] = layout.split(ids), layout.split(logits := score(state, ids, layout))
        return logits

    engine.method.target.model.score = watched
    while engine.busy:
        before, after, *_ = engine.step()
        for b in before.active.nonzero()[0]:
            length, (windows, found) = before.length[b], (x[b] for x in scored)
            ids = torch.cat(
                [engine.method.state.token_ids[b, : length - 1].expand(len(windows), -1), windows], 1
            )
            for i in range(min(windows.shape[1], before.max_length[b] - length)):
                wanted = target(input_ids=ids[:, : length + i], use_cache=False).logits[:, -1]
                torch.testing.assert_close(found[:, i], wanted, atol=1e-4, rtol=1e-4, equal_nan=True)
            winners.add(int(after.winner[b]))
            spoilt += int(found.isnan().any(-1).sum())
    return winners, spoilt


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(forward_target, "PIECE_ROWS", 9)
    monkeypatch.setattr(forward_target, "BATCH_TOKENS", 36)


FEW = {"n_parallel_samples": 7, "verify_window_size": 3, "max_new_tokens": 12}
PROMPTS = [[3, 1, 4, 1, 5], [2]]


@BOTH
@pytest.mark.parametrize("overflows", [False, True])
def test_windows_in_pieces_have_the_logits_of_a_fresh_pass(small_pieces, masked, overflows):
    target, options = own_forward(masked)[0], FEW
    if overflows:
        target.model.embed_tokens.weight.data[BAD] = torch.inf
        options = FEW | {"suppress_tokens": [BAD]}
    winners, spoilt = assert_every_window_is_fresh(target, PROMPTS, **options)
    assert len(winners) > 3 and (spoilt > 0) == overflows


def test_so_do_those_of_a_model_that_rereads_its_text(small_pieces):
    target = tiny_target(family="lfm2", layer_types=["conv", "full_attention"], num_hidden_layers=2)
    assert len(assert_every_window_is_fresh(target, PROMPTS, **FEW)[0]) > 3


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", abilities.TREE_FAMILIES)
def test_every_family_that_takes_a_mask_with_more_rows_than_it_has_positions(family, attention):
    settings = {"mistral": {"sliding_window": None}, "opt": {"word_embed_proj_dim": 32, "ffn_dim": 32}}
    target = tiny_target(family=family, max_position_embeddings=16, **settings.get(family, {}))
    target.set_attn_implementation(attention)
    target, passes = hooked(target)
    assert_every_window_is_fresh(target, PROMPTS[:1], **FEW | {"max_new_tokens": 6})
    assert any(each["input_ids"].shape == (1, 21) for each in passes)


@BOTH
def test_sixteen_windows_make_no_copies_of_the_cache(masked):
    layers, length = 24, 400
    target, _ = own_forward(masked, layers)
    engine = begun(target, [[1] * length], n_parallel_samples=16, verify_window_size=2, max_new_tokens=8)
    with torch.no_grad(), Sizes() as sizes:
        engine.step()
    # The round replaces the one cache. A batch adds 16 of one layer, and as many again for each query head.
    assert sizes.peak < (2 if masked else 4) * (layers * 2 * length * 16 * 4)


@BOTH
def test_passes_stay_small_with_the_most_candidates(masked):
    (target, passes), length = own_forward(masked), 300
    engine = begun(target, [[1] * length], n_parallel_samples=256, verify_window_size=8, max_new_tokens=8)
    passes.clear()
    with torch.no_grad():
        engine.step()
    assert sum(each["input_ids"].numel() for each in passes) == 256 * 8
    if masked:
        assert {each["attention_mask"].shape for each in passes} == {(1, 1, 512, length - 1 + 512)}
    else:
        assert max(each["attention_mask"].numel() for each in passes) <= 2**15


@BOTH
def test_a_reused_prefix_gives_the_same_tokens(masked):
    target, options = own_forward(masked)[0], SAMPLED | FEW | {"draft_model": tiny_drafter()}
    text = fast_generate(target, **padded(PROMPTS[:1]), **options, reuse_prefix=True)
    inputs = padded(text.tolist()) | options | {"return_dict_in_generate": True}
    reused, fresh = (fast_generate(target, **inputs, reuse_prefix=reuse) for reuse in (True, False))
    assert torch.equal(reused.sequences, fresh.sequences) and reused.stats.reused_tokens == text.shape[1] - 1
