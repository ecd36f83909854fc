"""A DeepSeek-V4 checkpoint whose MTP layer is often right, and what that layer should say, in PyTorch."""

import torch
from safetensors.torch import load_file, save_file

from deepseek_v4 import dequantized_v4, transformers_name, write_v4
from drafting import DAMPING, DraftReference, Speculator
from reference import build_model, load_reference, read_settings, read_tensors


def write_v4_speculator(folder):
    """The layer is random, but passes on the last token's embedding and ends with the model's own norm."""
    write_v4(folder, drafts=True)
    (file,) = folder.glob("*.safetensors")
    tensors = {
        name: tensor * (DAMPING if name.endswith(("wo_b.weight", "w2.weight", "_proj.weight")) else 1)
        if tensor.is_floating_point()
        else tensor.clone()
        for name, tensor in load_file(file).items()
    }
    tensors["mtp.0.e_proj.weight"] += (1 / tensors["mtp.0.enorm.weight"]).diag()
    tensors["mtp.0.norm.weight"] = tensors["norm.weight"].clone()
    save_file(tensors, file)
    return Speculator(folder)


class V4DraftReference(DraftReference):
    """A state is all of a token's residual streams, before the head collapses them: [streams, hidden]."""

    def __init__(self, speculator, dtype=torch.float32, device="cpu"):
        self.target = load_reference(speculator.folder, dtype, device)
        settings = read_settings(speculator.folder)
        tensors = {
            name.removeprefix("mtp.0."): tensor
            for name, tensor in dequantized_v4(read_tensors(speculator.folder, device)).items()
            if name.startswith(("mtp.0.", "embed.", "head."))
        }
        self._epsilon = settings["rms_norm_eps"]
        self._norms = {part: tensors.pop(f"{part}norm.weight").float() for part in "eh"}
        self._projections = {part: tensors.pop(f"{part}_proj.weight").to(dtype) for part in "eh"}
        outside = ("embed.", "head.", "norm.", "hc_head_")
        own = {
            transformers_name(name if name.startswith(outside) else f"layers.0.{name}"): tensor
            for name, tensor in tensors.items()
        }
        settings |= {"num_hidden_layers": 1, "num_hash_layers": 0, "compress_ratios": [0]}
        self._layer = build_model(settings, own, dtype, device)

    def _states(self, tokens):
        return self._run(self.target.model, tokens[None])[0]

    def _inputs(self, next_tokens, hidden):
        def project(part, rows):
            return self._norm(rows, self._norms[part]) @ self._projections[part].T

        return project("h", hidden) + project("e", self.target.model.embed_tokens(next_tokens))[:, None]

    def _draft(self, inputs):
        # The model would copy one embedding into every stream, so its first layer is handed these instead.
        model = self._layer.model
        with model.layers[0].register_forward_pre_hook(lambda _, given: (inputs[None], *given[1:])):
            streams, hidden = self._run(model, torch.zeros_like(inputs[None, :, 0, 0], dtype=torch.long))
        return streams[-1:], hidden[-1]

    @staticmethod
    def _run(model, tokens):
        streams = []
        with model.hc_head.register_forward_pre_hook(lambda _, given: streams.extend(given[0])):
            hidden = model(tokens, use_cache=False).last_hidden_state[0]
        return streams[0], hidden
