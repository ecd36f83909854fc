#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/formats.h"
#include "base/tensor.h"

// Quantises and decodes weights on the host, in the layouts that checkpoints have. `shunter quantize` and
// `--quantization` give the same values, because both keep to these rules:
//
// 1. The projections of attention, MLPs and experts are quantised, in MTP layers too: `is_projection`.
// 2. A matrix is what one module stores, or one expert's part of a fused tensor. Blocks count from its first
//    row, and again from the first row of the up half of a fused gate and up.
// 3. NVFP4's global scale is `global_scale_for` the peak of a whole matrix, whatever part of it a rank holds,
//    and of those that `sharing_global_scale` names. vLLM joins these and keeps only one of their scales.
// 4. Block FP8 is decoded to F32 first, unless block FP8 is asked for: then it stays as it is.
//
// No tensor's data need be aligned, and rows may have any stride.
namespace shunter {

/// Whether a stored tensor, such as model.layers.0.mlp.experts.7.up_proj.weight, is one to quantise.
bool is_projection(std::string_view name);
/// Returns `name` and the tensors that share its global scale, of which a checkpoint may lack some. The two
/// halves of an expert's fused gate and up are one matrix, so they share a scale as well.
std::vector<std::string> sharing_global_scale(const std::string& name);

///              values                         scales
/// kBlockFp8    kFP8 [rows, columns]           kF32 [rows / 128, columns / 128], rounded up
/// kMxFp8       kFP8 [rows, columns]           kE8M0 [rows, columns / 32]
/// kMxFp4       kFP4Pair [rows, columns / 2]   kE8M0 [rows, columns / 32]
/// kNvFp4       kFP4Pair [rows, columns / 2]   kFP8 [rows, columns / 16]
/// kInt4        kInt4Pair [rows, columns / 2]  kBF16 [rows, columns / 32]
///
/// `decode` also takes block FP8's scales in BF16, F16 or E8M0. Any one-byte type may stand for another.
struct Quantized {
  /// Returns the dense shapes and types of such a matrix, with null data.
  static Quantized layout(Format format, int64_t rows, int64_t columns);
  /// Lays such a matrix out in `storage`, which is resized.
  static Quantized in(std::vector<char>& storage, Format format, int64_t rows, int64_t columns);

  Format format = Format::kBlockFp8;
  Tensor values;
  Tensor scales;
  /// NVFP4's scales are divided by it, as by compressed-tensors' weight_global_scale.
  float global_scale = 1;
  Tensor row_scales;  // Optional, and only read by `decode`: per-channel FP8's, F32 [rows].
};

/// Where a run of rows starts in its stored tensor, whose rows are counted over every axis but the last.
struct Origin {
  std::string_view name;
  int64_t row = 0;
  int64_t column = 0;
};

/// Returns the largest magnitude in `weights`, which is [rows, columns] in F32, BF16 or F16. Throws
/// InvalidInput, with the name and the position, for NaN or infinity.
float peak_of(const Tensor& weights, const Origin& origin);
float global_scale_for(float peak);

/// Fills `out` from `weights`: [rows, columns] in F32, BF16 or F16, which hold whole groups or blocks, but
/// for the blocks at a matrix's edge. Rounds to nearest, ties to even, or stochastically if there is a
/// `seed`: an element's draw then depends only on that, the name and its position. Throws as `peak_of` does,
/// and for a width that groups do not divide or a weight that needs a larger scale than ops take.
void quantize(const Tensor& weights, const Origin& origin, const Quantized& out,
              std::optional<uint64_t> seed = {});

/// Dequantises the part of `matrix` that starts at (`first_row`, `first_column`) into `out`, which is [rows,
/// columns] in F32, BF16 or F16.
void decode(const Quantized& matrix, const Tensor& out, int64_t first_row = 0, int64_t first_column = 0);

}  // namespace shunter
