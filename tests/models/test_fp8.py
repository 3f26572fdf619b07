"""`quantize="fp8"`: the kernels that quantise, the scaled matmul, and drafters that use them."""

import contextlib
import copy
import math

import pytest
import torch

from poebridge_fast import backends, fast_generate, load_draft_model, toy
from poebridge_fast.models.checkpoints.loading import format_named, load_with_tokenizer
from poebridge_fast.models.drafters.causal import CausalDraftModel
from poebridge_fast.models.fallback import route
from poebridge_fast.models.families import borrowing
from poebridge_fast.models.weights import formats, packing
from poebridge_fast.models.weights.formats import FP8
from poebridge_fast.models.weights.quantized import quantize
from poebridge_fast.toy.problems import chat_prompt

from .. import drafters, engines, factory

HALF_STEP = 2**-4  # of a value, with three bits of mantissa


@pytest.fixture
def run(backend, device):
    try:
        FP8.check_runs_on(device)
    except formats.FormatError as error:
        pytest.skip(str(error))
    return backends.choose(backend, device)


def in_fp8(linear):
    model = torch.nn.ModuleDict({"a_proj": linear})
    quantize(model, FP8, linear.weight.device)
    return model["a_proj"]


def assert_quantised(found, exact):
    exact, peaks = exact.double(), exact.double().abs().amax(-1, keepdim=True)
    torch.testing.assert_close(found.scales.double(), peaks / 448, rtol=1e-6, atol=1e-30)
    error = (found.values.double() * found.scales - exact).abs()
    assert (error <= HALF_STEP * exact.abs() + 2**-10 * found.scales).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("size", [112, 9008])
def test_each_kernel_rounds_what_its_plain_form_gives(run, device, dtype, size):
    x = (torch.randn(2, 3, 2 * size) * torch.tensor([1e-2, 0, 20])[:, None]).to(device, dtype)
    gate, up = x.chunk(2, -1)
    for gelu in (False, True):
        assert_quantised(run.swiglu_fp8(gate, up, gelu), run.swiglu(gate, up, gelu))
    x, weight, residual = gate.contiguous(), up[0, 2].clone(), up.contiguous()
    assert_quantised(run.quantize(x), x)
    other = residual.clone()
    assert_quantised(
        run.add_rms_norm_fp8(x, residual, weight, 1e-6), run.add_rms_norm(x, other, weight, 1e-6)
    )
    assert torch.equal(residual, other)


@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_broken_row_stays_broken_and_spoils_no_other(fault):
    x, linear = torch.randn(2, 32), in_fp8(torch.nn.Linear(32, 16))
    x[0, 3] = fault
    assert linear(x).isfinite().tolist() == [[False] * 16, [True] * 16]


def test_the_product_is_that_of_the_rounded_rows(run, device):
    linear, x = torch.nn.Linear(64, 48).to(device), torch.randn(2, 5, 64).to(device)
    sizes = torch.logspace(-2, 2, 48, device=device)  # so that each row needs its own scale
    linear.weight.data *= sizes[:, None]
    linear.bias.data *= sizes
    with torch.no_grad():
        exact, found = linear(x), in_fp8(linear)(x)
    errors = (found - exact).norm(dim=(0, 1)) / (exact - linear.bias).norm(dim=(0, 1))
    assert errors.min() > 1e-3 and errors.max() < 0.1


def quantised(kind, target):
    if kind == "block":
        draft = drafters.tiny_block(target, intermediate_size=32)
    else:
        draft = (
            drafters.full(kind, target) if kind == "masked" else CausalDraftModel(factory.full_target(), None)
        )
    draft.to(target.device)
    full = copy.deepcopy(draft)
    quantize(draft.model, FP8, target.device)
    packing.pack(draft.model)
    return draft, full


def own_logits(kind, target, draft, ids):
    """For the next token, through the modules' own forwards."""
    if kind == "block":
        return drafters.block_logits(target, draft, ids[0])[0]
    if kind == "causal":
        return draft.model(ids).logits[0, -1]
    return draft(torch.cat([ids, ids.new_full((1, 2), draft.mask_id)], 1))[0, -3]


@pytest.mark.parametrize("kind", ["masked", "block", "causal"])
@torch.no_grad()
def test_the_decoder_gives_what_the_quantised_modules_give(run, device, kind):
    target, prompt = factory.full_target(device=device, layers=1), factory.random_prompts(7, device=device)
    draft, full = quantised(kind, target)
    options = {"backend": run.name, "tree_size": 2, "max_new_tokens": 2, "verify_window_size": 1}
    request = engines.request_for(target, draft=draft, **prompt, **options)
    engine, seen = engines.watched_engine(target, draft, request)
    next(engines.steps(engine, request))
    wanted, unrounded = (own_logits(kind, target, d, prompt["input_ids"])[:-1] for d in (draft, full))
    assert (seen.d[0, 0, :-1] - wanted).norm() < 0.1 * (unrounded - wanted).norm()
    assert kind == "block" or route.read(draft.model, kind == "causal").route.own_forward is None


@pytest.mark.filterwarnings("error:.*swapped")
@pytest.mark.parametrize("name", [toy.DRAFT, toy.BLOCK_DRAFT, toy.TARGET], ids=["masked", "block", "causal"])
def test_at_w_zero_the_tokens_are_those_of_the_full_drafter(name):
    model, tokenizer = load_with_tokenizer(toy.TARGET, "cpu", "float32")
    ids = torch.tensor([tokenizer.encode(chat_prompt(toy.EXAMPLE))])
    arguments = {"mixture_weight": 0, "tree_size": 8, "do_sample": True, "seed": 1, "max_new_tokens": 30}
    full, small = (load_draft_model(name, "cpu", "float32", quantize=how) for how in ("none", "fp8"))
    wanted, found = (
        fast_generate(model, ids, draft_model=draft, return_dict_in_generate=True, **arguments)
        for draft in (full, small)
    )
    assert torch.equal(found.sequences, wanted.sequences) and found.stats.rounds < 15
    assert small.dtype == torch.float32
    assert {p.dtype for n, p in small.named_parameters() if n.endswith("_proj.weight")} == {torch.uint8}


@pytest.mark.parametrize("how", [None, "fp8", "int8", "int4"])
def test_a_converted_drafter_stays_merged(how):
    draft = load_draft_model(toy.DRAFT, "cpu", "float32", quantize=how)
    before = borrowing.borrow(draft.model).layers[0].mlp.gate_up.linears[0].weight
    weights = borrowing.borrow(draft.to(torch.bfloat16).model)
    assert all(
        len(group.linears) == 1
        for layer in weights.layers
        for group in (layer.mixer.inputs, layer.mlp.gate_up)
    )
    assert torch.equal(weights.layers[0].mlp.gate_up.linears[0].weight, before if how else before.bfloat16())
    assert draft.dtype == torch.bfloat16


def test_refusals_name_their_cause(monkeypatch, tmp_path):
    with pytest.raises(
        ValueError, match="quantize must be one of None, 'int8', 'int4', 'fp8', 'none', not 'int2'"
    ):
        load_draft_model(toy.DRAFT, quantize="int2")
    with pytest.raises(ValueError, match=r"multiples of 16, but layers\.0\.mlp\.gate_proj is 24 by"):
        quantize(drafters.tiny_block(factory.full_target()).model, FP8, torch.device("cpu"))
    factory.tiny_target(family="gpt2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"is a gpt2. It takes a Llama"):
        load_draft_model(tmp_path, "cpu", quantize="fp8")

    cast = load_draft_model(toy.DRAFT, "cpu").to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match=r"draft_model is in torch\.float8_e4m3fn.*quantize='fp8'"):
        fast_generate(
            load_with_tokenizer(toy.TARGET, "cpu")[0], torch.tensor([[5]]), draft_model=cast, max_new_tokens=1
        )

    stand_ins = {"is_available": True, "device_count": 1, "get_device_capability": (8, 0)}
    for name, value in (stand_ins | {"get_device_name": "NVIDIA A100"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    with pytest.raises(ValueError, match=r"8\.9 or later .* but cuda is a NVIDIA A100"):
        load_draft_model("no/such-model", quantize="fp8")


@pytest.mark.parametrize(
    ("capability", "version", "matmul", "cause"),
    [
        ((8, 9), "2.11.0+cu128", None, "needs torch 2.12 or later on a NVIDIA GPU"),
        ((8, 9), "2.12.0+cu130", None, None),
        ((9, 0), "2.11.0", None, None),
        ((8, 9), "2.13.0", "raises", r"does not work on cuda:0 .*\(Rowwise scaling is not built\)"),
        ((9, 0), "2.13.0", "zeros", "a trial matmul gave wrong numbers"),
    ],
)
def test_the_torch_version_and_one_trial_matmul_decide_at_load(
    monkeypatch, capability, version, matmul, cause
):
    """The trial runs on the CPU here."""
    calls, true, trial = [], torch._scaled_mm, formats._fp8_failure.__wrapped__

    def scaled_mm(*arguments, **options):
        calls.append(arguments)
        if matmul == "raises":
            raise RuntimeError("Rowwise scaling is not built\nand more")
        return true(*arguments, **options) * (matmul != "zeros")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA GPU")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(formats, "_fp8_failure", lambda _: trial(torch.device("cpu")))
    with pytest.raises(formats.FormatError, match=cause) if cause else contextlib.nullcontext():
        format_named("fp8", torch.device("cuda:0"))
    assert len(calls) == (cause is None or matmul is not None)
