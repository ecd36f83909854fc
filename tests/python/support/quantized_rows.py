"""Activations in the microscaled formats, in plain PyTorch."""

import torch

from microscaled import E2M1

FP8 = torch.float8_e4m3fn
FORMATS = ("mxfp8", "mxfp4", "nvfp4")


def group_size(form):
    return 16 if form == "nvfp4" else 32


def fp4_codes(values):
    """To nearest, with ties to the even code."""
    midpoints = ((E2M1[:7] + E2M1[1:8]) / 2).to(values.device)
    below, above = (torch.bucketize(values.abs(), midpoints, right=right) for right in (False, True))
    return (torch.where(below % 2 == 0, below, above) + 8 * values.signbit()).to(torch.uint8)


def encode(rows, form):
    """Values and scales, as an exchange delivers them."""
    groups = rows.float().unflatten(-1, (-1, group_size(form)))
    peaks = groups.abs().amax(-1).clamp(min=1e-10)
    if form == "nvfp4":
        whole = peaks.amax(-1, keepdim=True) / torch.tensor(6 * 448.0)
        scales = (peaks / torch.tensor(6.0) / whole).clamp(2**-9, 448).to(FP8)
        steps = scales.float() * whole
        bytes_of_whole = (whole.view(torch.int32) >> torch.arange(0, 32, 8, device=rows.device)).to(
            torch.uint8
        )
        scales = torch.cat([scales.view(torch.uint8), bytes_of_whole], -1)
    else:
        powers = (peaks.double() / (448 if form == "mxfp8" else 7)).log2().ceil()
        steps, scales = powers.exp2().float(), (powers + 127).to(torch.uint8)
    scaled = (groups * steps.reciprocal()[..., None]).flatten(-2)
    if form == "mxfp8":
        return scaled.to(FP8), scales
    codes = fp4_codes(scaled)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales


def decode(values, scales, form):
    if form == "nvfp4":
        steps = scales[..., :-4].view(FP8).float() * scales[..., -4:].clone().view(torch.float32)
    else:
        steps = (scales.float() - 127).exp2()
    if form != "mxfp8":
        values = E2M1.to(values.device)[torch.stack([values & 15, values >> 4], -1).flatten(-2).long()]
    return values.float() * steps.repeat_interleave(group_size(form), -1)
