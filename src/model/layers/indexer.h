#pragma once

#include "checkpoint/config.h"
#include "model/layers/block.h"
#include "model/weights/module.h"
#include "ops/indexer.h"

namespace shunter {

/// What any kind of indexer keeps: its sizes and its cache. Every TP rank holds all of it, so all make the
/// same choice without exchanging anything.
class IndexerKeys {
 public:
  /// A key stands for `ratio` tokens.
  explicit IndexerKeys(const DecoderConfig& config, int64_t ratio = 1);

  void place_cache(Arena& arena, const CacheSize& size);
  [[nodiscard]] std::vector<CachePart> cache_parts() const;
  [[nodiscard]] ContextRead context_read() const;
  /// As `select_keys`, with this cache.
  void select(const Step& step, SelectKeys op) const;

 private:
  IndexerConfig config_;
  int64_t ratio_;
  int64_t most_positions_;
  IndexerCache cache_;
};

/// The indexer of DeepSeek-V3.2 and GLM-5, which has a key for each token.
class Indexer : public IndexerKeys {
 public:
  Indexer(const Module& indexer, const DecoderConfig& config);

  /// Leaves each token's list in `step`. `low_rank_queries` are MLA's, and `attention_queries` what it makes
  /// of them.
  void choose(const Step& step, const LinearInput& hidden, const LinearInput& low_rank_queries,
              const Tensor& attention_queries) const;

 private:
  bool interleaved_;
  Matrix wq_b_;
  Matrix wk_;
  Matrix weights_proj_;
  Tensor k_norm_;
  Tensor k_norm_bias_;
};

}  // namespace shunter
