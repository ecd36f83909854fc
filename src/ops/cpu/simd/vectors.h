#pragma once

#include <cstddef>
#include <cstdint>

// Vectorised passes over one array. Results depend on the values and their count, never on their address.
namespace shunter::cpu {

/// The prefetch distance in bytes. On Zen 3 it makes a sequential read a tenth faster.
inline constexpr int64_t kStreamLookahead = 512;

/// A prefetch past the end of the data is harmless.
inline void prefetch(const void* position, int64_t lookahead) {
  __builtin_prefetch(static_cast<const std::byte*>(position) + lookahead);
}

/// Gives a score the weight exp((score - peak) * factor). No score may be above `peak`.
struct Softmax {
  float peak = 0;
  float factor = 1;
};

/// -infinity if there are no values.
float largest(const float* values, int64_t count);

float sum_of_squares(const float* values, int64_t count);

/// Writes each score's weight to `weights`, which may be `scores`, and returns their sum.
float exponentiate(const float* scores, int64_t count, Softmax softmax, float* weights);

/// gates = silu(gates) * ups
void gate(float* gates, const float* ups, int64_t count);

/// The exclusive or of all the bytes.
uint8_t fold_bytes(const uint8_t* bytes, int64_t count);

}  // namespace shunter::cpu
