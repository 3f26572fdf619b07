"""On the PyTorch path, many or wide windows take no more memory than their rows need."""

from types import SimpleNamespace

import pytest
import torch

from poebridge_fast import fast_generate
from poebridge_fast.backends.pytorch import layers, rows
from poebridge_fast.config import Options
from poebridge_fast.engine import auto_window
from poebridge_fast.engine.sequence import Workload
from poebridge_fast.engine.windows import WindowsMethod
from poebridge_fast.host.engine_cache import kept_engines

from ..backends.test_layer_kernels import check_attention
from ..factory import padded, tiny_drafter, tiny_target
from ..sizes import Sizes

SAMPLED = {"do_sample": True, "temperature": 1.0, "seed": 3}
WIDEST = {"n_parallel_samples": 256, "verify_window_size": 1024, "max_lookahead": 1024}


def generate(pair, prompts=([3, 1, 4], [5]), **options):
    return fast_generate(pair[0], **padded(prompts), draft_model=pair[1], **SAMPLED, **options).tolist()


def tiny_pair(vocab=12):
    return tiny_target(vocab), tiny_drafter(vocab)


@pytest.mark.parametrize("piece_rows", [3, 10, 15])
def test_attention_in_pieces(monkeypatch, piece_rows):
    monkeypatch.setattr(layers, "PIECE_ROWS", piece_rows)
    spans = [(0, 70, 35), (9, 20, 35), (0, 0, 35), (0, 100, 0)]
    out = check_attention(layers.attend, torch.device("cpu"), torch.float32, 35, 5, 16, 105, spans, 1e3)
    assert out.isfinite().all()


def test_no_tensor_grows_with_the_square_of_the_rows():
    options = {"n_parallel_samples": 256, "verify_window_size": 16, "max_new_tokens": 16}
    with Sizes() as sizes:
        generate(tiny_pair(), [[3, 1, 4]], **options)
    assert 0 < sizes.largest <= 256 * 16 * 1024  # a mask of all by all has 4,096 bytes a row


def test_one_token_needs_no_buffers_for_wide_windows():
    pair = tiny_pair()
    with Sizes() as sizes:
        generate(pair, [[3, 1, 4]] * 16, **WIDEST, max_new_tokens=1)
    assert kept_engines(pair[0])[0].method.config.max_rows == 1024
    assert sizes.peak < 32 * 2**20  # one cache for all those windows would take 512 MiB


def test_verify_holds_a_block_of_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(rows, "CPU_BLOCK", 8 * 4096)
    with Sizes() as sizes:
        generate(tiny_pair(4096), [[3, 1, 4]] * 4, n_parallel_samples=256, max_new_tokens=1)
    assert sizes.peak < 2 * (4 * 256 * 4096 * 4)  # twice the target's logits


@pytest.mark.parametrize("window", [32, "auto"])
def test_pieces_blocks_and_narrow_buffers_keep_a_seeds_tokens(monkeypatch, window):
    options, found = {"n_parallel_samples": 6, "verify_window_size": window, "max_new_tokens": 13}, []
    for _ in range(2):
        pair = tiny_pair()
        found.append((generate(pair, **options), kept_engines(pair[0])[0].method.config.max_chunk))
        monkeypatch.setattr(layers, "PIECE_ROWS", 20)
        monkeypatch.setattr(rows, "CPU_BLOCK", 5 * 12)
        monkeypatch.setattr(auto_window, "SPARE_ROWS", 1)
    (tokens, wide), (same, narrow) = found
    assert tokens == same and wide > narrow == 16


def configs(device, budgets, **options):
    models = SimpleNamespace(device=torch.device(device))
    requests = (
        Workload(Options(**options), 1, len(Options(**options).temperatures(1.0)), 1, budget)
        for budget in budgets
    )
    return {WindowsMethod.config_for(models, request) for request in requests}


@pytest.mark.parametrize(("device", "backend"), [("cuda", "auto"), ("cuda", "triton"), ("cpu", "triton")])
def test_with_graphs_one_engine_serves_every_budget(device, backend):
    (config,) = configs(device, (1, 9, 200, 5000), backend=backend, **WIDEST)
    assert config.max_rows == 256 * 1024


@pytest.mark.parametrize("options", [{}, {"n_parallel_samples": 16, "verify_window_size": "auto"}], ids=str)
def test_so_it_does_at_ordinary_sizes_without_them(options):
    assert len(configs("cpu", (1, 9, 200, 5000), **options)) == 1


def test_and_at_large_sizes_similar_budgets_share_one():
    assert sorted(c.max_chunk for c in configs("cpu", range(33, 200), **WIDEST)) == [64, 128, 256]
