"""draft, verify and select against the reference: natively on a GPU, in the interpreter, and in PyTorch."""

import math

import pytest
import torch

from poebridge_fast import ops, reference
from poebridge_fast.reference import Truncation
from poebridge_fast.selfcheck.tolerance import Disagreement
from poebridge_fast.selfcheck.windows import check_round

LADDER = [0.4, 1.0]
TRUNCATIONS = {
    "none": Truncation(),
    "top_k": Truncation(top_k=5),
    "top_p": Truncation(top_p=0.9),
    "min_p": Truncation(min_p=0.05),
    "all": Truncation(40, 0.8, 0.02),
}


def logits(device, batch=1, candidates=2, window=3, vocab=300, width=None, dtype=torch.float32, spread=3.0):
    """Two models that mostly agree. The padding is NaN, so reading it shows."""
    d = torch.randn(batch, window, width or vocab) * spread
    a = d[:, None] + 0.2 * spread * torch.randn(batch, candidates, window, width or vocab)
    d[..., vocab:], a[..., vocab:] = math.nan, math.nan
    return d.to(device, dtype)[..., :vocab], a.to(device, dtype)[..., :vocab]


def run(d, a, backend, temperatures=LADDER, u=0.5, **settings):
    sampling = ops.Sampling(temperatures, device=d.device, **settings)
    uniforms = torch.full(a.shape[:3], u, device=d.device)
    drafted = ops.draft(d, uniforms, sampling, backend=backend)
    return drafted, ops.verify(d, a, drafted, uniforms, uniforms[..., 0], sampling, backend=backend)


@pytest.mark.parametrize("truncation", TRUNCATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_round_matches_reference(backend, device, truncation, dtype):
    d, a = logits(device, batch=2, vocab=1100, width=1120, dtype=dtype)
    a[0, :, 1] *= -1  # the models disagree here, so there is something to correct
    verdict = check_round(d, a, LADDER, w=0.3, truncation=TRUNCATIONS[truncation], backend=backend)
    assert verdict.corrected.any() and verdict.lengths.max() > 1


@pytest.mark.parametrize(
    "truncation", [Truncation(), Truncation(top_p=0.95), Truncation(top_k=50)], ids=["none", "top_p", "top_k"]
)
def test_the_papers_vocabulary(backend, device, truncation):
    candidates, window = (4, 8) if device.type == "cuda" else (1, 2)
    d, a = logits(device, 1, candidates, window, 151_667, 152_064, torch.bfloat16)
    d[:, 0, -1] = a[:, :, 0, -1] = 40  # the last real token must be within reach
    verdict = check_round(
        d, a, [0.7, 0.533, 0.367, 0.2][:candidates], w=0.3, truncation=truncation, backend=backend
    )
    assert (verdict.tokens[..., 0] == 151_666).all()


@pytest.mark.parametrize(
    "truncation",
    [
        Truncation(top_p=0.95),
        Truncation(3000, 0.9),
        Truncation(top_k=10**9),
        Truncation(top_p=0),
        Truncation(min_p=1),
    ],
)
def test_flat_rows_where_cuts_keep_many_tokens_or_one(backend, device, truncation):
    d, a = logits(device, window=1, vocab=9001, spread=0.5)
    check_round(d, a, LADDER, w=0.5, truncation=truncation, backend=backend)


@pytest.mark.parametrize("vocab", [1, 2, 17, 128, 129])
def test_small_vocabularies(backend, device, vocab):
    check_round(*logits(device, vocab=vocab), LADDER, w=0.3, truncation=Truncation(3, 0.9), backend=backend)


def test_any_strides(backend, device):
    d, a = logits(device, batch=2, vocab=602)
    check_round(
        d[..., 1:301],
        a.transpose(1, 2).contiguous().transpose(1, 2)[..., 1::2][..., :300],
        LADDER,
        w=0.3,
        backend=backend,
    )


@pytest.mark.parametrize("truncation", TRUNCATIONS)
def test_ties_stay_in(backend, device, truncation):
    d, a = (x.round() for x in logits(device, spread=1.0))
    check_round(d, a, LADDER, w=0.5, truncation=TRUNCATIONS[truncation], backend=backend)


@pytest.mark.parametrize("w", [0, 0.5, 1])
def test_greedy_takes_the_lowest_id(backend, device, w):
    d, a = (x.round().clamp(max=2) for x in logits(device, candidates=1, vocab=3000, spread=1.0))
    drafted, _ = run(d, a, backend, [0.0])
    assert drafted.tokens[:, 0].tolist() == d.cpu().argmax(-1).tolist()
    check_round(d, a, [0.0], w=w, truncation=TRUNCATIONS["all"], backend=backend)


@pytest.mark.parametrize("w", [0, 0.3, 1])
@pytest.mark.parametrize("truncation", ["none", "all"])
def test_minus_infinity_and_an_empty_bridge(backend, device, w, truncation):
    d, a = logits(device, batch=2, vocab=2500)
    d[0, :, 200:2300] = a[0, ..., 100:2100] = -math.inf  # whole tiles
    d[1, :, 1250:] = a[1, ..., :1250] = -math.inf  # nothing in common
    verdict = check_round(d, a, LADDER, w=w, truncation=TRUNCATIONS[truncation], backend=backend)
    assert (verdict.tokens[1, :, 0] >= 1250).all()


@pytest.mark.parametrize("scale", [1e4, 1e30])
def test_extreme_logits(backend, device, scale):
    d, a = logits(device, spread=scale)
    d[..., ::3] = torch.finfo(torch.float32).min
    check_round(d, a, [1e-3, 50.0], w=0, truncation=TRUNCATIONS["all"], backend=backend)


def test_limits_and_stop_ids_end_a_chunk(backend, device):
    d = torch.eye(8, device=device)[None, :4].repeat(4, 1, 1) * 50
    d[3] = d[3].roll(4, -1)
    a = d[:, None].repeat(1, 2, 1, 1)
    verdict = check_round(d, a, LADDER, w=0.3, limits=[0, 1, 9, 4], stop_ids=[5], backend=backend)
    assert verdict.tokens[:, 0].tolist() == [[-1] * 4, [0, -1, -1, -1], [0, 1, 2, 3], [4, 5, -1, -1]]


def test_a_window_and_candidates_beyond_one_block(backend, device):
    d, _ = logits(device, window=33, vocab=5)
    assert check_round(d, d[:, None], [1.0], w=0.3, backend=backend).lengths.item() == 33
    log_weights = torch.full((1, 40), -math.inf, device=device)
    log_weights[0, 37] = -500
    assert ops.select(log_weights, torch.rand(1, device=device), backend=backend).item() == 37


@pytest.mark.parametrize("u", [0.0, 1 - 2**-24])
def test_edge_uniforms_never_draw_an_impossible_token(backend, device, u):
    d, a = logits(device, vocab=2500)
    for x in (d, a):
        x[..., :1100] = x[..., 1400:] = -math.inf
    drafted, verdict = run(d, a, backend, u=u)
    assert ((drafted.tokens >= 1100) & (drafted.tokens < 1400)).all()
    assert verdict.log_b.isfinite().all()


@pytest.mark.parametrize("model", ["drafter", "target"])
@pytest.mark.parametrize("fault", ["nan", "inf", "empty"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"top_p": 0.9, "mixture_weight": 1}, {"temperatures": [0.0] * 2}],
    ids=["plain", "cut", "greedy"],
)
def test_broken_rows_count_only_inside_a_chunk(backend, device, model, fault, settings):
    d = torch.eye(200, device=device)[None, :2].repeat(2, 1, 1) * 50
    a = d[:, None].repeat(1, 2, 1, 1)
    a[1, :, 0, 0] = -math.inf  # sequence 1 is corrected before the broken row
    row = d[:, 1] if model == "drafter" else a[:, :, 1]
    if fault == "empty":
        row.fill_(-math.inf)
    else:
        row[..., 150] = float(fault)
    _, verdict = run(d, a, backend, **settings)
    assert verdict.broken.tolist() == [[1 if model == "drafter" else 2] * 2, [0, 0]]
    assert verdict.tokens[0].tolist() == [[0, -1]] * 2


def test_select_follows_the_weights(backend, device):
    log_weights = torch.tensor([[1.0, 0, 3]] * 3 + [[0.0] * 3], device=device).log()
    u = torch.tensor([0.0, 0.24, 0.26, 0.9], device=device)
    assert ops.select(log_weights, u, backend=backend).tolist() == [0, 0, 2, 0]


@pytest.mark.gpu
def test_offsets_past_int32(device):
    rows = torch.empty(15_000, 152_064, dtype=torch.bfloat16, device=device)
    d, a = logits(device, 3, 2, 1, 151_667, dtype=torch.bfloat16)
    far_d, far_a = rows[::7499, None, :151_667], rows.view(3, 2, 2500, -1)[:, :, -3:-2, :151_667]
    check_round(far_d.copy_(d), far_a.copy_(a), LADDER, w=0.3, backend="triton")


@pytest.mark.parametrize("planted", ["bridge", "distribution"])
def test_the_comparison_notices_a_small_error(monkeypatch, planted):
    true = getattr(reference, planted)
    monkeypatch.setattr(reference, planted, lambda x, *rest: true(x * 1.02, *rest))
    with pytest.raises(Disagreement):
        check_round(*logits("cpu"), LADDER, w=0.3, backend="torch")


def test_bad_arguments_are_named():
    d, a = logits("cpu")
    sampling, u = ops.Sampling(LADDER), torch.rand(1, 2, 3)
    drafted = ops.draft(d, u, sampling)
    for name, call in [
        ("uniforms", lambda: ops.draft(d, u.bfloat16(), sampling)),
        ("uniforms", lambda: ops.draft(d, u[:, :1], sampling)),
        ("draft_logits", lambda: ops.draft(d[0], u, sampling)),
        ("sampling", lambda: ops.draft(d, u, 0.7)),
        ("backend", lambda: ops.draft(d, u, sampling, backend="cuda")),
        ("target_logits", lambda: ops.verify(d, a[..., :-1], drafted, u, u[..., 0], sampling)),
        ("drafted", lambda: ops.verify(d, a, drafted.tokens, u, u[..., 0], sampling)),
        ("stops", lambda: ops.verify(d, a, drafted, u, u[..., 0], sampling, stops=torch.tensor([3]))),
        ("log_weights", lambda: ops.select([0.0], u)),
        ("temperatures", lambda: ops.Sampling([math.nan])),
        ("top_p", lambda: ops.Sampling([1.0], top_p=1.5)),
    ]:
        with pytest.raises((TypeError, ValueError), match=name):
            call()


@pytest.mark.parametrize("truncation", ["none", "all"])
@pytest.mark.parametrize("vocab", [300, 9001], ids=["one group", "whole groups"])
def test_the_drafter_drops_out_where_the_target_wants_a_token_that_it_lacks(
    backend, device, truncation, vocab
):
    d, a = logits(device, batch=2, vocab=vocab)
    d[..., 7], d[:, :, 0], a[..., 0], a[..., 7] = -math.inf, 40, 40, 0
    # A tenth is 2.303 below the best. Each candidate has its own rows.
    a[0, 0, 1, 7], a[0, 1, 1, 7], a[1, 1, 0, 7], a[1, 0, 2, 7] = 37.8, 37.6, 60, 60
    verdict = check_round(
        d, a, LADDER, w=0.3, truncation=TRUNCATIONS[truncation], lacking=[299, 7], backend=backend
    )
    assert verdict.tokens[1].tolist() == [[0, 0, 7], [7, -1, -1]]
    assert verdict.log_b[0, 1, 1] == pytest.approx(0, abs=1e-6)
    assert verdict.log_b[0, 0, 1] == verdict.log_p[0, 0, 1] and (
        truncation == "all" or verdict.log_b[0, 0, 1] < -1e-3
    )


@pytest.mark.parametrize("lacking", [[300], [-1], [0.5], 3], ids=str)
def test_lacking_must_be_ids_of_the_vocabulary(lacking):
    with pytest.raises((ValueError, TypeError), match="lacking must"):
        run(*logits("cpu"), "torch", lacking=lacking)
