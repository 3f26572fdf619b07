"""A drafted token that overflows in the target harms nothing unless it is kept."""

import pytest
import torch

from poebridge_fast import fast_generate

from ..factory import Trusted, counting_pair, padded, scripted_drafter, tiny_target

pytestmark = pytest.mark.filterwarnings("ignore:.*own forward", "ignore:.*best path")
BOTH = pytest.mark.parametrize("tree_size", [0, 9], ids=["windows", "tree"])
BAD = 9


def overflowing_pair(device, projection):
    """The target counts. The drafter says `BAD` in place of 4, and for that token a projection overflows."""
    target, _ = counting_pair()
    weight = getattr(target.model.layers[0].self_attn, projection).weight.data
    weight[0, BAD] = weight[0, BAD + 16] = 3e4
    text = [0, 1, 2, 3, BAD, *range(5, 12)]
    return target.to(device, torch.float16), scripted_drafter(text).to(device)


def count(target, draft, new, **options):
    inputs = padded([[0, 1]], device=target.device)
    return fast_generate(target, **inputs, draft_model=draft, max_new_tokens=new, **options).tolist()


@BOTH
@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_on_the_decoder(backend, device, projection, tree_size):
    pair, options = overflowing_pair(device, projection), {"backend": backend, "tree_size": tree_size}
    assert pair[0](torch.tensor([[0, BAD]], device=device)).logits.isnan().any()
    assert count(*pair, 5, mixture_weight=0, verify_window_size=6, **options) == [list(range(7))]


@BOTH
@pytest.mark.parametrize("own_forward", [False, True])
def test_with_several_candidates_until_the_token_is_kept(own_forward, tree_size):
    pair = overflowing_pair("cpu", "v_proj")
    if own_forward:
        pair[0].register_forward_hook(Trusted(lambda *_: None))
    options = {"mixture_weight": 0.1, "do_sample": True, "tree_size": tree_size}
    assert count(*pair, 8, **options) == [list(range(10))]
    with pytest.raises(RuntimeError, match=r"the target's logits.*float16"):
        count(*pair, 9, **options)


@pytest.mark.filterwarnings("ignore:each round makes one token")
def test_a_target_with_no_cache_to_roll_back():
    target = tiny_target(family="lfm2", layer_types=["conv", "full_attention"], num_hidden_layers=2)
    inputs = padded([[0, 1]]) | {"max_new_tokens": 6, "suppress_tokens": [BAD]}
    target.model.embed_tokens.weight.data[BAD] = torch.inf
    expected = target.generate(**inputs)[0].tolist()
    draft = scripted_drafter([*expected[:4], BAD, *expected[5:]])
    assert fast_generate(target, **inputs, draft_model=draft, mixture_weight=0).tolist() == [expected]
