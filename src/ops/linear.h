#pragma once

#include "ops/residual_stream.h"

namespace shunter {

/// input x weight^T, as model code asks for it. The back end's selector decides which kernel runs, whether
/// the input is quantised, and whether the norm before it and the residual sum after it are fused in.
struct Linear {
  LinearInput input;
  Matrix weight;      // [N, K], or [E, N, K] with a grouping
  Matrix up;          // Optional. The result is then silu(input x weight^T) * (input x up^T).
  Grouping grouping;  // Optional.
  Matrix side;        // Optional: a second, small weight for the same input.
  Tensor side_out;    // F32 [rows, the side's N]
  // Where the result goes; by default to a new buffer. F32 logits never get a block FP8 input.
  Tensor out;
  ResidualStream* residual = nullptr;  // The result, summed over the TP ranks, is added to this instead.
};

/// Returns the result, unless it goes to a residual stream.
Tensor linear(const Step& step, const Linear& op);

/// A buffer for the step's input to `weight`, for an op that can quantise as it writes. It is block FP8 if
/// the GEMM would quantise it anyway.
LinearInput input_buffer(const Step& step, const Matrix& weight);

/// down(silu(gate(x)) * up(x)), with the input, the grouping and the destination of `op`. The input of
/// experts, which have a grouping, is multiplied in the format that it comes in.
Tensor gated_mlp(const Step& step, const GatedWeights& weights, const Linear& op);

}  // namespace shunter
