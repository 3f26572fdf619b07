"""What `attention="flash"` says when flash-attn 2 cannot be imported."""

import sys

import pytest
import torch
from torch.torch_version import TorchVersion

from poebridge_fast import backends
from poebridge_fast.backends import flash, pytorch

pytestmark = pytest.mark.skipif(flash._has("flash-attn"), reason="the real one would be found")


def refusal():
    with pytest.raises(ValueError, match="attention='flash' needs") as caught:
        backends.choose_attention("flash", pytorch, torch.device("cpu"))
    sys.modules.pop("flash_attn", None)
    return str(caught.value)


@pytest.mark.parametrize(
    ("version", "source"),
    [
        ("2.13.0+cu130", "flash-attn"),
        ("2.14.0+cu132", "git+https://"),
        ("2.15.0.dev20261201", "git+https://"),
    ],
)
def test_the_advice_suits_the_installed_torch(monkeypatch, version, source):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert f"`pip install {source}" in refusal()


@pytest.mark.parametrize(
    ("name", "file", "code", "finding"),
    [
        ("flash_attn_4", "cute/__init__.py", "", "flash-attn-4 is another package"),
        ("flash_attn", "__init__.py", "raise ImportError('undefined symbol')", "not load (undefined symbol)"),
    ],
    ids=["flash-attn-4", "built for another torch"],
)
def test_a_package_that_cannot_serve_is_named(monkeypatch, tmp_path, name, file, code, finding):
    for path, text in ((f"flash_attn/{file}", code), (f"{name}-1.dist-info/METADATA", f"Name: {name}\n")):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert finding in refusal()
