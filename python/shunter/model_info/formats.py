"""The number formats of weights, and their sizes."""

from enum import StrEnum


class Format(StrEnum):
    BF16 = "bf16"
    FP8 = "fp8"
    MXFP8 = "mxfp8"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"
    INT4 = "int4"


BF16_BYTES = 2
STATE_BYTES = 4  # Recurrent state is float32.
# These include the scales, except block FP8's, which are too few to count.
BYTES_PER_WEIGHT = {
    Format.BF16: BF16_BYTES,
    Format.FP8: 1,
    Format.MXFP8: 1 + 1 / 32,
    Format.MXFP4: 1 / 2 + 1 / 32,
    Format.NVFP4: 1 / 2 + 1 / 16,
    Format.INT4: 1 / 2 + 2 / 32,
}
