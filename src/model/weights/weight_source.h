#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/digests.h"
#include "checkpoint/storage.h"
#include "checkpoint/stored_weight.h"
#include "ops/ops.h"
#include "ops/weight_layout.h"

namespace shunter {

enum class Role : uint8_t {
  kNorm,        // A norm is held in F32.
  kBias,        // So is a bias.
  kFilter,      // So are the few weights of a convolution or of a shared expert's gate.
  kIndices,     // A table of integers is held in I32.
  kEmbedding,   // An embedding table cannot be quantised.
  kClassifier,  // A router, the LM head or the like, which most checkpoints leave unquantised.
  kProjection,
};

/// A run of rows that comes from one tensor of the checkpoint. Rows are counted over every axis but the last.
/// A piece without rows is another rank's: it is checked, but not read.
struct Piece {
  std::string name;
  Shape stored_shape;
  int64_t rows = 0;
  int64_t from_row = 0;
  int64_t from_column = 0;
  int64_t to_row = 0;
  bool transposed = false;  // If set, `rows` counts stored columns, and the columns start at row `from_row`.
};

/// The format in which a weight is held on the device.
struct ResidentType {
  Format format = Format::kPlain;
  DType dtype = DType::kBF16;  // The element type, if the weight is not quantised.
  bool weight_only = false;    // Whether the weight's input must stay in BF16.
  bool per_channel = false;    // Whether FP8 has a scale for each row too.

  bool operator==(const ResidentType&) const = default;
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
  int64_t index_limit = 0;    // Indices must be below this, and not negative.
  bool is_duplicate = false;  // Another weight has the same values in another layout, and a token uses one.
  int64_t spare_experts = 0;  // Leaves room for this many more matrices after a stack of experts.
  Matrix room;                // Optional: such room. The weight lies there, if that has its type and shape.

  /// Whether the pieces respect the type's scales. If not, the weight is dequantised as it loads. FP8
  /// `has_blocks` unless all its scales are for whole rows.
  [[nodiscard]] bool can_be_kept_in(const ResidentType& type, bool has_blocks = true) const {
    const Format format = type.format;
    return format == Format::kPlain || std::ranges::all_of(pieces, [&](const Piece& piece) {
             if (is_microscaled(format))
               return !piece.transposed && piece.from_column % kMicroscaledWidth == 0 &&
                      shape[-1] % kMicroscaledWidth == 0;
             if (type.per_channel && piece.transposed) return false;
             if (!has_blocks && row_in_band(piece) == 0) return true;
             return piece.from_row % piece.stored_shape[-2] % kScaleBlock == 0 &&
                    piece.from_column % kScaleBlock == 0;
           });
  }

  /// The index of a piece's first row among the 128 rows that one row of scales covers.
  [[nodiscard]] int64_t row_in_band(const Piece& piece) const {
    return piece.to_row % shape[-2] % kScaleBlock;
  }
};

/// A window of one of a checkpoint's weights. It refers to nothing that belongs to a rank.
struct StoredRows {
  const TensorFiles* files = nullptr;
  Digests* digests = nullptr;  // Null unless the weights are hashed.
  const StoredTensor* values = nullptr;
  // These three open the StoredWeight.
  std::string name;
  Shape shape;
  Format declared = Format::kPlain;
  Format quantization = Format::kPlain;  // The rows are converted to this, unless it is kPlain.
  Window window;
};

/// A piece that is still to be read, and its place as in `WeightSource::fill`.
struct PieceRead {
  StoredRows rows;
  const Weight* weight;
  const Piece* piece;
  Matrix out;
};

/// A source queues the values on the stream, or lists what the WeightLoader must read.
struct Destination {
  Stream& stream;
  Ops& ops;
  std::vector<PieceRead>& reads;
};

/// Supplies the weights' values, from a checkpoint or at random.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  [[nodiscard]] virtual bool has(const std::string& name) const = 0;
  /// Checks the pieces without reading their values.
  virtual ResidentType inspect(const Weight& weight) = 0;
  /// Reads a whole tensor to the host at once, dequantised. Without a `shape` it may have any, or be missing.
  /// The result is empty for a missing tensor, and for random weights, whose values are all ordinary.
  virtual std::vector<float> peek(const std::string& /*name*/, const std::optional<Shape>& /*shape*/) {
    return {};
  }
  /// Counts every tensor whose name starts so as used.
  virtual void pass_over(const std::string& /*prefix*/) {}
  /// Throws if the source holds a tensor that no inspected weight uses.
  virtual void require_all_used() const {}
  /// `out` is the piece's rows of the weight, and the rows of scales that cover them.
  virtual void fill(const Weight& weight, const Piece& piece, const Matrix& out,
                    const Destination& destination) = 0;
  /// Makes the load hash this rank's share of the tensors that no weight uses.
  virtual void hash_unused(int /*rank*/, int /*ranks*/) {}
};

/// Ops read BF16 and quantised weights as they are stored. `quantized_inputs` is as in Storage.
inline ResidentType resident_type(Role role, Format format, DType stored, DType activations,
                                  const std::set<Format>& quantized_inputs) {
  if (role == Role::kNorm || role == Role::kBias || role == Role::kFilter) return {.dtype = DType::kF32};
  if (role == Role::kIndices) return {.dtype = DType::kI32};
  if (format != Format::kPlain) return {.format = format, .weight_only = !quantized_inputs.contains(format)};
  return {.dtype = stored == DType::kBF16 ? stored : activations};
}

/// The rows to read at once, in whole scale blocks. This bounds the host memory that loading needs.
inline int64_t chunk_rows(int64_t row_bytes, int64_t chunk_bytes) {
  return round_up(ceil_div(chunk_bytes, row_bytes), kScaleBlock);
}

struct ReadOptions {
  DType activations = DType::kBF16;
  Format declared = Format::kPlain;
  Format quantization = Format::kPlain;  // Projections are converted to this, unless it is kPlain.
  std::set<Format> quantized_inputs{Format::kBlockFp8};  // As in Storage.
};

/// Reads `files`, and adds what it reads to `digests` unless that is null. Both must outlive the result.
std::unique_ptr<WeightSource> stored_weights(const TensorFiles& files, Digests* digests,
                                             const ReadOptions& options);

/// Makes values on the device, from the tensors' names. They are the same on every back end, and in every
/// layout that cuts no block or group.
std::unique_ptr<WeightSource> random_weights(const Storage& storage, int64_t layers, DType activations);

}  // namespace shunter
