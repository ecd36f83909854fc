"""Faults in one token of each page. They are planted in the reference, so they work against any engine."""

from contextlib import ExitStack, contextmanager

import torch

PAGE = 64
# The modules whose output is wrong, by the ends of their names.
FAULTS = {
    # Every later token reads it.
    "cache": ("k_proj", "v_proj", "kv_a_proj_with_mqa", "in_proj_qkv"),
    # No other token changes, so no median can see it.
    "output": ("model.norm",),
}


@contextmanager
def planted(fault, *models, slot=0):
    """Each page's token in `slot` gets the values of the token before it. Position 0 gets the last's."""

    def make_stale(module, inputs, output):
        wrong = torch.arange(output.shape[1], device=output.device) % PAGE == slot
        return torch.where(wrong[:, None], output.roll(1, 1), output)

    with ExitStack() as hooks:
        for model in models:
            for name, module in model.named_modules():
                if name.endswith(FAULTS[fault]):
                    hooks.enter_context(module.register_forward_hook(make_stale))
        yield
