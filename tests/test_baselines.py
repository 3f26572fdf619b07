"""The target alone against generate(), and the drafter alone against a plain re-implementation."""

import pytest
import torch

from poebridge_fast import reference
from poebridge_fast.baselines import autoregressive_generate, diffusion_generate

from .factory import Recorder, padded, tiny_drafter, tiny_target
from .oracle import SIGNIFICANCE, p_value

PROMPTS = [[3, 1, 4, 1], [5]]


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize(
    "settings", [{}, {"repetition_penalty": 2.0, "eos_token_id": 7}, {"no_repeat_ngram_size": 2}], ids=str
)
def test_the_target_alone_equals_generate(family, settings):
    target, arguments = tiny_target(family=family), padded(PROMPTS, pad=5) | settings | {"max_new_tokens": 12}
    theirs, ours = Recorder(), Recorder()
    expected = target.generate(**arguments, streamer=theirs)
    out = autoregressive_generate(target, **arguments, streamer=ours, return_dict_in_generate=True)
    assert torch.equal(out.sequences, expected) and ours.calls == theirs.calls
    assert (out.stats.tokens_per_round, out.stats.draft_passes) == (1, 0)


@torch.no_grad()
def rows_by_entropy(draft, text, block, temperature=1.0, truncation=reference.NO_TRUNCATION):
    """(place, distribution) for each mask in the block, lowest entropy first."""
    logits = draft(torch.tensor([text + block]))[0, len(text) - 1 : -1, : draft.mask_id]
    rows = [
        (i, reference.distribution(logits[i], temperature, truncation))
        for i, x in enumerate(block)
        if x == draft.mask_id
    ]
    return sorted(rows, key=lambda row: torch.special.entr(row[1]).sum())


def unmask_greedily(draft, prompt, budget, per_step, lookahead, end):
    """The new tokens, and the number of passes."""
    new, passes = [], 0
    while len(new) < budget:
        block = [draft.mask_id] * min(lookahead, budget - len(new))
        while draft.mask_id in block:
            passes += 1
            for i, p in rows_by_entropy(draft, prompt + new, block)[:per_step]:
                block[i] = int(p.argmax())
            if end in block and draft.mask_id not in block[: block.index(end)]:
                return new + block[: block.index(end) + 1], passes
        new += block
    return new, passes


@pytest.mark.filterwarnings("ignore:.*own forward")
@pytest.mark.parametrize("own_forward", [False, True], ids=["decoder", "own forward"])
@pytest.mark.parametrize(
    ("per_step", "lookahead", "ends"), [(1, 16, False), (2, 5, False), (2, 5, True), (7, 4, True)]
)
def test_the_drafter_alone_unmasks_in_entropy_order(per_step, lookahead, ends, own_forward):
    draft = tiny_drafter(spread=3.0, seed=2, num_hidden_layers=2)
    if own_forward:
        draft.model.register_forward_hook(lambda *_: None)
    end = unmask_greedily(draft, PROMPTS[0], 12, per_step, lookahead, None)[0][6] if ends else None
    expected = [unmask_greedily(draft, prompt, 12, per_step, lookahead, end) for prompt in PROMPTS]
    out = diffusion_generate(
        tiny_target(), **padded(PROMPTS), draft_model=draft, tokens_per_step=per_step,
        max_lookahead=lookahead, max_new_tokens=12, eos_token_id=end, pad_token_id=99,
        return_dict_in_generate=True,
    )  # fmt: skip
    assert [[x for x in row if x != 99] for row in out.sequences[:, 4:].tolist()] == [
        new for new, _ in expected
    ]
    passes = [n for _, n in expected]
    assert (out.stats.rounds, out.stats.sequence_rounds) == (max(passes), sum(passes))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("planted", [False, True], ids=["sound", "planted"])
def test_the_drafter_alone_samples_its_exact_distribution(planted, where):
    draft = tiny_drafter(4)

    def exact(block, mass=1.0):
        if 4 not in block:
            return {tuple(block): mass}
        (i, p), found = rows_by_entropy(draft, [1, 0], block, 1.2, reference.Truncation(top_k=3))[0], {}
        for x in p.nonzero()[:, 0].tolist():
            found |= exact([*block[:i], x, *block[i + 1 :]], mass * float(p[x]))
        return found

    expected = exact([4] * 3)
    out = diffusion_generate(
        tiny_target(4).to(where), **padded([[1, 0]]), draft_model=draft.to(where), max_new_tokens=3,
        tokens_per_step=1 + planted, do_sample=True, temperature=1.2, top_k=3, num_return_sequences=2048,
    )  # fmt: skip
    assert (p_value([tuple(row) for row in out[:, 2:].tolist()], expected) < SIGNIFICANCE) == planted


@pytest.mark.kernels
def test_both_give_the_same_tokens_on_triton(device):
    target, draft = tiny_target().to(device), tiny_drafter().to(device)
    arguments = padded([[3, 1]]) | {"max_new_tokens": 2, "do_sample": True, "seed": 1}
    for generate, extra in ((autoregressive_generate, {}), (diffusion_generate, {"draft_model": draft})):
        ours, theirs = (generate(target, **arguments, **extra, backend=name) for name in ("triton", "torch"))
        assert torch.equal(ours, theirs)
