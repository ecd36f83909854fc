#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/formats.h"

// Benchmarks of single ops. Each makes random operands on `device` ("cpu" or "cuda"), throws if the op's
// output disagrees with plain arithmetic on a sample of rows, and only then times it. Activations are BF16.
namespace shunter::bench {

struct Measurement {
  double seconds = 0;  // The median time of one call.
  double error = 0;    // The largest relative error of a sampled row, in the L2 norm.
  int64_t bytes = 0;   // The fewest bytes that must go through memory.
  double flops = 0;
  std::string path;  // The kernels that ran, if there is a choice.
};

struct Bandwidth {
  std::string device_name;
  double bytes_per_second = 0;
};

Bandwidth measure_bandwidth(const std::string& device);

struct GemmCase {
  int64_t rows = 0;
  int64_t inputs = 0;
  int64_t outputs = 0;
  Format format = Format::kPlain;
};

Measurement measure_gemm(const std::string& device, const GemmCase& shape);

/// Gate and up, the activation, and down, over rows that are already grouped by expert.
struct ExpertsCase {
  std::vector<int64_t> rows;  // Of each expert.
  int64_t hidden = 0;
  int64_t inner = 0;
  Format format = Format::kPlain;
};

Measurement measure_experts(const std::string& device, const ExpertsCase& shape);

/// Each sequence attends from its last `new_tokens` to a `context` whose pages are scattered over the cache.
struct AttentionCase {
  int64_t sequences = 0;
  int64_t context = 0;
  int64_t new_tokens = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t rotated = 0;  // MLA's rope channels, beside a latent of `head_dim`. 0 means GQA.
  std::string backend;  // As SHUNTER_ATTENTION, which decides if this is empty.
};

Measurement measure_attention(const std::string& device, const AttentionCase& shape);

/// Each of a sequence's new tokens attends to `chosen` of its `rows`, which it picks at random.
struct SparseAttentionCase {
  int64_t sequences = 0;
  int64_t rows = 0;
  int64_t new_tokens = 0;
  int64_t heads = 0;
  int64_t chosen = 0;
  // DeepSeek-V4's further rows, with its sinks, norm and rotations. 0 means MLA, with rope keys.
  int64_t window = 0;
  bool fp8 = false;
  bool portable = false;
};

Measurement measure_sparse_attention(const std::string& device, const SparseAttentionCase& shape);

}  // namespace shunter::bench
