#pragma once

#include "device/device.h"
#include "ops/arena.h"
#include "ops/cuda/attention/cudnn/sdpa_staging.h"
#include "ops/model_shape.h"

namespace shunter::cuda {

/// The heads of a rank's prefill attention. MLA's are those of its expanded form.
struct AttentionHeads {
  int heads;
  int kv_heads;
  int key_dim;
  int value_dim;

  static AttentionHeads of(const ModelShape& shape);
  static AttentionHeads of(const Gqa& op);
  static AttentionHeads of(const ExpandedMla& op);
  [[nodiscard]] bool is_mla() const { return key_dim != value_dim; }
  bool operator==(const AttentionHeads&) const = default;
};

/// Prefill attention by cuDNN, one span at a time. Two plans, one of them causal, take spans of any length:
/// what exceeds their buffers goes in several calls. A call has only one sequence, so none sees another's
/// NaN.
class CudnnAttention {
 public:
  /// Loads cuDNN, which compiles two kernels, and allocates up to 384 MiB. Throws with the cause if it
  /// cannot.
  CudnnAttention(Device& device, const Queue& queue, const AttentionHeads& heads);

  /// As in "cuDNN 9.19.0".
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const AttentionHeads& heads() const { return heads_; }
  [[nodiscard]] cudnn::SdpaLimits limits() const { return limits_; }
  /// Lowers the sizes of a call, or restores them, so that a small check can take the paths of a long span.
  void set_limits(const cudnn::SdpaLimits& limits);

  /// Whether a span has enough work to pay for the launches and copies that the portable kernel does without.
  [[nodiscard]] bool is_faster_for(const Span& span) const;
  /// Writes the span's rows of `out`, which is BF16 or FP8.
  void attend(const Gqa& op, const Span& span, const Matrix& out);
  /// The span's keys from `first_key` on start at row `chunk_row` of the op's chunk.
  void attend(const ExpandedMla& op, const Span& span, int first_key, int chunk_row);

 private:
  struct Workspace {
    cudnn::SdpaBuffers buffers;
    cudnn::PartialResults partials;  // For GQA. MLA's last from chunk to chunk, and come with the op.
  };

  [[nodiscard]] Workspace workspace_in(Arena& arena) const;
  Workspace allocate(Device& device);
  void run_plan(const cudnn::SdpaCall& call, float scale);

  Queue queue_;
  std::string name_;
  AttentionHeads heads_;
  cudnn::SdpaShape shape_;
  cudnn::SdpaLimits limits_;
  cudnn::Handle handle_;
  Memory memory_;
  Workspace workspace_;
  cudnn::SdpaPlan causal_;
  cudnn::SdpaPlan unmasked_;
};

}  // namespace shunter::cuda
