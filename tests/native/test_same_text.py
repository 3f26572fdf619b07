"""At w=0, no drafter, tree or batch changes a greedy answer's logits by one bit, in any weight format."""

import pytest
import torch

from poebridge_fast import fast_generate, load_draft_model, load_target, toy
from poebridge_fast.baselines import autoregressive_generate
from poebridge_fast.engine import method
from poebridge_fast.models.drafters.causal import CausalDraftModel

from .. import drafters, factory
from . import models

SHOWN = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False, "pad_token_id": 0}


def same(found, wanted, row=0):
    return torch.equal(torch.stack(found.logits)[:, row], torch.stack(wanted.logits)[:, 0])


@pytest.mark.parametrize("kind", models.KINDS)
def test_with_any_drafter_and_tree(kind, monkeypatch):
    monkeypatch.setattr(method, "HEADROOM", 4)  # so that the caches grow on the way
    target, prompt = models.target(kind), factory.random_prompts(21) | SHOWN | {"max_new_tokens": 40}
    wanted = autoregressive_generate(target, **prompt)
    twin, block, masked = CausalDraftModel(target, None), drafters.tiny_block(target), factory.full_drafter()
    cases = [(draft, size) for draft in (twin, block, None) for size in ("auto", 1, 5, 33)]
    cases += [
        (drafters.tiny_conditioned(name, target), size)
        for name in drafters.CONDITIONED
        for size in ("auto", 9)
    ]
    for draft, size in [*cases, (block, 0), (masked, 0), (masked, 12)]:
        found = fast_generate(target, draft_model=draft, mixture_weight=0, tree_size=size, **prompt)
        assert same(found, wanted), (draft and draft.kind, size)
        assert (draft, size) != (twin, 33) or found.stats.rounds < 25


@pytest.mark.parametrize("kind", ["bfloat16", "int4"])
@pytest.mark.parametrize("drafter", drafters.CONDITIONED)
def test_when_a_conditioned_drafters_guesses_are_kept(kind, drafter):
    """A random drafter is seldom right, unless its tree is wide enough to hold most tokens."""
    target, prompt = models.target(kind), factory.random_prompts(21) | SHOWN | {"max_new_tokens": 24}
    draft = drafters.full(drafter, target)
    found = fast_generate(target, draft_model=draft, tree_size=200, prompt_lookup_num_tokens=0, **prompt)
    assert same(found, autoregressive_generate(target, **prompt)) and found.stats.rounds < 20


@pytest.mark.parametrize("kind", models.KINDS)
@pytest.mark.parametrize("drafter", ["causal", "block", *drafters.CONDITIONED])
def test_in_any_batch_and_after_a_reused_prefix(kind, drafter):
    target, prompts = models.target(kind), [torch.randint(1, 47, (n,)).tolist() for n in (1, 400, 17)]
    draft = CausalDraftModel(target, None) if drafter == "causal" else drafters.full(drafter, target)
    arguments = SHOWN | {"max_new_tokens": 12, "draft_model": draft, "reuse_prefix": True}
    together = fast_generate(target, **factory.padded(prompts), **arguments)
    for row, prompt in enumerate(prompts):
        alone = autoregressive_generate(target, torch.tensor([prompt]), max_new_tokens=12, **SHOWN)
        assert same(together, alone, row)
    longer = together.sequences[1:2]
    resumed = fast_generate(target, longer, attention_mask=torch.ones_like(longer), **arguments)
    cold = autoregressive_generate(
        target, longer, attention_mask=torch.ones_like(longer), max_new_tokens=12, **SHOWN
    )
    assert resumed.stats.reused_tokens > 400 and same(resumed, cold)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_a_seed_gives_one_sampled_text_on_trained_models(quantize):
    target = load_target(toy.TARGET, "cpu", quantize=quantize)
    arguments = {"do_sample": True, "temperature": 1.5, "top_p": 0.95, "seed": 5, "max_new_tokens": 50}
    ids = torch.tensor([[40, 41, 42]])
    wanted = autoregressive_generate(target, ids, **arguments)
    for name in (toy.BLOCK_DRAFT, toy.DSPARK_DRAFT, toy.TARGET):
        for size in ("auto", 3, 40):
            draft = load_draft_model(name, "cpu")
            assert torch.equal(
                fast_generate(target, ids, draft_model=draft, tree_size=size, **arguments), wanted
            )
