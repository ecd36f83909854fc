#pragma once

#include <optional>

#include "checkpoint/config.h"
#include "model/layers/indexer.h"
#include "ops/compressor.h"
#include "ops/sparse_attention.h"

namespace shunter {

/// DeepSeek-V4's attention: to a sliding window of tokens, and to entries that each pool `ratio` tokens.
/// Every TP rank holds the whole cache, and a share of the heads.
class CompressedAttention final : public Block {
 public:
  /// `ratio` is 0, kSparseRatio or kDenseRatio. At 0 the layer has only the window, and rotates by
  /// `window_rope` instead of the config's RoPE.
  CompressedAttention(const Module& attn, const DecoderConfig& config, int ratio, const Rope& window_rope);

  void place_cache(Arena& arena, const CacheSize& size) override;
  [[nodiscard]] std::vector<CachePart> cache_parts() const override;
  [[nodiscard]] std::vector<ContextRead> context_reads() const override;
  void forward(const Step& step, ResidualStream& residual) const override;

 private:
  void read_compressors(const Module& attn, const DecoderConfig& config);
  void read_output(const Module& attn, const DecoderConfig& config);

  [[nodiscard]] Tensor rotary(const Step& step) const;
  /// Writes the cache. The op that it returns has the normalised low-rank queries and the lists.
  [[nodiscard]] CompressAndCache compress(const Step& step, const LinearInput& hidden) const;
  /// The entries that each token attends to. `queries` are what `query_proj_` gave.
  [[nodiscard]] RowTable choose_entries(const Step& step, const CompressAndCache& compressed,
                                        const Tensor& queries) const;
  /// A buffer for the heads' results, with a row for each token and group.
  [[nodiscard]] LinearInput result_buffer(const Step& step) const;

  CompressedConfig config_;
  int ratio_;
  Share heads_;
  Share groups_;
  int64_t head_dim_;
  int64_t top_k_;
  float scale_;
  float epsilon_;
  float rope_scale_;
  float cache_scale_ = 1;  // The window and the entries hold their values divided by this.
  Tensor frequencies_;
  FusedProjection down_proj_;  // Gives the low-rank query and the token's row.
  Tensor q_norm_;
  Tensor kv_norm_;
  FusedProjection query_proj_;  // Gives the queries, and then the indexer's.
  Tensor sinks_;
  // Gives each compressor's values and gates, and then the weights of the indexer's heads.
  FusedProjection compressor_proj_;
  int64_t compressor_columns_ = 0;  // Those before the weights.
  Compressor compressor_;
  Compressor index_compressor_;
  std::optional<IndexerKeys> indexer_;
  Matrix wo_a_;  // [groups, rank, a group's channels], or without the first axis if the rank has one group
  Matrix wo_b_;
  CompressedCache cache_;
};

}  // namespace shunter
