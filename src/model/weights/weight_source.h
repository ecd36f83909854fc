#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "ops/ops.h"

namespace shunter {

enum class Role : uint8_t {
  kNorm,        // Kept in F32.
  kBias,        // Likewise.
  kFilter,      // Likewise: a few weights that an op multiplies by on its way.
  kEmbedding,   // Cannot be FP8.
  kClassifier,  // A router or the output head, which FP8 releases leave unquantised.
  kProjection,
};

/// A run of rows that comes from one tensor of the checkpoint. Rows are counted over every axis but the last.
/// A piece with none is another rank's: it is checked, but not read.
struct Piece {
  std::string name;
  Shape stored_shape;
  int64_t rows = 0;
  int64_t from_row = 0;
  int64_t from_column = 0;
  int64_t to_row = 0;
  bool transposed =
      false;  // Its `rows` are then stored columns, and its columns are the rows from `from_row` on.
};

/// A tensor as the model holds it, which may join or split those of the checkpoint. Rows that no piece
/// covers are padding.
struct Weight {
  Role role = Role::kProjection;
  Shape shape;
  std::vector<Piece> pieces;
  // A norm is (what is stored + offset) * multiplier.
  float offset = 0;
  float multiplier = 1;

  /// Whether a piece starts inside one of the blocks that FP8 values share a scale in. Such a weight is kept
  /// in the activations' type.
  [[nodiscard]] bool cuts_scale_blocks() const {
    return std::ranges::any_of(pieces, [](const Piece& piece) {
      return piece.from_row % piece.stored_shape[-2] % kScaleBlock != 0 ||
             piece.from_column % kScaleBlock != 0;
    });
  }
};

/// Where values go, and whom to tell as they get there.
struct Destination {
  Stream& stream;
  Ops& ops;
  std::function<void(int64_t bytes)> advance;
};

/// Where the values of weights come from.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  [[nodiscard]] virtual bool has(const std::string& name) const = 0;
  /// Of a small sample of the values.
  [[nodiscard]] virtual size_t checksum() const { return 0; }
  /// Checks the pieces without reading their values, and returns the type that the weight is kept in.
  virtual DType inspect(const Weight& weight) = 0;
  /// Counts every tensor whose name starts so as used.
  virtual void pass_over(const std::string& /*prefix*/) {}
  /// Throws if the source holds a tensor that no inspected weight uses.
  virtual void require_all_used() const = 0;
  /// `out` is the piece's rows of the weight.
  virtual void fill(const Weight& weight, const Piece& piece, const Matrix& out,
                    const Destination& destination) = 0;
};

/// Ops read BF16 and FP8 as they are stored.
inline DType kept_type(Role role, DType stored, DType activations) {
  if (role == Role::kNorm || role == Role::kBias || role == Role::kFilter) return DType::kF32;
  return stored == DType::kBF16 || stored == DType::kFP8 ? stored : activations;
}

/// Reads the safetensors files in `folder`.
std::unique_ptr<WeightSource> stored_weights(const std::filesystem::path& folder, DType activations);

/// Makes values on the device, from the tensors' names. They are the same on every back end, and in every
/// layout that cuts no FP8 block.
std::unique_ptr<WeightSource> random_weights(const Storage& storage, int64_t layers, DType activations);

}  // namespace shunter
