#pragma once

#include "ops/batch.h"

// The indexer of sparse attention, in the notation of ops.h. It has H query heads and one key head of D
// channels, and chooses the K entries of the context that each token attends to.
namespace shunter {

struct Step;

/// One layer's keys. A key stands for kPageTokens / `keys.size(2)` tokens, which is called the ratio.
struct IndexerCache {
  Tensor keys;    // FP8, or (CPU only) F32: [pages, 1, keys in a page, D]
  Tensor scales;  // F32 [pages, 1, keys in a page, 1]: multiplies the key

  [[nodiscard]] int ratio() const { return kPageTokens / static_cast<int>(keys.size(2)); }
};

/// Scores are stored for whole tiles of this many keys, with one maximum for each group in a tile.
inline constexpr int kIndexerTileKeys = 64;
inline constexpr int kIndexerGroupKeys = 16;
inline constexpr int kIndexerTileWords = kIndexerTileKeys + kIndexerTileKeys / kIndexerGroupKeys;
/// The tokens whose scores `IndexerWorkspace::scores` must be able to hold at once.
inline constexpr int kLeastScoredTokens = 24;
inline constexpr int kIndexerPlanWords = 12;

struct IndexerWorkspace {
  Tensor queries;  // FP8 [T * H, D]
  Tensor weights;  // F32 [T, H]
  Tensor plan;     // I32 [T + 2, kIndexerPlanWords]
  Tensor scores;   // I32 [any, kIndexerTileWords]. Tokens go through it in as many rounds as they need.
};

/// Caches the step's keys, and lists the K best keys that each token can see.
///
/// The token at position p sees the keys below (p + 1) / ratio. A key's score is the sum over the heads of
/// weight * max(query . key, 0). NaN is the best score, and of equal scores the earlier key is the better. A
/// list is in order of position, and depends on nothing but its token's inputs and the cache.
///
/// With an FP8 cache, each query and key gets a Walsh-Hadamard transform, which keeps their products up to a
/// factor and spreads out large channels. It is then rounded to FP8, with one scale.
struct SelectKeys {
  Batch batch;
  Tensor positions;   // from LocateTokens
  Tensor cache_rows;  // from LocateTokens
  Tensor queries;     // ACT [T, H * D], strided
  Tensor weights;     // F32 [T, H], strided. A positive factor on all of them changes nothing.
  Tensor keys;        // ACT [T, D], strided. Only the last token of each ratio's worth has one.
  Tensor key_norm;    // F32 [D], optional: the weight of a LayerNorm on the keys
  Tensor key_bias;    // F32 [D], with `key_norm`
  float epsilon = 0;
  Tensor rotary;             // From RotaryTable, optional. It turns the first channels of queries and keys.
  bool interleaved = false;  // Whether RoPE's pairs are neighbours, or lie half of those channels apart.
  // The same, optional. Interleaved RoPE turns the last channels of the queries, and leaves the keys alone.
  Tensor query_rotary;
  IndexerCache cache;
  int64_t most_positions = 0;  // No span is longer.
  Tensor rows;                 // out, I32 [T, K]: page * the keys in a page + the key's place in it
  Tensor counts;               // out, I32 [T]: the length of each list; 0 for padding
  // ACT [T, any], strided: the attention's queries. A list cannot hold a NaN, so a token whose inputs are not
  // finite, or whose best scores are not, gets one in its first channel here.
  Tensor poisoned;
  IndexerWorkspace workspace;
};

/// Copies the lists of some tokens.
struct GatherLists {
  Tensor rows;        // I32 [any, K]
  Tensor counts;      // I32 [any]
  Tensor tokens;      // I32 [T]
  Tensor out_rows;    // I32 [T, K]
  Tensor out_counts;  // I32 [T]
};

/// Runs `op` on the step's batch, positions and cache rows, and leaves the lists in `Step::chosen_rows` and
/// `Step::chosen_counts`. The workspace is scratch memory, of which the scores take at most 256 MiB at up to
/// two million keys a sequence.
void select_keys(const Step& step, SelectKeys op);

/// Gives `step` room for lists of `top_k` rows.
void take_lists(Step& step, int64_t top_k);

/// Keeps only the lists of `tokens`, which a later pass with one row for each of them attends to again.
void reuse_lists(Step& step, const Tensor& tokens);

}  // namespace shunter
