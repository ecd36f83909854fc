#include <algorithm>
#include <cstring>

#include "base/integers.h"
#include "base/numbers.h"
#include "checkpoint/checkpoint.h"
#include "model/weights/weight_plan.h"

namespace shunter {
namespace {

/// Bounds what loading holds in host memory beside the weights themselves.
constexpr int64_t kChunkElements = int64_t{4} << 20;

const char* element_of(const StoredTensor& tensor, int64_t row, int64_t column) {
  return tensor.data + (row * tensor.shape[-1] + column) * size_of(tensor.dtype);
}

/// What a copy reads: a stored tensor from one corner on, and what to multiply it by.
struct Source {
  const StoredTensor& values;
  int64_t first_row;
  int64_t first_column;
  float offset = 0;
  float multiplier = 1;
  const StoredTensor* scales = nullptr;  // Of FP8 values that are kept in a wider type.
};

class StoredWeights final : public WeightSource {
 public:
  StoredWeights(const std::filesystem::path& folder, DType activations)
      : checkpoint_(folder), activations_(activations) {}

  [[nodiscard]] bool has(const std::string& name) const override { return checkpoint_.has(name); }
  [[nodiscard]] size_t checksum() const override { return checkpoint_.sample_checksum(); }
  void pass_over(const std::string& prefix) override { checkpoint_.pass_over(prefix); }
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
    return kept == DType::kFP8 && weight.cuts_scale_blocks() ? activations_ : kept;
  }

  void fill(const Weight& weight, const Piece& piece, const Matrix& out,
            const Destination& destination) override {
    const StoredTensor& values = values_of(piece);
    const bool widened = values.dtype == DType::kFP8 && !out.scales;
    const auto place = [&](const Source& from, const Tensor& to) {
      piece.transposed ? copy_transposed(from, to, destination) : copy(from, to, destination);
    };
    place({values, piece.from_row, piece.from_column, weight.offset, weight.multiplier,
           widened ? &scales_of(piece) : nullptr},
          out.values);
    if (!out.scales) return;
    place({scales_of(piece), scale_row(piece.stored_shape, piece.from_row), piece.from_column / kScaleBlock},
          out.scales);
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
    require<InvalidInput>(role == Role::kProjection || role == Role::kClassifier, label,
                          " has type F8_E4M3, but must be BF16, F16 or F32");
    const int64_t first_row = piece.from_row % piece.stored_shape[-2];
    require<InvalidInput>(piece.stored_shape.rank() < 3 || first_row % kScaleBlock == 0, label,
                          " must be split at row ", first_row, ", but its scales cover ", kScaleBlock,
                          " rows each");
    const StoredTensor& scales = scales_of(piece);
    require<InvalidInput>(scales.dtype != DType::kFP8, scales.label(),
                          " has type F8_E4M3, but must be BF16, F16 or F32");
  }

  /// Fills `to`, which is [rows, columns].
  void copy(const Source& from, const Tensor& to, const Destination& destination) {
    const int64_t chunk_rows = ceil_div(kChunkElements, to.size(1));
    const bool as_stored = from.values.dtype == to.dtype() && from.offset == 0 && from.multiplier == 1;
    for (int64_t done = 0; done < to.size(0); done += chunk_rows) {
      const Tensor chunk = to.slice(0, done, std::min(chunk_rows, to.size(0) - done));
      const void* source = element_of(from.values, from.first_row + done, 0);
      if (!as_stored || to.size(1) != from.values.shape[-1]) {
        staged_.resize(chunk.bytes());
        const Tensor staged(staged_.data(), chunk.dtype(), chunk.shape());
        for (int64_t row = 0; row < chunk.size(0); ++row)
          stage_row(from, from.first_row + done + row, staged[row], as_stored);
        source = staged_.data();
      }
      destination.stream.copy(chunk.data(), source, chunk.bytes());
      from.values.file->release_pages();
      destination.advance(chunk.bytes());
    }
  }

  /// For matrices as small as one head's.
  void copy_transposed(const Source& from, const Tensor& to, const Destination& destination) {
    const int64_t element = size_of(to.dtype());
    std::vector<char> row(to.size(0) * element);
    staged_.resize(to.bytes());
    for (int64_t column = 0; column < to.size(1); ++column) {
      stage_row(from, from.first_row + column, {row.data(), to.dtype(), {to.size(0)}},
                from.values.dtype == to.dtype());
      for (int64_t i = 0; i < to.size(0); ++i)
        std::memcpy(&staged_[(i * to.size(1) + column) * element], &row[i * element], element);
    }
    destination.stream.copy(to.data(), staged_.data(), to.bytes());
    destination.advance(to.bytes());
  }

  void stage_row(const Source& from, int64_t row, const Tensor& to, bool as_stored) {
    const char* source = element_of(from.values, row, from.first_column);
    if (as_stored) {
      std::memcpy(to.data(), source, to.bytes());
      return;
    }
    row_.resize(to.size(0));
    convert(source, from.values.dtype, row_.data(), DType::kF32, to.size(0));
    float factor = from.multiplier;
    for (int64_t i = 0; i < to.size(0); ++i) {
      const int64_t column = from.first_column + i;
      if (from.scales != nullptr && (i == 0 || column % kScaleBlock == 0)) {
        const char* scale = element_of(*from.scales, scale_row(from.values.shape, row), column / kScaleBlock);
        convert(scale, from.scales->dtype, &factor, DType::kF32, 1);
      }
      row_[i] = (row_[i] + from.offset) * factor;
    }
    convert(row_.data(), DType::kF32, to.data(), to.dtype(), to.size(0));
  }

  Checkpoint checkpoint_;
  DType activations_;
  std::vector<char> staged_;
  std::vector<float> row_;
};

}  // namespace

std::unique_ptr<WeightSource> stored_weights(const std::filesystem::path& folder, DType activations) {
  return std::make_unique<StoredWeights>(folder, activations);
}

}  // namespace shunter
