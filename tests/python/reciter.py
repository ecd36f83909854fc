"""A checkpoint whose every token is decided by the one before, so the real engine says a known text."""

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from checkpoints import END_TOKEN, VOCAB_SIZE, write_checkpoint

# Characters of one to four bytes, each byte a token. No byte comes twice.
RECITAL = "Hi é€🚃<END>ok"
CUE = "\n"  # Also what the chat template ends with.
TEXTLESS_TOKEN = VOCAB_SIZE - 1
RECITAL_TOKENS = len(RECITAL.encode()) + 2


def write_reciter(folder):
    """After CUE it says RECITAL, an id that the tokenizer lacks, the end token and CUE again."""
    write_checkpoint(folder, "llama")
    cycle = [*Tokenizer.from_file(str(folder / "tokenizer.json")).encode(CUE + RECITAL).ids]
    cycle += [TEXTLESS_TOKEN, END_TOKEN]
    assert len(set(cycle)) == len(cycle)

    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            tensors[name] = torch.zeros_like(tensor)
    tensors["model.norm.weight"] = torch.ones_like(tensors["model.norm.weight"])
    tensors["lm_head.weight"][cycle[1:] + cycle[:1]] = tensors["model.embed_tokens.weight"][cycle]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
