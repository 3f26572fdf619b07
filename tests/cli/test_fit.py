"""A named pair is sized from its configs: it is placed where it fits, or refused before any weights."""

import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers

from bench.models import random_qwen3_pair
from poebridge_fast import devices, load_draft_model, presets, toy
from poebridge_fast.cli import placement
from poebridge_fast.cli.main import build_parser, main
from poebridge_fast.models.checkpoints.checkpoint import Checkpoint
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.models.memory import WORKING_BYTES, measure
from poebridge_fast.models.weights.formats import INT4
from poebridge_fast.models.weights.quantized import quantize

from .. import hub, machines
from ..checkpoints import edit_json

# In bfloat16, WIDE takes a toy model to 10.4 GB, and NARROWER the block drafter to a few GB.
WIDE = {"intermediate_size": 6_000_000}
NARROWER = {"intermediate_size": 3_000_000}


@pytest.fixture
def pair(tmp_path):
    """Folders without weights; `changes` go into the target's config."""

    def make(draft=toy.DRAFT, **changes):
        for role, folder in (("draft", draft), ("target", toy.TARGET)):
            ignore = shutil.ignore_patterns("*.safetensors")
            shutil.copytree(folder, tmp_path / role, ignore=ignore, copy_function=shutil.copyfile)
        edit_json(tmp_path / "draft/config.json", **NARROWER if draft == toy.BLOCK_DRAFT else WIDE)
        edit_json(tmp_path / "target/config.json", **WIDE | changes)
        return str(tmp_path / "draft"), str(tmp_path / "target")

    return make


@pytest.fixture
def memory(monkeypatch, tmp_path):
    machines.with_cgroups(monkeypatch, tmp_path / "cgroups", {})

    def set_to(gb, swap_gb=0):
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=gb * 10**9))
        monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=swap_gb * 10**9))

    return set_to


def places(names, *flags):
    args = build_parser().parse_args(["generate", "x", *flags])
    return [model.device for model in placement.place(args, names)]


@pytest.mark.parametrize(
    ("free_gb", "flags", "want"),
    [
        ([24, 24], [], ["cuda:0", "cuda:0"]),
        ([16, 24], [], ["cuda:1", "cuda:1"]),
        ([16, 16], [], ["cuda:1", "cuda:0"]),
        ([16, 16], ["--device", "cuda"], ["cuda:1", "cuda:0"]),
        ([21], [], ["cuda:0", "cuda:0"]),  # the weights alone fit
        ([11, 11], [], ["cuda:1", "cuda:0"]),
        ([24, 24], ["--dtype", "float32"], ["cuda:1", "cuda:0"]),
        ([16], ["--draft-quantize", "fp8"], ["cuda:0", "cuda:0"]),
        ([16], ["--draft-device", "cpu"], ["cpu", "cuda:0"]),
    ],
)
def test_a_pair_is_split_only_if_it_must_be(monkeypatch, pair, memory, free_gb, flags, want):
    machines.with_gpus(monkeypatch, free_gb)
    memory(32)
    assert places(pair(), *flags) == want


@pytest.mark.parametrize("command", ["generate x", "compare", "eval --preset toy", "sweep --preset toy"])
def test_a_pair_that_cannot_fit_is_refused_before_its_weights(monkeypatch, capsys, tmp_path, pair, command):
    if "preset" in command:
        pytest.importorskip("lm_eval")
    machines.with_gpus(monkeypatch, [16])
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("read"))
    monkeypatch.chdir(tmp_path)
    draft, target = pair()
    assert main([*command.split(), "--draft", draft, "--target", target]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "need 20.7 GB on cuda:0, which has 16.0 GB free" in line
    assert all(way in line for way in ("--device cpu", "--dtype", "a smaller pair"))


def test_a_device_that_is_named_is_kept_to(monkeypatch, pair):
    machines.with_gpus(monkeypatch, [80, 16])
    with pytest.raises(ValueError, match=r"20\.7 GB on cuda:1, which has 16\.0 GB free"):
        places(pair(), "--device", "cuda:1")


def test_a_block_drafter_stays_with_its_target(monkeypatch, pair):
    names = pair(toy.BLOCK_DRAFT)
    machines.with_gpus(monkeypatch, [11, 11])
    with pytest.raises(ValueError, match="do not fit"):
        places(names)
    machines.with_gpus(monkeypatch, [40, 40])
    assert places(names, "--draft-device", "cuda:1") == ["cuda:1", "cuda:1"]
    with pytest.raises(ValueError, match="must be on its target's device"):
        places(names, "--draft-device", "cuda:1", "--device", "cuda:0")


@pytest.mark.parametrize(
    "changes", [{"quantization_config": {"quant_method": "gptq"}}, {"model_type": "unheard-of"}], ids=str
)
def test_a_pair_of_unknown_size_is_not_refused(monkeypatch, pair, changes):
    machines.with_gpus(monkeypatch, [1, 1])
    assert places(pair(**changes)) == ["cuda:0", "cuda:0"]


def test_a_config_that_names_no_dtype_is_not_taken_for_float32(monkeypatch, pair):
    machines.with_gpus(monkeypatch, [21])
    assert places(pair(torch_dtype=None)) == ["cuda:0", "cuda:0"]


def test_a_card_that_cannot_be_asked_is_passed_over(monkeypatch, pair):
    def mem_get_info(device):
        if device == "cuda:1":
            raise RuntimeError("CUDA error: out of memory")
        return 21e9, 24e9

    machines.with_gpus(monkeypatch, [21, 0])
    monkeypatch.setattr(torch.cuda, "mem_get_info", mem_get_info)
    assert places(pair()) == ["cuda:0", "cuda:0"]


def test_a_cpu_is_held_to_its_memory_and_swap(pair, memory):
    names, flags = pair(), ("--device", "cpu", "--dtype", "float32", "--draft-quantize", "none")
    memory(32, swap_gb=16)
    assert places(names, *flags) == ["cpu", "cpu"]
    memory(32)
    assert places(names, "--device", "cpu") == places(names, *flags, "--quantize", "int4") == ["cpu", "cpu"]
    refusal = r"41\.5 GB on cpu, which has 32\.0 GB of memory and swap\. Try --quantize int4, --dtype"
    with pytest.raises(ValueError, match=refusal):
        places(names, *flags)


@pytest.mark.parametrize(
    ("files", "gb"),
    [
        ({"memory.max": "max", "other/memory.max": 1e9}, 48),
        ({"memory.max": 8e9}, 24),
        ({"memory.max": 8e9, "memory.swap.max": 0}, 8),
        ({"job/memory.max": 6e9, "job/step/memory.max": "max", "job/step/memory.swap.max": 1e9}, 7),
        ({"memory/memory.limit_in_bytes": 8e9, "memory/memory.memsw.limit_in_bytes": 9e9}, 9),
        ({"memory/job/memory.limit_in_bytes": 2e9}, 18),
    ],
)
def test_a_cpus_room_is_within_its_containers_limits(monkeypatch, tmp_path, memory, files, gb):
    memory(32, swap_gb=16)
    machines.with_cgroups(monkeypatch, tmp_path, files)
    assert devices.room("cpu") == devices.room("cpu:0") == gb * 1e9


def test_the_doctor_and_the_commands_agree_on_what_fits_a_container(
    monkeypatch, capsys, tmp_path, pair, memory
):
    memory(64)
    machines.with_cgroups(monkeypatch, tmp_path, {"memory.max": 8e9})
    target = pair()[1]
    for flags, needs, code in [
        ((), "10.4 GB of weights in bfloat16", 1),
        (("--quantize", "int8"), "5.5 GB of weights in int8", 0),
    ]:
        assert main(["doctor", "--target", target, "--device", "cpu", *flags]) == code
        out = capsys.readouterr().out
        assert needs in out and "8.0 GB of memory and swap" in out and ("it fits" in out) != code
    assert places((target,), "--device", "cpu", "--quantize", "int8") == ["cpu"]
    with pytest.raises(ValueError, match=r"10\.4 GB on cpu, which has 8\.0 GB"):
        places((target,), "--device", "cpu")


def test_choosing_the_default_pair_reads_no_checkpoint(monkeypatch):
    monkeypatch.setattr(Checkpoint, "__init__", lambda *_: pytest.fail("it asked the hub"))
    for free_gb in ([], [24], [80]):
        machines.with_gpus(monkeypatch, free_gb)
        assert places(None) == ["cuda:0" if free_gb else "cpu"] * 2


@pytest.mark.download
@pytest.mark.parametrize("name", presets.SMOL)
def test_the_default_pairs_shapes_are_those_of_their_configs(name):
    try:
        settings = Checkpoint(name).settings
    except ValueError:
        pytest.skip(f"{name} is not cached, and does not download")
    assert presets.DEFAULT_CONFIGS[name].items() <= settings.items()


def test_the_papers_pair_by_name_is_refused_like_any_other(monkeypatch):
    machines.with_gpus(monkeypatch, [24])
    with pytest.raises(ValueError, match=r"30\.5 GB on cuda:0"):
        places(presets.PAPER)
    assert places(presets.PAPER[1:]) == ["cuda:0"]


def test_qwen3_8b_in_int4_fits_a_12_gb_gpu_with_its_drafter(monkeypatch, tmp_path):
    """Such a GPU has 12.9e9 bytes. A desktop and CUDA itself are taken to leave 11.5e9."""
    meta, names = torch.device("meta"), (str(tmp_path / "draft"), str(tmp_path / "target"))
    model, draft, _ = random_qwen3_pair("8b", "block", meta)
    draft.model.config.architectures = ["DFlashDraftModel"]
    for config, name in zip((draft.model.config, model.config), names, strict=True):
        config.save_pretrained(name)
    quantize(model, INT4, meta)
    weights = sum(p.nbytes for each in (model, draft) for p in each.parameters())
    reckoned = measure(names[0], True).weight_bytes("cpu", None, "none")
    reckoned += measure(names[1], False).weight_bytes("cpu", None, "int4")
    assert reckoned == pytest.approx(weights, rel=1e-3)
    layers = model.config.num_hidden_layers + draft.model.config.num_hidden_layers
    token = layers * 2 * model.config.num_key_value_heads * model.config.head_dim * 2  # in both caches
    assert weights + max(WORKING_BYTES, 1e9 + 16384 * token) < 11.5e9

    machines.with_gpus(monkeypatch, [11.5])
    assert places(names, "--quantize", "int4") == ["cuda:0", "cuda:0"]
    with pytest.raises(ValueError, match="do not fit"):
        places(names)


def test_eval_passes_on_a_split_but_not_under_accelerate(monkeypatch, capsys, pair):
    harness = pytest.importorskip("poebridge_fast.evaluation.harness")

    def report(*_, device=None, draft_device=None, **__):
        raise RuntimeError(f"on {draft_device} and {device}")

    monkeypatch.setattr(harness, "PoeBridgeLM", report)
    draft, target = pair()

    def error(free_gb):
        machines.with_gpus(monkeypatch, free_gb)
        assert main(["eval", "--preset", "toy", "--draft", draft, "--target", target]) == 1
        return capsys.readouterr().err

    assert "on cuda:1 and cuda:0" in error([16, 16])
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "on None and None" in error([24] * 4)
    assert "20.7 GB on cuda:1" in error([16] * 4)


@pytest.mark.parametrize(
    "name",
    [toy.DRAFT, toy.BLOCK_DRAFT, toy.TARGET, pytest.param(presets.SMALL[0], marks=pytest.mark.download)],
    ids=["masked", "block", "causal", "roberta"],
)
def test_a_drafters_size_is_that_of_its_loaded_weights(name):
    draft = load_draft_model(
        hub.require(name) if name in presets.SMALL else name, "cpu", "float32", quantize="none"
    )
    loaded = sum(p.nbytes for p in draft.parameters())
    assert measure(name, True).weight_bytes("cpu", "float32", "none") == loaded


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_a_quantised_drafters_size_is_known_but_for_its_norms_and_padding(quantize):
    loaded = sum(p.nbytes for p in load_draft_model(toy.TARGET, "cpu", quantize=quantize).parameters())
    assert 0.99 * loaded < measure(toy.TARGET, True).weight_bytes("cpu", None, quantize) <= loaded


def test_fp8_halves_the_layers_but_not_the_embedding_or_head():
    model, _ = load_with_tokenizer(toy.TARGET, "cpu", "bfloat16")
    whole = sum(p.nbytes for p in model.parameters())
    weights = [m.weight for m in model.model.layers.modules() if isinstance(m, torch.nn.Linear)]
    saved = sum(weight.nbytes // 2 - 4 * len(weight) for weight in weights)  # each row gains a scale
    assert measure("toy", False).weight_bytes("cpu", "auto", None) == whole
    assert measure(toy.TARGET, True).weight_bytes("cpu", "auto", "fp8") == whole - saved
