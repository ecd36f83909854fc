"""A checkpoint whose every token is decided by the one before, so the real engine says a known text."""

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from checkpoints import END_TOKEN, VOCAB_SIZE, family_config, write_checkpoint
from tensor_shapes import layer_shapes

# Characters of one to four bytes, each byte a token. No byte comes twice.
RECITAL = "Hi é€🚃<END>ok"
CUE = "\n"  # Also what the chat template ends with.
TEXTLESS_TOKEN = VOCAB_SIZE - 1
RECITAL_TOKENS = len(RECITAL.encode()) + 2


def write_reciter(folder, recital=RECITAL, added_tokens=()):
    """After CUE it says `recital`, an id that the tokenizer lacks, the end token and CUE again."""
    write_checkpoint(folder, "llama")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(added_tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    cycle = [*tokenizer.encode(CUE + recital).ids, TEXTLESS_TOKEN, END_TOKEN]
    assert len(set(cycle)) == len(cycle)

    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            tensors[name] = torch.zeros_like(tensor)
    tensors["model.norm.weight"] = torch.ones_like(tensors["model.norm.weight"])
    tensors["lm_head.weight"][cycle[1:] + cycle[:1]] = tensors["model.embed_tokens.weight"][cycle]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_prompter(folder):
    """An MTP layer that is always right about any reciter, since it passes on the last token alone."""
    config = family_config("llama")
    hidden = config["hidden_size"]
    tensors = {f"mtp.layers.0.{name}": torch.zeros(shape) for name, shape in layer_shapes(config, 0).items()}
    tensors["mtp.fc.weight"] = torch.eye(hidden, 2 * hidden)
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        tensors[f"mtp.{norm}.weight"] = torch.ones(hidden)
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder
