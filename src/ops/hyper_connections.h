#pragma once

#include "ops/elementwise.h"

// Manifold-constrained hyper-connections (mHC), which give a token N residual streams in place of one. From
// the streams, each block computes three sets of coefficients: `pre` sums the streams into the block's input,
// `post` spreads its result over them, and `comb` mixes them with each other.
namespace shunter {

inline constexpr int kMaxStreams = 8;
/// The CUDA kernels sum the logits in slices of this many channels, each into this many floats of workspace.
inline constexpr int kHyperSliceChannels = 128;
inline constexpr int kHyperSliceSums = 32;

/// With logits = projection x (the streams as one row, under an RMS norm without weights), in runs of N, N
/// and N * N, and z = scales[run] * logits + bias:
///   pre = sigmoid(z) + epsilon;  post = 2 * sigmoid(z);  comb = Sinkhorn(softmax of each row of z + epsilon)
/// Sinkhorn divides the columns by their sums + epsilon, and then `iterations` - 1 times the rows and the
/// columns. The output head has only the first run.
struct HyperWeights {
  Tensor projection;  // F32 [N * (N + 2), N * hidden], or for the head [N, N * hidden]
  Tensor bias;        // F32 [the projection's rows]
  Tensor scales;      // F32 [3], or for the head [1]
  int iterations = 0;
  float epsilon = 0;
};

/// What the streams hold before a `HyperConnect`.
enum class StreamState : uint8_t {
  kEmpty,  // Anything. Each stream becomes the update.
  kGiven,  // Their first values. Each stream gains the update.
  // What the last `HyperConnect` on these tokens left, after which at least one GEMM has run.
  kConnected,
};

/// All that lies between two blocks. It ends the last one, with that block's coefficients:
///   stream k = post[k] * update + the sum over j of comb[j, k] * stream j
/// Then it finds the next block's coefficients, and gives that block the RMS norm of the sum of pre[k] *
/// stream k.
struct HyperConnect {
  AddRmsNorm norm;  // Its `residual` is the streams, ACT [T, N * hidden]. It must have an update.
  HyperWeights weights;
  StreamState state = StreamState::kConnected;
  // F32 [T, N * (N + 1)]: `post` and `comb`, from one op to the next, in a form that is the back end's own.
  Tensor coefficients;
  Tensor workspace;  // F32 [T, ceil(hidden / kHyperSliceChannels) * kHyperSliceSums]

  [[nodiscard]] int stream_count() const {
    return static_cast<int>(norm.residual.size(1) / norm.out.size(1));
  }
  [[nodiscard]] bool is_head() const { return weights.projection.size(0) == stream_count(); }
};

}  // namespace shunter
