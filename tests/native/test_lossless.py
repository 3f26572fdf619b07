"""quantize="lossless": every weight comes back, and every result has the bits of plain bfloat16."""

import copy

import pytest
import torch

from poebridge_fast import fast_generate, load_draft_model, load_target, toy
from poebridge_fast.models.weights.formats import FormatError
from poebridge_fast.models.weights.lossless import LOSSLESS, shrink
from poebridge_kernels.cpu import lossless, ops, program
from poebridge_kernels.packed import Format

from .. import factory

supported = pytest.mark.skipif(not lossless.is_supported(), reason="needs AVX-512 with bfloat16, and no AMX")


@pytest.fixture
def kernels(instruction_set, monkeypatch):
    if instruction_set != "avx512_bf16":
        pytest.skip("this instruction set has no lossless kernels")
    monkeypatch.setattr(program, "LOSSLESS_SET", program.instruction_set())  # another build may emulate it


def weight_with_exceptions(outputs, inputs, share):
    """That share of the weights has any size at all, subnormal ones too."""
    weight, wild = torch.randn(outputs, inputs) * 0.02, torch.rand(outputs, inputs) < share
    weight[wild] *= 2.0 ** torch.randint(-130, 20, (int(wild.sum()),))
    weight[0, : inputs // 2], weight[-1, -1] = 0, -0.0
    return weight.bfloat16()


@pytest.mark.parametrize("shape", [(8, 256), (70, 500), (131, 1100)], ids=str)
@pytest.mark.parametrize("share", [0, 0.03])
def test_weights_and_products_keep_every_bit(kernels, shape, share):
    weight, x = weight_with_exceptions(*shape, share), torch.randn(270, shape[1])
    packed = lossless.pack(weight)
    assert packed.nbytes < (0.9 if share else 0.85) * weight.nbytes
    assert torch.equal(lossless.unpack(packed, *shape).view(torch.int16), weight.view(torch.int16))
    wanted = ops.matmul(x, weight)
    for tokens in (*range(1, 14), 25, 270):
        assert torch.equal(ops.multiply(x[:tokens], packed, Format.LOSSLESS, shape[0], None), wanted[:tokens])


def test_a_weight_that_would_not_shrink_is_not_packed(kernels):
    assert lossless.pack(weight_with_exceptions(16, 512, 0.5)) is None
    assert lossless.pack(torch.ones(16, 8).bfloat16()) is None


def logits(model, **arguments):
    ids = torch.arange(3, 40)[None]
    out = fast_generate(
        model, ids, max_new_tokens=8, return_dict_in_generate=True, output_logits=True, **arguments
    )
    return torch.stack(out.logits)


def packed_count(model):
    return sum(getattr(module, "format", None) is LOSSLESS for module in model.modules())


@supported
@pytest.mark.parametrize("family", factory.FAMILIES)
def test_every_family_keeps_its_logits(family):
    plain = factory.full_target(family, hidden_size=256, num_attention_heads=16).bfloat16()
    shrink(packed := copy.deepcopy(plain))
    assert packed_count(packed) >= 2 * plain.config.num_hidden_layers
    assert torch.equal(logits(packed), logits(plain))
    assert torch.equal(logits(packed, backend="torch"), logits(plain, backend="torch"))


@pytest.fixture
def plain_and_packed():
    plain = factory.tiny_target(512, hidden_size=256).bfloat16()
    shrink(packed := copy.deepcopy(plain))
    assert packed_count(packed)
    return plain, packed


@supported
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_another_dtype_unpacks_the_model(plain_and_packed, dtype):
    plain, packed = plain_and_packed
    assert torch.equal(logits(packed.to("cpu", torch.bfloat16)), logits(plain)) and packed_count(packed)
    assert torch.equal(logits(packed.to(dtype)), logits(plain.to(dtype)))
    assert repr(packed) == repr(plain)


@supported
def test_another_device_unpacks_the_model(plain_and_packed):
    plain, packed = plain_and_packed
    assert repr(packed.to("meta")) == repr(plain)


@supported
def test_it_is_saved_as_the_plain_model(plain_and_packed, tmp_path):
    for name, model in zip(("plain", "packed"), plain_and_packed, strict=True):
        model.save_pretrained(tmp_path / name)
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1


@supported
def test_the_kernels_get_nothing_that_they_would_misread(plain_and_packed, monkeypatch):
    _, packed = plain_and_packed
    with pytest.raises(ValueError, match="256 inputs was given 512"):
        packed.model.layers[0].mlp.up_proj(torch.ones(1, 512).bfloat16())
    logits(packed)  # its engine is kept
    monkeypatch.setenv(program.FORCING_VARIABLE, "portable")
    with pytest.raises(ValueError, match="load the model again"):
        logits(packed)


@supported
def test_the_loader_packs_only_where_that_helps(tmp_path, monkeypatch):
    factory.tiny_target(512, hidden_size=256).save_pretrained(tmp_path)
    load_draft_model(toy.DRAFT, "cpu").tokenizer.save_pretrained(tmp_path)
    packed = load_target(tmp_path, "cpu", "bfloat16", quantize="lossless")
    assert packed_count(packed) and not packed_count(
        load_target(tmp_path, "cpu", "float32", quantize="lossless")
    )
    with pytest.raises(FormatError, match="runs only on a CPU"):
        LOSSLESS.check_runs_on(torch.device("cuda"))
    with pytest.raises(ValueError, match="quantize"):
        load_draft_model(tmp_path, "cpu", quantize="lossless")

    wanted = logits(packed)
    monkeypatch.setenv(program.FORCING_VARIABLE, "portable")
    assert not packed_count(load_target(tmp_path, "cpu", "bfloat16", quantize="lossless"))
    found = logits(copy.deepcopy(packed))[0]  # packed for another CPU, so PyTorch unpacks it
    assert (found - wanted[0]).norm() < 0.05 * wanted[0].norm()
