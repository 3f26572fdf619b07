"""Tiny checkpoint folders, in the layouts of the real ones."""

import functools
import json
import shutil

import transformers
from safetensors.torch import load_file, save_file

from poebridge_fast import toy

from .factory import MINI, randomised, shared_mini_pair, tiny_target


def copied(role, folder):
    """One of the mini pair, "draft" or "target", to be changed."""
    return shutil.copytree(MINI / role, folder / role, copy_function=shutil.copyfile)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes), encoding="utf-8")


def edit_weights(folder, change, file="model.safetensors"):
    path = folder / file
    save_file(change({name: x.clone() for name, x in load_file(path).items()}), path, {"format": "pt"})


def shard(folder):
    """Split model.safetensors in two, with an index. The final norm is in the second."""
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    files = {name: f"model-0000{1 if 'layers' in name else 2}-of-00002.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({n: x for n, x in tensors.items() if files[n] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def dllm_hub(family, folder):
    """Unshifted, tied yet with its head stored, and with the mask id in the tokenizer alone."""
    model = tiny_target(320, family, tie_word_embeddings=True)
    model.save_pretrained(folder)
    edit_weights(folder, lambda tensors: tensors | {"lm_head.weight": model.lm_head.weight.detach().clone()})
    remote = {"AutoConfig": "modeling.A2DConfig", "AutoModelForMaskedLM": "modeling.A2DLMHeadModel"}
    edit_json(
        folder / "config.json", model_type=f"a2d-{family}", architectures=["A2DLMHeadModel"], auto_map=remote
    )
    shared_mini_pair()[1].tokenizer.save_pretrained(folder)
    return model


def masked_lm(family, folder, words, positions=24):
    """With BERT's tokenizer: [PAD] [UNK] [CLS] [SEP] [MASK], then the words."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    transformers.BertTokenizer({token: i for i, token in enumerate(tokens)}).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokens), hidden_size=16, intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2, max_position_embeddings=positions, pad_token_id=0, eos_token_id=3,
    )  # fmt: skip
    model = randomised(transformers.AutoModelForMaskedLM.from_config(config), 0)
    model.save_pretrained(folder)
    return model


def saved_with_tokenizer(folder, model, max_shard_size="20KB"):
    """The model as a checkpoint, with the toy pair's tokenizer."""
    _toy_tokenizer().save_pretrained(folder)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


@functools.cache
def _toy_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(toy.TARGET)
