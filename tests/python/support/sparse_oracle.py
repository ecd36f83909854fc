"""transformers on a model with an indexer, whose queries and keys the engine rounds to FP8."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode

from parity import Oracle


def indexers_of(model):
    return [module for name, module in model.named_modules() if name.endswith("self_attn.indexer")]


def _rounded_to_fp8(values, axis):
    scale = values.abs().amax(axis, keepdim=True) / 448
    return (values / scale).to(torch.float8_e4m3fn).float() * scale


class _Fp8Scores(TorchFunctionMode):
    """An indexer's first product is that of its queries and keys."""

    is_first = True

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.matmul and self.is_first:
            self.is_first = False
            arguments = _rounded_to_fp8(arguments[0], -1), _rounded_to_fp8(arguments[1], -2)
        return function(*arguments, **options or {})


class SparseOracle(Oracle):
    """Its yardstick includes the tokens that change sides when an indexer computes in FP8."""

    def __init__(self, folder, device="cpu"):
        super().__init__(folder, device)
        for indexer in indexers_of(self.rounded):

            def in_fp8(*arguments, forward=indexer.forward, **options):
                with _Fp8Scores():
                    return forward(*arguments, **options)

            indexer.forward = in_fp8

    @contextmanager
    def choosing_the_worst(self):
        """Plants a fault in both models: each indexer ranks the tokens the other way round."""
        weights = [
            one.weights_proj.weight for model in (self.exact, self.rounded) for one in indexers_of(model)
        ]
        for weight in weights:
            weight.neg_()
        try:
            yield
        finally:
            for weight in weights:
                weight.neg_()
