"""Every code of every format, and the rounding between them, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

from shunter import InvalidInput, _core

E2M1, E4M3, E8M0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
BYTES = np.arange(256, dtype=np.uint8)
# The type of a value, the values that share a scale in a row, and the type of a scale.
FORMATS = {
    "fp8": (E4M3, 128, np.float32),
    "mxfp8": (E4M3, 32, E8M0),
    "mxfp4": (E2M1, 32, E8M0),
    "nvfp4": (E2M1, 16, E4M3),
}


def largest(kind):
    return np.float32(ml_dtypes.finfo(kind).max)


def values_of(codes, kind):
    if kind is E2M1:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)
    return codes.view(kind).astype(np.float32)


def quantized(weights, name, global_scale=1, seed=None):
    """The values and the scales, as ml_dtypes reads them."""
    kind, _, scale_kind = FORMATS[name]
    weights = np.asarray(weights, np.float32)
    values, scales, _, _ = _core.quantize_rows(
        weights.tobytes(), "F32", weights.shape[1], "w", 0, name, global_scale, seed
    )
    codes = np.frombuffer(values, np.uint8).reshape(len(weights), -1)
    return values_of(codes, kind), np.frombuffer(scales, scale_kind).astype(np.float32)


def around(points):
    points = np.asarray(points, np.float32)
    return np.concatenate([np.nextafter(points, -np.inf), points, np.nextafter(points, np.inf)])


def boundaries(kind):
    """Each code that is not negative, each midpoint, and the floats on either side."""
    codes = BYTES[: 8 if kind is E2M1 else 127].view(kind).astype(np.float32)
    return around([*codes, *(codes[1:] + codes[:-1]) / 2]).clip(0, largest(kind))


def groups_of(name, first, second=0):
    """One group for each of the values that it starts with."""
    first, second = np.broadcast_arrays(first, second)
    weights = np.zeros((len(first), FORMATS[name][1]), np.float32)
    weights[:, 0], weights[:, 1] = first, second
    return weights


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
def test_every_value_decodes_under_every_scale(name):
    kind, group, scale_kind = FORMATS[name]
    codes = np.tile(BYTES, (256, 1))
    values = values_of(codes, kind)
    scales = np.repeat(BYTES[:, None], values.shape[1] // group, axis=1)
    decoded = _core.decode_rows(codes.tobytes(), scales.tobytes(), "U8", values.shape[1], name, 3)
    steps = BYTES.view(scale_kind).astype(np.float32) / np.float32(3 if name == "nvfp4" else 1)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(np.frombuffer(decoded, np.float32), (values * steps[:, None]).ravel())


@pytest.mark.parametrize(
    ("dtype", "kind"), [("F32", np.float32), ("BF16", ml_dtypes.bfloat16), ("F16", np.float16)]
)
def test_every_block_fp8_value_decodes_under_each_type_of_scale(dtype, kind):
    scales = np.array([0.3, 7]).astype(kind)
    decoded = _core.decode_rows(BYTES.tobytes(), scales.tobytes(), dtype, 256, "fp8")
    expected = values_of(BYTES, E4M3) * scales.astype(np.float32).repeat(128)
    np.testing.assert_array_equal(np.frombuffer(decoded, np.float32), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_values_round_to_nearest_even_at_every_boundary(name):
    kind = FORMATS[name][0]
    points = np.concatenate([boundaries(kind), -boundaries(kind)])
    values, scales = quantized(groups_of(name, largest(kind), points), name)
    assert set(scales) == {1}
    assert values[:, 1].tobytes() == points.astype(kind).astype(np.float32).tobytes()


@pytest.mark.parametrize("seed", [None, 0])
def test_nvfp4_scales_round_at_every_boundary(seed):
    peaks = boundaries(E4M3) * np.float32(6)
    wanted = peaks / np.float32(6)
    _, scales = quantized(groups_of("nvfp4", peaks), "nvfp4", seed=seed)
    positive = values_of(BYTES[1:127], E4M3)
    nearest = wanted.astype(E4M3).astype(np.float32).clip(positive[0])
    np.testing.assert_array_equal(
        scales, nearest if seed is None else positive[positive.searchsorted(wanted)]
    )


@pytest.mark.parametrize(
    ("name", "seed", "reach"), [("mxfp8", None, 448), ("mxfp8", 0, 448), ("mxfp4", None, 7), ("mxfp4", 0, 6)]
)
def test_an_mx_scale_is_the_smallest_that_reaches_its_peak(name, seed, reach):
    powers = 2.0 ** np.arange(-30, 33)
    _, scales = quantized(groups_of(name, around(powers * reach)), name, seed=seed)
    np.testing.assert_array_equal(scales, np.concatenate([powers, powers, 2 * powers]))


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_a_weight_beyond_the_largest_mx_scale_is_refused(name):
    below, exact, above = around([largest(FORMATS[name][0]) * 2.0**33])
    assert list(quantized(groups_of(name, [below, exact]), name)[1]) == [2.0**33] * 2
    with pytest.raises(InvalidInput, match=r"w has .* at row 1, column 0, which needs a scale above"):
        quantized(groups_of(name, [exact, above]), name)


@pytest.mark.parametrize("name", FORMATS)
def test_stochastic_rounding_is_unbiased_between_every_two_codes(name):
    kind, group, _ = FORMATS[name]
    codes = BYTES[: 8 if kind is E2M1 else 127].view(kind).astype(np.float32)
    low, high = codes[:-1, None], codes[1:, None]
    share = np.linspace(0.02, 0.98, len(low), dtype=np.float32)[:, None]
    weights = np.repeat(low + share * (high - low), 8192, axis=1)
    weights[:, ::group] = largest(kind)  # Makes every scale 1.
    drawn = quantized(-weights, name, seed=1)[0][:, np.arange(8192) % group > 0]
    assert ((-drawn == low) | (-drawn == high)).all()
    deviations = ((-drawn == high).mean(1, keepdims=True) - share) / np.sqrt(
        share * (1 - share) / drawn.shape[1]
    )
    assert np.abs(deviations).max() < 4
    assert abs(deviations.mean()) < 4 / np.sqrt(len(deviations))
