#include "engine/worker/step_cost.h"

namespace shunter {
namespace {

/// A device's costs, in the bytes that it could read in the same time.
struct DeviceCosts {
  double layer_latency;  // The launches and waits of one layer.
  double weight_use;     // Multiplying one token by one weight.
};
// The GPU's are fitted to steps of Qwen3-30B-A3B on an H200, with and without drafts, at batches of 1 to 64.
constexpr DeviceCosts kGpu{.layer_latency = 7e7, .weight_use = 0.012};
constexpr DeviceCosts kCpu{.layer_latency = 2e6, .weight_use = 0.2};

/// How many times slower than memory the all-to-all's links are.
constexpr double kNvLinkSlowness = 10;
constexpr double kNetworkSlowness = 60;
/// A token goes to an expert in 8 bits a channel, and returns in 16.
constexpr double kExchangedBytes = 3;

}  // namespace

StepCost estimate_step_cost(const EngineSettings& settings, const ModelPlan& model) {
  const DeviceCosts device = settings.device.is_gpu() ? kGpu : kCpu;
  const ModelShape shape = model.shape();
  const Layout layout = model.shard().layout;
  const auto layers = static_cast<double>(model.layers_with_draft());
  const auto head_weights = static_cast<double>(shape.vocabulary * shape.hidden);
  const double head_bytes = 2 * head_weights;

  StepCost cost{.fixed = layers * device.layer_latency};
  if (shape.experts > 0)
    cost.expert_share = static_cast<double>(shape.top_k) / static_cast<double>(shape.experts);
  double used_weights = head_weights;
  for (const WeightInfo& weight : model.weights()) {
    const bool is_multiplied = weight.role == Role::kProjection || weight.role == Role::kClassifier;
    if (!is_multiplied || weight.rows == shape.vocabulary) continue;
    const Tensor& values = weight.place.values;
    const bool is_routed = values.shape().rank() == 3;
    const int64_t count = values.shape().elements() / values.size(-1) * weight.place.columns();
    (is_routed ? cost.experts : cost.fixed) += static_cast<double>(values.bytes());
    // A rank's experts serve the tokens of every DP rank.
    used_weights += static_cast<double>(count) * (is_routed ? cost.expert_share * layout.data : 1);
  }
  if (settings.speculation.uses_mtp())
    cost.per_draft = head_bytes + (cost.fixed + cost.experts * cost.expert_share) / layers;
  cost.fixed += head_bytes;

  cost.per_token = used_weights * device.weight_use;
  if (layout.data > 1) {
    cost.per_token += layers * static_cast<double>(shape.top_k * shape.hidden) * kExchangedBytes /
                      layout.tensor * (settings.nodes.count > 1 ? kNetworkSlowness : kNvLinkSlowness);
  }
  // Attention that shares one key among all heads is bound by arithmetic, and sparse attention reads other
  // tokens for each draft. So only the other kinds' cache and state come free with drafts.
  if (shape.latent == 0 && model.config().indexer.top_k == 0) {
    cost.per_page = static_cast<double>(model.page_bytes());
    cost.per_sequence = static_cast<double>(model.state_bytes());
  }
  return cost;
}

}  // namespace shunter
