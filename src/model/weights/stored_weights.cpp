#include <algorithm>

#include "base/integers.h"
#include "base/numbers.h"
#include "checkpoint/checkpoint.h"
#include "model/weights/weight_plan.h"

namespace shunter {
namespace {

/// Bounds what loading holds in host memory beside the weights themselves.
constexpr int64_t kChunkElements = int64_t{4} << 20;

/// The row of scales that covers `row` of a matrix, or of a stack of matrices.
int64_t scale_row(const Shape& shape, int64_t row) {
  return row / shape[-2] * ceil_div(shape[-2], kScaleBlock) + row % shape[-2] / kScaleBlock;
}

Tensor rows_of(const Tensor& tensor, int64_t first, int64_t count) {
  const int64_t columns = tensor.size(-1);
  return tensor.reshape({tensor.shape().elements() / columns, columns}).slice(0, first, count);
}

class StoredWeights final : public WeightSource {
 public:
  StoredWeights(const std::filesystem::path& folder, DType activations)
      : checkpoint_(folder), activations_(activations) {}

  [[nodiscard]] bool has(const std::string& name) const override { return checkpoint_.has(name); }
  void require_all_used() const override { checkpoint_.require_all_claimed(); }

  DType inspect(const Weight& weight) override {
    const StoredTensor& first = values_of(weight.pieces.front());
    const DType kept = kept_type(weight.role, first.dtype, activations_);
    for (const Piece& piece : weight.pieces) {
      const StoredTensor& values = values_of(piece);
      if (values.dtype == DType::kFP8) inspect_fp8(weight.role, piece);
      require<InvalidInput>(kept_type(weight.role, values.dtype, activations_) == kept, values.label(),
                            " has type ", values.dtype, ", but is multiplied together with ", first.name,
                            ", which has type ", first.dtype);
    }
    return kept;
  }

  void fill(const Weight& weight, const Matrix& out, const Destination& destination) override {
    for (const Piece& piece : weight.pieces) {
      copy(values_of(piece), piece.from_row, rows_of(out.values, piece.to_row, piece.rows), weight.multiplier,
           destination);
      if (!out.scales) continue;
      const Tensor scales =
          rows_of(out.scales, scale_row(weight.shape, piece.to_row), ceil_div(piece.rows, kScaleBlock));
      copy(scales_of(piece), scale_row(piece.stored_shape, piece.from_row), scales, 1, destination);
    }
  }

 private:
  const StoredTensor& values_of(const Piece& piece) {
    return checkpoint_.claim(piece.name, piece.stored_shape);
  }

  const StoredTensor& scales_of(const Piece& piece) {
    return checkpoint_.claim(piece.name + "_scale_inv", scales_shape(piece.stored_shape));
  }

  void inspect_fp8(Role role, const Piece& piece) {
    const std::string label = values_of(piece).label();
    require<InvalidInput>(role != Role::kNorm && role != Role::kEmbedding, label,
                          " has type F8_E4M3, but must be BF16, F16 or F32");
    const int64_t first_row = piece.from_row % piece.stored_shape[-2];
    require<InvalidInput>(first_row % kScaleBlock == 0, label, " must be split at row ", first_row,
                          ", but its scales cover ", kScaleBlock, " rows each");
    const StoredTensor& scales = scales_of(piece);
    require<InvalidInput>(scales.dtype != DType::kFP8, scales.label(),
                          " has type F8_E4M3, but must be BF16, F16 or F32");
  }

  /// Fills `to` with the rows of `from` that start at `first_row`.
  void copy(const StoredTensor& from, int64_t first_row, const Tensor& to, float multiplier,
            const Destination& destination) {
    const int64_t total = to.shape().elements();
    for (int64_t done = 0; done < total; done += kChunkElements) {
      const Tensor chunk = to.reshape({total}).slice(0, done, std::min(kChunkElements, total - done));
      const char* source = from.data + (first_row * to.size(-1) + done) * size_of(from.dtype);
      const bool as_stored = from.dtype == to.dtype() && multiplier == 1;
      destination.stream.copy(
          chunk.data(), as_stored ? source : converted(source, from.dtype, chunk, multiplier), chunk.bytes());
      from.file->release_pages();
      destination.advance(chunk.bytes());
    }
  }

  /// Values for `chunk`, which last until the next call.
  const void* converted(const char* source, DType stored, const Tensor& chunk, float multiplier) {
    const int64_t count = chunk.size(0);
    aligned_.assign(source, source + count * size_of(stored));
    converted_.resize(count);
    convert(aligned_.data(), stored, converted_.data(), chunk.dtype(), count);
    if (chunk.dtype() == DType::kF32) {
      for (float& value : converted_) value *= multiplier;
    }
    return converted_.data();
  }

  Checkpoint checkpoint_;
  DType activations_;
  std::vector<char> aligned_;
  std::vector<float> converted_;
};

}  // namespace

std::unique_ptr<WeightSource> stored_weights(const std::filesystem::path& folder, DType activations) {
  return std::make_unique<StoredWeights>(folder, activations);
}

}  // namespace shunter
