"""`output_scores` and `output_logits` are generate()'s."""

import pytest
import torch

from poebridge_fast import fast_generate, poe_bridge
from poebridge_fast.baselines import autoregressive_generate, diffusion_generate

from ..engines import request_for
from ..factory import padded, scripted_drafter, tiny_drafter, tiny_target

BOTH = pytest.mark.parametrize("tree_size", [0, 12], ids=["windows", "tree"])
WANTED = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
PROMPTS = [[3, 1, 4, 1, 5], [9, 2]]


@BOTH
@pytest.mark.parametrize(
    "processors", [{}, {"suppress_tokens": [2], "min_new_tokens": 3}, {"no_repeat_ngram_size": 2}], ids=str
)
def test_greedy_rows_equal_generates_until_each_sequence_ends(processors, tree_size):
    target = tiny_target()
    arguments = padded(PROMPTS) | WANTED | processors | {"max_new_tokens": 10, "pad_token_id": 0}
    arguments["eos_token_id"] = int(target.generate(**arguments).sequences[1, 9])
    expected = target.generate(**arguments)
    draft = scripted_drafter(expected.sequences[0].tolist() + [0] * 10)
    found = fast_generate(target, draft_model=draft, mixture_weight=0, tree_size=tree_size, **arguments)
    assert found.sequences.tolist() == expected.sequences.tolist()
    ends = (expected.sequences[:, 5:] == arguments["eos_token_id"]).T
    live = ends.cumsum(0) == ends
    live |= (ends.cumsum(0) == 1) & ends
    for ours, theirs in ((found.scores, expected.scores), (found.logits, expected.logits)):
        torch.testing.assert_close(torch.stack(ours), torch.where(live[..., None], torch.stack(theirs), 0))


@BOTH
def test_transition_scores_are_the_targets_for_the_winners_tokens(backend, device, tree_size):
    target, draft = tiny_target().to(device), tiny_drafter().to(device)
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 9, "repetition_penalty": 1.3}
    inputs, rounds = padded(PROMPTS[:1], device=device) | WANTED | sampling, []
    found = fast_generate(
        target, **inputs, draft_model=draft, max_new_tokens=6, tree_size=tree_size, verify_window_size=3,
        backend=backend, seed=1, trace=rounds.append,
    )  # fmt: skip
    assert any(r.winner > 0 for r in rounds) and any(r.delivered > 1 for r in rounds)
    for i in range(6):
        ids = found.sequences[:, : 5 + i]
        step = target.generate(**inputs | {"input_ids": ids, "attention_mask": ids * 0 + 1}, max_new_tokens=1)
        torch.testing.assert_close((found.scores[i], found.logits[i]), (step.scores[0], step.logits[0]))
    log_p = target.compute_transition_scores(found.sequences, found.logits, normalize_logits=True)
    expected = target(found.sequences).logits[0, 4:-1].log_softmax(-1)[range(6), found.sequences[0, 5:]]
    torch.testing.assert_close(log_p[0], expected)


def test_the_other_entry_points():
    target, draft, inputs = tiny_target(), tiny_drafter(), padded(PROMPTS) | WANTED | {"max_new_tokens": 5}
    expected = target.generate(**inputs).scores
    torch.testing.assert_close(autoregressive_generate(target, **inputs).scores, expected)
    method = poe_bridge(draft, mixture_weight=0)
    torch.testing.assert_close(target.generate(**inputs, custom_generate=method).scores, expected)
    with pytest.raises(ValueError, match="output_scores and output_logits are the target's"):
        diffusion_generate(target, **inputs, draft_model=draft)


def test_a_criterion_sees_the_scores_so_far_and_cuts_them_short():
    target, seen = tiny_target(), []
    inputs = padded(PROMPTS[:1]) | WANTED | {"max_new_tokens": 9}
    draft = scripted_drafter(target.generate(**inputs).sequences[0].tolist())

    def criterion(ids, scores):
        seen.append(len(scores))
        return len(scores) == 4

    found = fast_generate(
        target, **inputs, draft_model=draft, mixture_weight=0, stopping_criteria=[criterion]
    )
    assert seen == [1, 2, 3, 4] and len(found.scores) == len(found.logits) == 4 and found.stats.rounds == 1


def test_nothing_is_kept_unless_it_is_returned():
    target, inputs = tiny_target(), padded(PROMPTS) | {"max_new_tokens": 2}
    assert not request_for(target, **inputs, output_scores=True).workload.keeps_logits
    assert not request_for(target, **inputs, return_dict_in_generate=True).workload.keeps_logits
    found = fast_generate(target, **inputs | WANTED | {"output_scores": False}, draft_model=tiny_drafter())
    assert found.scores is None and len(found.logits) == 2
