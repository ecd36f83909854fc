"""Checkpoints with an MTP layer that is often right, and what that layer should say, in PyTorch."""

from dataclasses import dataclass
from pathlib import Path

import torch

from checkpoints import draw, family_config, norm_offset, save_checkpoint, save_shards, stored
from parity import FLOAT32_TOLERANCE, MEDIAN_LIMIT, assert_exact
from reference import build_model, load_reference, read_settings, read_tensors
from shunter.bench import driver
from tensor_shapes import is_qwen3_5, layer_shapes, tensor_shapes

OUTWARD = ("o_proj.weight", "out_proj.weight", "down_proj.weight", ".experts.down_proj")
DAMPING = 0.15  # The layers then matter, but the last token says most about the next.


@dataclass(frozen=True)
class DraftNames:
    """Where a publisher keeps the parts of an MTP layer."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    layer: str

    @classmethod
    def of(cls, config):
        if "kv_lora_rank" not in config:
            parts = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
            return cls(*(f"mtp.{part}.weight" for part in parts), layer="mtp.layers.0.")
        layer = f"model.layers.{config['num_hidden_layers']}."
        parts = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
        return cls(*(f"{layer}{part}.weight" for part in parts), layer=layer)


@dataclass(frozen=True)
class Speculator:
    folder: Path
    draft_folder: Path | None = None  # If the MTP layer is a checkpoint of its own.

    def engine(self, drafts, device="cpu", **options):
        settings = {
            "dtype": "float32" if device == "cpu" else "bfloat16",
            "max_num_seqs": 8,
            "kv_cache_memory_bytes": 64 << 20,
        }
        if drafts and self.draft_folder:
            settings["draft_model"] = str(self.draft_folder)
        return driver.load(self.folder, device=device, num_speculative_tokens=drafts, **settings | options)


def write_speculator(folder, family, storage="bf16", **sizes):
    """DeepSeek and Qwen3.5 hold their MTP layer. Other families get a separate one."""
    config = family_config(family, tie_word_embeddings=False, **sizes)
    generator = torch.Generator().manual_seed(0)
    shapes = tensor_shapes(config, fused_experts=is_qwen3_5(config) and storage != "fp8")
    weights = draw_damped(shapes, config, generator)
    drafting = stored(draw_drafting_layer(config, weights, generator).items(), storage, generator)
    tensors = stored(weights.items(), storage, generator)
    if "kv_lora_rank" in config:
        layer = DraftNames.of(config).layer
        drafting[layer + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        drafting[layer + "shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        config["num_nextn_predict_layers"] = 1
    elif is_qwen3_5(config):
        config["mtp_num_hidden_layers"] = 1
    else:
        save_checkpoint(folder / "model", config, tensors, storage)
        (folder / "draft").mkdir()
        save_shards(folder / "draft", drafting, 1)
        return Speculator(folder / "model", folder / "draft")
    return Speculator(save_checkpoint(folder, config, tensors | drafting, storage, shards=2))


def draw_damped(shapes, config, generator):
    return {
        name: draw(name, shape, config, generator) * (DAMPING if name.endswith(OUTWARD) else 1)
        for name, shape in shapes.items()
    }


def draw_drafting_layer(config, model_weights, generator):
    """Random, but it passes on the last token's embedding and ends with nearly the model's own norm."""
    names, hidden = DraftNames.of(config), config["hidden_size"]
    layer = layer_shapes(config, config["num_hidden_layers"])
    shapes = {names.layer + name: shape for name, shape in layer.items()}
    shapes |= {names.embedding_norm: (hidden,), names.hidden_norm: (hidden,)}
    shapes[names.projection] = (hidden, 2 * hidden)
    weights = draw_damped(shapes, config, generator)
    passing = torch.eye(hidden, 2 * hidden) / (weights[names.embedding_norm][:, None] + norm_offset(config))
    weights[names.projection] = DAMPING * weights[names.projection] + passing
    change = torch.randn(hidden, generator=generator) / 20
    weights[names.final_norm] = model_weights["model.norm.weight"] + change
    return weights


class DraftReference:
    """The MTP layer is run as transformers' model of one layer, and keeps no cache."""

    def __init__(self, speculator, dtype=torch.float32, device="cpu"):
        self.target = load_reference(speculator.folder, dtype, device)
        settings = read_settings(speculator.folder)
        names = DraftNames.of(settings)
        tensors = read_tensors(speculator.draft_folder or speculator.folder, device)
        self._epsilon = settings["rms_norm_eps"]
        self._embedding_scale = tensors.pop(names.embedding_norm).float() + norm_offset(settings)
        self._hidden_scale = tensors.pop(names.hidden_norm).float() + norm_offset(settings)
        self._projection = tensors.pop(names.projection).to(dtype)

        own = {
            "model.embed_tokens.weight": self.target.model.embed_tokens.weight,
            "lm_head.weight": self.target.lm_head.weight,
            "model.norm.weight": tensors.pop(names.final_norm),
        }
        for name, tensor in tensors.items():
            if name.startswith(names.layer) and "embed_tokens" not in name and "shared_head" not in name:
                own["model.layers.0." + name.removeprefix(names.layer)] = tensor
        kind = "deepseek_sparse_attention" if "index_topk" in settings else "full_attention"
        settings |= {"num_hidden_layers": 1, "layer_types": [kind], "first_k_dense_replace": 0}
        self._layer = build_model(settings, own, dtype, device)
        self._last_settled = 0  # The row that made a step's first draft.
        if settings.get("index_share_for_mtp_iteration"):
            self._layer.model.layers[0].self_attn.indexer.register_forward_hook(self._share_choice)

    @torch.inference_mode()
    def logprobs(self, answer):
        """[drafts, vocabulary], for the outputs that had a draft."""
        tokens = torch.tensor(answer.prompt + answer.tokens, device=self.target.device)
        settled = self._inputs(tokens[1:], self._states(tokens)[:-1])
        rows, drafted_from = [], None
        for place, output in enumerate(answer.outputs, start=len(answer.prompt)):
            if output.draft is None:
                drafted_from = None
                continue
            if drafted_from is None:
                inputs = settled[: place - 1]
                self._last_settled = place - 2
            else:
                inputs = torch.cat([inputs, self._inputs(tokens[place - 1 : place], drafted_from)])
            state, hidden = self._draft(inputs)
            rows.append(self._layer.lm_head(hidden).float().log_softmax(-1))
            drafted_from = state if is_accepted(output) else None
        return torch.stack(rows).cpu()

    def _share_choice(self, module, inputs, chosen):
        """A list that is short of the top k is filled up with later tokens, which later rows could see."""
        last = self._last_settled
        chosen[:, last:] = chosen[:, last : last + 1].clamp(max=last)
        return chosen

    def _states(self, tokens):
        return self.target.model(tokens[None], use_cache=False).last_hidden_state[0]

    def _draft(self, inputs):
        """The last position's state, as a sequence of one, and its row for the head."""
        last = self._layer.model(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0, -1:]
        return last, last[0]

    def _inputs(self, next_tokens, hidden):
        embedded = self._norm(self.target.model.embed_tokens(next_tokens), self._embedding_scale)
        return torch.cat([embedded, self._norm(hidden, self._hidden_scale)], -1) @ self._projection.T

    def _norm(self, rows, scale):
        return torch.nn.functional.rms_norm(rows.float(), scale.shape, scale, self._epsilon).to(rows.dtype)


def is_accepted(output):
    return output.draft is not None and output.draft[0] == output.token


def is_rejected(output):
    return output.draft is not None and output.draft[0] != output.token


def accepted_runs(answers):
    """How many drafts each step accepted, from the outputs alone. A request's last may be cut short."""
    runs = []
    for answer in answers:
        run = 0
        for output in answer.outputs[1:]:
            if is_accepted(output):
                run += 1
            else:
                runs.append(run)
                run = 0
        runs += [run] if run else []
    return runs


def drafts_of(answer):
    """Returns the draft tokens and their log-probabilities, both of shape [drafts]."""
    tokens, logprobs = zip(*(output.draft for output in answer.outputs if output.draft), strict=True)
    return torch.tensor(tokens), torch.tensor(logprobs)


def assert_exact_drafts(answers, reference):
    assert_exact(answers, reference.target)
    for answer in answers:
        assert answer.outputs[0].draft is None
        if len(answer.outputs) > 1:
            tokens, logprobs = drafts_of(answer)
            expected = reference.logprobs(answer).gather(1, tokens[:, None])[:, 0]
            torch.testing.assert_close(logprobs, expected, rtol=0, atol=FLOAT32_TOLERANCE)


def assert_some_accepted_and_some_rejected(answers):
    outputs = [output for answer in answers for output in answer.outputs]
    assert any(map(is_accepted, outputs))
    assert any(map(is_rejected, outputs))


def assert_drafts_close_in_bfloat16(answers, exact_reference, rounded_reference):
    tokens, own = map(torch.cat, zip(*map(drafts_of, answers), strict=True))
    exact, rounded = (
        torch.cat([*map(one.logprobs, answers)]) for one in (exact_reference, rounded_reference)
    )
    error = (own - exact.gather(1, tokens[:, None])[:, 0]).abs().median()
    assert error <= MEDIAN_LIMIT * (rounded - exact).abs().median()
