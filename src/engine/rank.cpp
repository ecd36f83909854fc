#include "engine/rank.h"

#include "engine/memory_plan.h"

namespace shunter {
namespace {

std::unique_ptr<Ops> create_ops_for(const ModelShape& shape, Device& device, Stream& stream) {
  std::unique_ptr<Ops> ops = create_ops(device, stream);
  ops->require_support(shape);
  return ops;
}

}  // namespace

Rank::Rank(const EngineOptions& options, ModelPlan& plan)
    : device_(options.device == "cuda" ? open_cuda() : open_cpu(options.cpu_threads)),
      stream_(device_->create_stream()),
      ops_(create_ops_for(plan.shape(), *device_, *stream_)),
      activations_(plan.shape().activations),
      capacity_(plan_memory(options, plan, device_->memory())),
      model_(plan.load(*device_, *stream_, *ops_, options.on_progress)),
      scratch_bytes_(plan.scratch_bytes(capacity_.step_tokens, capacity_.sequences)),
      scratch_(device_->allocate(scratch_bytes_)) {
  const int64_t cache_bytes = capacity_.pages * plan.page_bytes();
  cache_ = device_->allocate(cache_bytes);
  Arena cache(cache_.get(), cache_bytes);
  model_.decoder.place_cache(cache, {.dtype = activations_, .pages = capacity_.pages});
  stream_->synchronize(Deadline(kStartUpTimeout));
}

Tensor Rank::forward(const Batch& batch, const Tensor& history, const Tensor& experts_touched) const {
  Arena scratch(scratch_.get(), scratch_bytes_);
  return model_.decoder.forward({.ops = *ops_,
                                 .scratch = scratch,
                                 .activations = activations_,
                                 .batch = batch,
                                 .experts_touched = experts_touched},
                                history);
}

}  // namespace shunter
