"""Candidates, as the trace shows them: the temperature ladder, weights, and both selection rules."""

import math

import pytest
import torch

from poebridge_fast import fast_generate, reference
from poebridge_fast.config import Options

from ..factory import counting_pair, padded, scripted_drafter, tabular, tiny_drafter, tiny_target

PROMPTS = [[3, 1, 4], [5]]


@pytest.mark.parametrize(
    ("options", "temperature", "ladder"),
    [
        ({}, 0.2, [0.2, 0.367, 0.533, 0.7]),
        ({"n_low_temp_samples": 2}, 0.2, [0.2, 0.2, 0.45, 0.7]),
        ({"n_low_temp_samples": 0}, 0.3, [0.4, 0.5, 0.6, 0.7]),
        ({"n_low_temp_samples": 4}, 0.2, [0.2] * 4),
        ({"anneal_temp": False}, 0.2, [0.2, 0.7, 0.7, 0.7]),
        ({"high_temperature": None}, 0.2, [0.2] * 4),
        ({}, 1.0, [1.0] * 4),
        ({"n_parallel_samples": 1}, 0.2, [0.2]),
        ({"mixture_weight": 0}, 0.2, [0.2]),
        ({}, 0, [0]),
    ],
)
def test_the_temperature_ladder(options, temperature, ladder):
    assert Options(**options).temperatures(temperature) == pytest.approx(ladder, abs=5e-4)


def traced(target, draft, prompts=PROMPTS, **arguments):
    rounds = []
    defaults = {"do_sample": True, "top_k": 0, "temperature": 0.6, "high_temperature": 1.5, "seed": 1}
    defaults |= {"mixture_weight": 0.5, "verify_window_size": 3, "max_lookahead": 5, "max_new_tokens": 14}
    out = fast_generate(
        target, **padded(prompts), draft_model=draft, return_dict_in_generate=True, trace=rounds.append,
        **defaults | arguments,
    )  # fmt: skip
    return out, rounds


def chunk(candidate):
    return candidate.draft[: candidate.kept] + [candidate.correction] * (candidate.correction is not None)


@torch.no_grad()
def replayed(target, draft, rounds):
    """Each round of `traced` with, for each candidate, the rows d and a along its chunk."""
    texts, passes = [list(prompt) for prompt in PROMPTS], [[], []]
    for r in rounds:
        text = texts[r.row]
        assert r.position == len(text) - len(PROMPTS[r.row])
        if len(passes[r.row]) == 0:
            masks = [draft.mask_id] * min(5, 14 - r.position)
            passes[r.row] = draft(torch.tensor([text + masks]))[0, len(text) - 1 : -1, :12]
        d = passes[r.row]
        assert all(len(c.draft) == min(3, len(d)) for c in r.candidates)
        a = [target(torch.tensor([text + chunk(c)])).logits[0, len(text) - 1 : -1] for c in r.candidates]
        yield r, [list(zip(chunk(c), d, rows, strict=False)) for c, rows in zip(r.candidates, a, strict=True)]
        winner = r.candidates[r.winner]
        text += chunk(winner)
        passes[r.row] = d[3:] if winner.correction is None else []


def test_the_trace_tells_the_output_and_the_references_weights():
    pair = tiny_target(), tiny_drafter()
    out, rounds = traced(*pair)
    for row in (0, 1):
        told = [token for r in rounds if r.row == row for token in chunk(r.candidates[r.winner])]
        assert told == out.sequences[row, 3:].tolist()
        assert [r.index for r in rounds if r.row == row] == list(range(sum(r.row == row for r in rounds)))
    assert (len(rounds), sum(r.delivered for r in rounds)) == (out.stats.sequence_rounds, 28)

    for r, rows in replayed(*pair, rounds):
        assert [c.temperature for c in r.candidates] == pytest.approx([0.6, 0.9, 1.2, 1.5])
        weights = [
            math.prod(
                float(reference.distribution(a, 0.6)[x] / reference.bridge(d, a, 0.5, c.temperature)[x])
                for x, d, a in steps
            )
            for c, steps in zip(r.candidates, rows, strict=True)
        ]
        shares = [weight / sum(weights) for weight in weights]
        assert [c.log_weight for c in r.candidates] == pytest.approx([*map(math.log, weights)], abs=1e-4)
        assert [c.weight for c in r.candidates] == pytest.approx(shares, abs=1e-4)
        assert r.effective_sample_size == pytest.approx(1 / sum(s * s for s in shares), abs=1e-3)


def test_a_trace_changes_nothing():
    pair = tiny_target(), tiny_drafter()
    arguments = {"do_sample": True, "seed": 1, "max_new_tokens": 8, "draft_model": pair[1], **padded(PROMPTS)}
    assert torch.equal(fast_generate(pair[0], **arguments), fast_generate(pair[0], **arguments, trace=id))


def test_logit_gap_takes_the_highest_mean_gap():
    pair = tiny_target(), tiny_drafter()
    _, rounds = traced(*pair, selection="logit_gap")
    for r, rows in replayed(*pair, rounds):
        gaps = [sum(float(a[x] - d[x]) for x, d, a in steps) / len(steps) for steps in rows]
        assert gaps[r.winner] == pytest.approx(max(gaps), abs=1e-5)
    assert len({r.winner for r in rounds}) > 1


def test_rounds_in_which_every_weight_is_zero_take_candidate_0_and_are_counted():
    target = counting_pair()[0]
    out, rounds = traced(
        target, scripted_drafter([7] * 9), [[0]], mixture_weight=1, top_k=1, max_new_tokens=6
    )
    assert out.sequences.tolist() == [[0, *[7] * 6]]
    assert out.stats.zero_weight_rounds == out.stats.rounds == 3
    for r in rounds:
        assert (r.winner, r.effective_sample_size) == (0, 0)
        assert {(c.weight, c.log_weight) for c in r.candidates} == {(0, -math.inf)}


def test_delivered_leaves_out_what_a_criterion_cut_off():
    _, rounds = traced(*counting_pair(), [[0]], stopping_criteria=[lambda ids, scores: ids[:, -1] == 4])
    assert [(r.candidates[r.winner].kept, r.delivered) for r in rounds] == [(3, 3), (2, 1)]


def test_flat_logits_give_new_draws_in_every_round_candidate_and_row():
    pair = tabular(tiny_target(), torch.zeros(12, 12)), scripted_drafter([0] * 99)
    pair[1].model.table.data.zero_()
    arguments = {"verify_window_size": 10, "max_lookahead": 20, "max_new_tokens": 60}
    out, rounds = traced(*pair, **arguments)
    assert len({tuple(c.draft) for r in rounds for c in r.candidates}) == 2 * 6 * 4
    assert torch.equal(traced(*pair, **arguments)[0].sequences, out.sequences)
    assert not torch.equal(traced(*pair, **arguments, seed=2)[0].sequences, out.sequences)
