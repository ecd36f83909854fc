#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "base/integers.h"

// The records and arithmetic of sampling, shared by both back ends.
namespace shunter {

inline constexpr int kMaxTopLogprobs = 20;

struct SamplingRow {
  uint64_t seed = 0;
  int32_t wanted = 1;  // 0 for padding, and for a prompt that this step does not finish.
  int32_t prompt_length = 0;
  float temperature = 0;  // 0 is greedy, and the lowest id wins a tie.
  int32_t top_k = 0;      // 0 keeps all.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  int32_t bias_count = 0;
  int32_t top_logprobs = 0;
  int32_t mask_count = 0;  // Rows in `Sample::masks`. If not 0, only a token that had a mask is accepted.
  uint32_t mask_ticket =
      0;  // If not 0, `FetchMasks` looks for masks with this ticket, and sets `mask_count`.
};

/// Describes the masks that the host has for one slot. The host may write it while a step runs.
struct MaskHeader {
  uint32_t ticket = 0;  // It names the step that the masks are for, and is written after them and `count`.
  int32_t count = 0;
  uint32_t fetched = 0;  // The device writes the ticket here when it takes the masks.
};

/// A sequence names each token at most once.
struct LogitBias {
  int32_t token;
  float bias;
};

/// Log-probabilities are the model's own: before bias, penalties, temperature and filters.
struct Sampled {
  int32_t token;  // With `Sample::given` the token is known, so this is its rank: 1 for the likeliest.
  float logprob;
  // The best comes first, and the lowest id wins a tie. Entries past the end of a tiny vocabulary are -1.
  int32_t top_tokens[kMaxTopLogprobs];  // NOLINT(modernize-avoid-c-arrays): device code reads these.
  float top_logprobs[kMaxTopLogprobs];  // NOLINT(modernize-avoid-c-arrays)
};

SHUNTER_HOST_DEVICE inline bool has_penalties(const SamplingRow& row) {
  return row.repetition_penalty != 1 || row.frequency_penalty != 0 || row.presence_penalty != 0;
}

/// A mask has a bit for each token, starting at each word's lowest bit.
SHUNTER_HOST_DEVICE inline bool allows(const uint32_t* mask, int token) {
  return (mask[token / 32] >> static_cast<unsigned>(token % 32) & 1U) != 0;
}

/// The score of a token that is in the history. `generated` counts its uses after the prompt.
SHUNTER_HOST_DEVICE inline float penalised(float score, const SamplingRow& row, int generated) {
  score = score > 0 ? score / row.repetition_penalty : score * row.repetition_penalty;
  if (generated == 0) return score;
  return score - row.frequency_penalty * static_cast<float>(generated) - row.presence_penalty;
}

/// A bijection in which every output bit depends on every input bit (SplitMix64's constants).
SHUNTER_HOST_DEVICE inline uint64_t scramble(uint64_t bits) {
  bits += 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31U);
}

/// Noise depends on the seed and the position alone, so batching and preemption cannot change a draw.
SHUNTER_HOST_DEVICE inline uint64_t noise_key(uint64_t seed, int position) {
  return scramble(scramble(seed) + static_cast<uint64_t>(position));
}

/// The random bits behind a token's noise. A smaller value gives larger noise.
SHUNTER_HOST_DEVICE inline uint32_t noise_bits(uint64_t key, int token) {
  return static_cast<uint32_t>(scramble(key + static_cast<uint64_t>(token)) >> 32U);
}

/// Large noise comes from small uniforms, where floats are dense, so rare tokens keep their true odds.
SHUNTER_HOST_DEVICE inline float noise_uniform(uint64_t key, int token) {
  return fminf((static_cast<float>(noise_bits(key, token)) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
}

/// The token with the largest score / temperature + noise is a draw from the softmax.
inline float gumbel_noise(uint64_t key, int token) { return -logf(-log1pf(-noise_uniform(key, token))); }

/// An upper bound on `gumbel_noise`, ten times cheaper on the host. The noise is at most -log of its uniform,
/// and each leading zero of the uniform's bits adds less than 0.7 to that.
inline float noise_limit(uint64_t key, int token) {
  return 0.7F * static_cast<float>(std::countl_zero(noise_bits(key, token)) + 1);
}

SHUNTER_HOST_DEVICE inline uint32_t random_bits(uint64_t seed, int64_t index) {
  return static_cast<uint32_t>(scramble(scramble(seed) + static_cast<uint64_t>(index)) >> 32U);
}

/// Element `index` of `Ops::fill_random`: uniform, with a mean of 0 and a deviation of 1.
SHUNTER_HOST_DEVICE inline float random_element(uint64_t seed, int64_t index) {
  const auto bits = static_cast<int32_t>(random_bits(seed, index));
  return static_cast<float>(bits) * (0x1p-31F * 1.7320508F);
}

}  // namespace shunter
