#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "model/families/families.h"
#include "model/layers/decoder.h"
#include "model/model_files.h"
#include "model/weights/weight_loader.h"

namespace shunter {

/// A decoder and the memory that holds its weights.
struct Model {
  Memory weights;
  Decoder decoder;
};

/// The sizes of a step's two scratch arenas.
struct ScratchBytes {
  int64_t first = 0;
  int64_t second = 0;  // Only the second micro-batch uses this one.
};

/// One rank's part of a model that has been checked and measured, but not yet loaded.
///
/// The decoder is built twice. Here it is built without memory, which finds every fault and every size in a
/// moment. `load` builds it again over one allocation and then copies the values.
class ModelPlan {
 public:
  struct Options {
    std::filesystem::path folder;
    std::string hf_overrides;  // A JSON object whose members replace those of config.json, or empty.
    DType activations = DType::kBF16;
    bool fp8_cache = false;
    bool random_weights = false;
    Format quantization = Format::kPlain;  // With kPlain, weights stay as they are stored.
    int drafts = 0;
    bool has_ngram_drafts = false;       // The drafts need no MTP layer.
    std::filesystem::path draft_folder;  // If it is empty, the model's own MTP layer drafts.
    Shard shard;
    bool hashes_weights = false;  // Whether `load` fills the files' digests.
    bool is_checked = false;  // Whether the caller has built the whole model already, and the layout fits it.
    Seconds storage_timeout = kStorageTimeout;
  };

  /// Throws InvalidInput if the config or the checkpoint is broken or unsupported, or cannot take the layout.
  /// Given another rank's `files`, it opens none of its own.
  explicit ModelPlan(const Options& options, std::shared_ptr<const ModelFiles> files = nullptr);

  [[nodiscard]] const std::shared_ptr<const ModelFiles>& files() const { return files_; }

  // These describe the shard. Their tensors have types and shapes, but no memory.
  [[nodiscard]] const Shard& shard() const { return shard_; }
  [[nodiscard]] ModelShape shape() const;
  [[nodiscard]] const DecoderConfig& config() const { return outline_.config(); }
  [[nodiscard]] int64_t layers_with_draft() const { return outline_.layers_with_draft(); }
  /// The shape of a step's ExpertLoad rows: [layers, local experts].
  [[nodiscard]] Shape load_shape() const {
    return {layers_with_draft(), shard_.experts(config().experts.count).count};
  }
  /// The gate projections of each MoE layer's experts.
  [[nodiscard]] std::vector<Matrix> expert_weights() const { return outline_.expert_weights(); }
  /// The first microscaled weight whose input must stay in BF16.
  [[nodiscard]] std::optional<Matrix> first_weight_only() const;
  [[nodiscard]] const std::vector<WeightInfo>& weights() const { return weights_; }
  [[nodiscard]] std::vector<CachePart> cache_parts() const { return outline_.cache_parts(); }
  [[nodiscard]] std::vector<ContextRead> context_reads(int64_t layer) const {
    return outline_.context_reads(layer);
  }
  [[nodiscard]] int64_t max_positions() const { return outline_.config().rope.max_positions; }
  [[nodiscard]] int64_t weight_bytes() const { return weight_bytes_; }
  /// The bytes of one page of the KV cache, over all layers.
  [[nodiscard]] int64_t page_bytes() const { return page_bytes_; }
  /// The bytes of one sequence's recurrent state, or 0 in a model without linear attention.
  [[nodiscard]] int64_t state_bytes() const { return state_bytes_; }
  [[nodiscard]] CacheSize cache_size(int64_t pages, int64_t states) const;
  /// The scratch memory for any step in which each DP rank has up to `tokens` tokens in `spans` sequences.
  [[nodiscard]] ScratchBytes scratch_bytes(int tokens, int spans) const;

  /// The ranks that share `loader` call it together. The values may still be on their way, in `stream`, when
  /// this returns. Throws InvalidInput if a file has changed since it was opened.
  Model load(WeightLoader& loader, Device& device, Stream& stream, Ops& ops, const Progress& progress);

 private:
  [[nodiscard]] Decoder build(WeightPlan& weights, const Shard& shard) const;
  Decoder build_outline(const Shard& shard);
  [[nodiscard]] ScratchBytes dry_run_step(int tokens, int spans, bool halved) const;

  DType activations_;
  bool fp8_cache_;
  int decode_width_;
  bool has_mtp_;
  Shard shard_;
  std::shared_ptr<const ModelFiles> files_;
  std::unique_ptr<WeightSource> source_;
  std::unique_ptr<WeightSource> draft_source_;  // Null unless the MTP layer is apart from the model.
  std::vector<WeightInfo> weights_;
  int64_t weight_bytes_ = 0;
  int64_t page_bytes_ = 0;
  int64_t state_bytes_ = 0;
  Decoder outline_;
};

}  // namespace shunter
