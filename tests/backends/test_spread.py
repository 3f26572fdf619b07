"""Top-p on flat rows, whose search is spread over many programs: the kept set, and the number of passes."""

import math

import pytest
import torch

from poebridge_fast import ops, reference
from poebridge_fast.reference import Truncation
from poebridge_fast.selfcheck.tree import check_walk
from poebridge_fast.selfcheck.windows import check_round
from poebridge_kernels.layout import RowStats

pytestmark = pytest.mark.kernels
VOCAB = 12_011


def with_outlier(x):
    x[7] = 1.0
    return x


ROWS = {
    "normal": lambda: torch.randn(VOCAB),
    "threshold near zero": lambda: 1e-3 * torch.randn(VOCAB) + 1.6e-3,
    "all negative": lambda: torch.randn(VOCAB) - 300,
    "neighbouring floats": lambda: with_outlier(0.5 + torch.randint(900, (VOCAB,)) * 2.0**-24),
    "every binade": lambda: with_outlier(torch.randn(VOCAB).sign() * 2 ** -(120 * torch.rand(VOCAB))),
    "both zeros": lambda: with_outlier(torch.randint(-1, 2, (VOCAB,)) * torch.randint(2, (VOCAB,)).float()),
    "all equal": lambda: torch.full((VOCAB,), 2.5),
    "half banned": lambda: torch.randn(VOCAB).masked_fill(torch.rand(VOCAB) < 0.5, -math.inf),
}


@pytest.fixture
def jobs(monkeypatch):
    """The jobs of each spread search."""
    from poebridge_kernels.sampling import spread

    found, run = [], spread.run

    def counted(work, *arguments):
        run(work, *arguments)
        found.append(work.jobs[: int(work.count)])

    monkeypatch.setattr(spread, "run", counted)
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ROWS)
def test_the_kept_tokens_are_the_references(device, jobs, name, dtype):
    x = ROWS[name]().to(dtype)
    sampling = ops.Sampling([1.0], top_p=0.93, device=device)
    drafted = ops.draft(
        x.to(device)[None, None], torch.rand(1, 1, 1, device=device), sampling, backend="triton"
    )
    stats, wanted = (
        RowStats(*drafted.rows[0, 0, 0].tolist()),
        reference.distribution(x, 1.0, Truncation(top_p=0.93)),
    )
    assert torch.equal(x.float() >= stats.threshold, wanted > 0)
    assert 1 / stats.sum_exp == pytest.approx(float(wanted.max()), rel=1e-5)
    assert [len(each) for each in jobs] == [1] and jobs[0][0, 1] == 0  # its bracket has closed


@pytest.mark.parametrize(
    "truncation", [Truncation(top_p=0.9), Truncation(min_p=0.02), Truncation(500, 0.9, 0.1)], ids=str
)
def test_flat_and_peaked_rows_side_by_side(device, jobs, truncation):
    d = torch.randn(1, 3, VOCAB) * torch.tensor([0.7, 30, 0.7])[:, None]
    a = d[:, None] + 0.05 * torch.randn(1, 1, 3, VOCAB)
    d[0, 2, ::2] = a[0, 0, 2, 1::2] = -math.inf  # an empty bridge
    check_round(d.to(device), a.to(device), [1.0], w=0.3, truncation=truncation, backend="triton")
    assert [len(each) for each in jobs[:2]] == ([3, 6] if truncation.top_k else [2, 4])  # k exceeds the tiles


@pytest.mark.parametrize("w", [0, 0.4])
def test_walks_on_flat_rows(device, jobs, w):
    d = torch.randn(1, 1, VOCAB).to(device, torch.bfloat16)
    a, tree = torch.randn(1, 2, VOCAB).to(d), ops.build_tree(d, 2, backend="triton")
    check_walk(d, a, tree, [1.0, 0.8], w=w, truncation=Truncation(top_p=0.9), backend="triton")
    assert len(jobs[0]) >= 4


def test_more_jobs_than_programs(device, jobs, monkeypatch):
    from poebridge_kernels.sampling import spread

    monkeypatch.setattr(spread, "PROGRAMS", 2)
    d = torch.randn(1, 3, VOCAB, device=device)
    check_round(d, d[:, None] + 0.01, [1.0], w=0.3, truncation=Truncation(top_p=0.9), backend="triton")
    assert len(jobs[0]) == 3


@pytest.mark.parametrize("top_k", [3, 100, 230])
def test_top_k_among_logits_of_every_size(device, top_k):
    """Halving such a bracket by value sheds one logit a pass, so the search goes on by rank."""
    x = torch.cat([2.0 ** -torch.arange(120.0), -(2.0 ** -torch.arange(120.0))])[torch.randperm(240)]
    sampling = ops.Sampling([1.0], top_k=top_k, device=device)
    drafted = ops.draft(
        x.to(device)[None, None], torch.rand(1, 1, 1, device=device), sampling, backend="triton"
    )
    assert RowStats(*drafted.rows[0, 0, 0]).threshold == x.topk(top_k).values[-1]
