#pragma once

#include <memory>

#include "engine/capacity.h"
#include "model/model.h"
#include "shunter/engine.h"

namespace shunter {

/// For each wait on the device before the first request.
inline constexpr Seconds kStartUpTimeout{600};

/// A device with a model loaded on it, and the memory that the model runs in.
class Rank {
 public:
  /// `options` have been resolved. Everything is checked before the first weight is copied.
  Rank(const EngineOptions& options, ModelPlan& plan);

  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] Stream& stream() const { return *stream_; }
  [[nodiscard]] Ops& ops() const { return *ops_; }
  [[nodiscard]] const Capacity& capacity() const { return capacity_; }

  /// Queues the model, as in `Decoder::forward`. The logits last until the next call.
  [[nodiscard]] Tensor forward(const Batch& batch, const Tensor& history,
                               const Tensor& experts_touched) const;

 private:
  std::unique_ptr<Device> device_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Ops> ops_;
  DType activations_;
  Capacity capacity_;
  Model model_;
  int64_t scratch_bytes_;
  Memory scratch_;
  Memory cache_;
};

}  // namespace shunter
