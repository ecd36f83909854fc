#pragma once

#include <functional>

#include "ops/step.h"

namespace shunter {

class ResidualStream;
struct HyperWeights;

/// The input of a `Linear`: a tensor, or `ResidualStream::normed()`.
struct LinearInput {
  Tensor values;     // ACT [rows, K]
  Matrix quantized;  // Optional: the same rows in FP8.
  ResidualStream* stream = nullptr;
};

/// The residual stream of one batch, as a pre-norm transformer's blocks read it and add to it.
///
/// A block's residual sum and the next block's norm are put off until that block reads its input. They then
/// cost one pass together with the all-reduce and the FP8 quantisation, or none if GEMVs fuse them.
///
/// With hyper-connections a token has several streams. Blocks see no difference.
class ResidualStream {
 public:
  struct Options {
    Tensor rows;    // ACT [T, streams * hidden]
    Tensor addend;  // ACT [T, hidden]: added to each stream before the first norm. Optional with one stream.
    Tensor normed;  // ACT [T, hidden]. The norms write here.
    float epsilon = 0;
    float scale = 1;        // Multiplies every block's result.
    bool is_empty = false;  // With several streams: `rows` may hold anything, and count as zeros.
  };

  /// `step` must outlive the stream.
  ResidualStream(const Step& step, const Options& options);

  /// Frees the last block's buffers. The next block's input is the stream under this RMS norm.
  /// Several streams need the block's `hyper` weights, which must last until it has read its input.
  void start_block(const Tensor& norm, const HyperWeights* hyper = nullptr);
  [[nodiscard]] LinearInput normed() { return {.stream = this}; }
  /// Queues the norm, unless this block has done so already. `next_weights` is as in `AddRmsNorm`.
  LinearInput normalize(bool also_fp8 = false, const std::array<Tensor, 2>& next_weights = {});
  /// Multiplies this block's result, which it has yet to add, by a factor that is the same on all TP ranks.
  void scale_result(float factor) { result_scale_ *= factor; }

  // `Linear` and `Moe` use these. A block reads its input before it writes to any buffer.
  [[nodiscard]] GemvInput gemv_input();
  /// Where a fused kernel is to leave the block's result.
  [[nodiscard]] GemvOutput gemv_output();
  /// Where a GEMM is to leave the block's result, of which each TP rank has a partial sum.
  [[nodiscard]] Tensor gemm_output();
  void add(const Update& update, bool needs_all_reduce);

  /// If set, the block has stopped with its tokens on the wire, so that another micro-batch can compute.
  /// Calling it takes the block on, and may set it again.
  std::function<void()> continuation;

 private:
  [[nodiscard]] int64_t hidden() const { return options_.normed.size(1); }
  [[nodiscard]] int64_t streams() const { return options_.rows.size(1) / hidden(); }
  void connect_streams(AddRmsNorm norm, bool needs_all_reduce);

  const Step& step_;
  Options options_;
  Matrix quantized_;
  // These two are as in `HyperConnect`, and absent with one stream.
  Tensor coefficients_;
  Tensor workspace_;
  bool is_connected_ = false;
  int64_t mark_ = 0;
  Update pending_;
  bool needs_all_reduce_ = false;
  Tensor norm_;
  const HyperWeights* hyper_ = nullptr;
  float result_scale_ = 1;
  LinearInput normalized_;  // Empty until this block's norm is queued.
};

}  // namespace shunter
