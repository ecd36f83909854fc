#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/quantize.h"
#include "checkpoint/checkpoint.h"

namespace shunter {

/// A rectangle of a weight's values. Rows are counted over every axis but the last.
struct Window {
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t first_column = 0;
  int64_t columns = 0;
};

/// Host memory in a checkpoint's layout, and where a window lies in it. Plain values have no scales.
struct Excerpt {
  Quantized matrix;
  Window window;
  float row_scale = 1;  // NVFP4's global scale, as a factor.

  /// Returns the window's values.
  [[nodiscard]] Tensor values() const;
  /// Returns the scales that cover the window.
  [[nodiscard]] Tensor scales() const;
};

/// The memory that excerpts are read into. It only grows, so that a load allocates little.
struct ReadBuffers {
  std::span<char> pinned;  // Optional. Values that fit go here, so that a device can copy them as they are.
  std::vector<char> values;
  std::vector<char> scales;
  std::vector<char> widened_scales;  // For a checkpoint whose scales cover more than those in memory do.
  std::vector<float> row_scales;
};

/// The tensors that stand for one weight in a checkpoint. Their names and types tell its format. Whatever is
/// wrong with them throws InvalidInput.
class StoredWeight {
 public:
  /// Claims the tensors, and checks their types and shapes. `name` and `shape` are those that the weight has
  /// when it is not quantised. `declared` only chooses which missing scale to complain of. The type of
  /// a tensor without scales is left for the caller to check.
  StoredWeight(Checkpoint& checkpoint, const std::string& name, const Shape& shape, Format declared);

  static bool exists(const Checkpoint& checkpoint, const std::string& name);

  [[nodiscard]] Format format() const { return format_; }
  /// Whether it is FP8 that was stored with a scale for each block, and not for each row or for the tensor.
  [[nodiscard]] bool has_block_scales() const { return format_ == Format::kBlockFp8 && scales_ != nullptr; }
  /// Whether it is FP8 with a scale for each row. Its excerpts then have `row_scales`, and block scales of 1.
  [[nodiscard]] bool is_per_channel() const;
  /// The scales of an INT4 weight, if they must be rounded to BF16. Otherwise null.
  [[nodiscard]] const StoredTensor* rounded_scales() const;
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] const StoredTensor& values() const { return *values_; }
  /// The rows of one expert, or of the whole weight if it has no experts.
  [[nodiscard]] int64_t height() const { return shape_.elements() / shape_[-1] / experts(); }

  /// Reads a window that lies inside one expert, and checks its scales and codes. The excerpt lasts until
  /// `buffers` are used again.
  [[nodiscard]] Excerpt read(const Window& window, ReadBuffers& buffers) const;

 private:
  /// A convolution's filters have three axes too, but one row each.
  [[nodiscard]] int64_t experts() const { return shape_.rank() == 3 && shape_[1] > 1 ? shape_[0] : 1; }
  [[nodiscard]] int64_t rows() const { return shape_.elements() / shape_[-1]; }
  void claim_fp8(Checkpoint& checkpoint, const std::string& scales_name);
  void claim_microscaled(Checkpoint& checkpoint, const std::string& stem, const std::string& scales_name,
                         Format declared);
  void claim_int4(Checkpoint& checkpoint, const std::string& stem);
  void claim_global_scale(Checkpoint& checkpoint, const std::string& stem);
  /// Whether `scales` has one value for the tensor, for each expert, or for each expert's gate and up.
  [[nodiscard]] bool covers_whole_matrices(const StoredTensor& scales) const;

  // These take the first row of the excerpt's matrix, and fill in its scales.
  void read_scales(int64_t first_row, Excerpt& excerpt, ReadBuffers& buffers) const;
  void read_int4_scales(int64_t first_row, Excerpt& excerpt, ReadBuffers& buffers) const;
  void read_fp8_row_scales(int64_t first_row, Excerpt& excerpt, ReadBuffers& buffers) const;
  void read_global_scale(int64_t row, Excerpt& excerpt) const;

  const Checkpoint* checkpoint_;
  Shape shape_;
  Format format_ = Format::kPlain;
  const StoredTensor* values_ = nullptr;
  const StoredTensor* scales_ = nullptr;
  // Each of its values covers whole rows: NVFP4's global scale, or per-tensor or per-channel FP8's only
  // scales.
  const StoredTensor* row_scales_ = nullptr;
  bool global_scale_divides_ = false;
};

/// Throws InvalidInput unless the tensor is BF16, F16 or F32.
void require_float(const StoredTensor& tensor);

/// Throws InvalidInput unless the groups of `format` divide a row of `width` values.
void require_whole_groups(const std::string& label, int64_t width, Format format);

}  // namespace shunter
