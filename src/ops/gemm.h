#pragma once

#include <cmath>
#include <cstdint>

#include "ops/matrix.h"

// The ops that multiply by a weight, in the notation of ops.h.
namespace shunter {

/// A run of rows that all go through one expert.
struct ExpertGroup {
  int32_t expert;
  int32_t first_row;
  int32_t row_count;
};

/// Row r of a group reads input[input_rows[r]] and writes out[output_rows[r]]. Other rows are left alone.
struct Grouping {
  Tensor groups;              // [G] of ExpertGroup. Those that are not empty are in order of their rows.
  Tensor input_rows;          // I32 [rows]; if absent, r itself
  Tensor output_rows;         // I32 [rows]; if absent, r itself
  int64_t expected_rows = 0;  // Over all groups, for choosing a kernel. 0: all that fit.
  bool is_settled = false;    // An earlier `Gemm` has used its groups, so weights can load before the input.
};

/// Running totals that an op adds its groups to. Both are optional.
struct ExpertLoad {
  Tensor touched;  // I64 [1]: the groups that have rows
  Tensor rows;     // I64 [local experts]
};

/// out = input x weight^T, or with `up`, silu(input x weight^T) * (input x up^T). K is a multiple of 16.
struct Gemm {
  Matrix input;       // ACT [any, K]; or in the weight's format, if that is what `select_gemm` chose
  Matrix weight;      // BF16, quantised or (CPU only) F32; [N, K], or [E, N, K] with a grouping
  Matrix up;          // optional; the same format and shape as `weight`
  Grouping grouping;  // optional
  Matrix out;         // [rows, N]; ACT or F32; or FP8, if the input is and `up` is given
  // A hint that the op just before is a `Gemm` whose output this one does not touch, so both may run at once.
  bool is_independent = false;
  // With `up`: the gate is first cut off above this, and up's product outside plus and minus this.
  float swiglu_limit = INFINITY;
};

/// The input of a fused op. With a `norm`, the kernel's prologue normalises it as `AddRmsNorm` does.
struct GemvInput {
  Tensor rows;  // ACT [T, K]
  Tensor norm;  // F32 [K], optional
  float epsilon = 0;
};

/// rows = scale * result, or rows += scale * result
struct GemvOutput {
  Tensor rows;  // [T, N]; ACT or F32. If it `adds`, ACT, and N is even.
  bool adds = false;
  float scale = 1;
};

/// A dense `Gemm` of a few tokens, with the norm before it and the residual sum after it.
struct FusedGemv {
  GemvInput input;
  Matrix weight;
  GemvOutput out;
  Matrix side;      // Optional: a second weight for the same input, small and not quantised.
  Tensor side_out;  // F32 [T, its N]
};

inline constexpr int kMaxGemvTokens = 4;

/// What `Linear` and `Moe` tell the back end's selector before they prepare an input.
struct GemmQuery {
  const Matrix& weight;
  int64_t rows;                // Over all of the weight's experts.
  bool may_fuse = false;       // The caller could run it as a `FusedGemv` or a `FusedMoe`.
  bool logits = false;         // The result is F32, so the caller will not quantise the input.
  int64_t inputs_per_row = 1;  // For a `FusedMoe`'s down weight: the experts that a token goes through.
};

struct GemmChoice {
  bool fused = false;
  Format input = Format::kPlain;  // Plain or the weight's. A `Gemm` makes a microscaled input itself.
};

}  // namespace shunter
