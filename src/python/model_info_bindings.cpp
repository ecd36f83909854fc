#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "base/format_names.h"
#include "base/quantized_rows.h"
#include "model/model.h"
#include "ops/cuda_limits.h"
#include "ops/cuda_support.h"
#include "python/bindings.h"

namespace nb = nanobind;

// Describes a built model to python/shunter/model_info/facts.py, which documents each key. The description is
// read from the weights and the caches that the layers asked for, so nothing here knows a family.
namespace shunter {
namespace {

using Weights = std::vector<const WeightInfo*>;

bool is_stack(const WeightInfo& weight) { return weight.place.values.shape().rank() == 3; }

nb::dict describe_weight(const WeightInfo& weight, const char* role) {
  const Matrix& place = weight.place;
  const int64_t padded_bytes = place.values.bytes() + place.scales.bytes() + place.row_scales.bytes();
  nb::dict out;
  out["role"] = role;
  out["groups"] = is_stack(weight) ? place.values.size(0) : 1;
  out["outputs"] = weight.rows;
  out["inputs"] = place.columns();
  out["format"] = text(place.format());
  out["nbytes"] = padded_bytes * weight.rows / place.values.size(-2);
  out["weight_only"] = place.weight_only;
  return out;
}

/// In an attention block, a stack of matrices has one for each head, and in an MLP one for each expert.
nb::list describe_weights(const Weights& weights, bool stacks_are_experts) {
  nb::list out;
  for (const WeightInfo* weight : weights) {
    const char* role = stacks_are_experts && is_stack(*weight) ? "experts" : "projection";
    if (weight->role == Role::kClassifier) role = "gating";
    if (weight->role == Role::kFilter) role = "elementwise";
    out.append(describe_weight(*weight, role));
  }
  return out;
}

/// The module `...layers.N.BLOCK` that holds the tensor `name`, or nothing if it is in no attention or MLP
/// block.
std::string block_of(const std::string& name) {
  size_t end = name.find(".layers.");
  for (int part = 0; part < 3 && end != std::string::npos; ++part) end = name.find('.', end + 1);
  return end == std::string::npos || name.substr(end) == ".weight" ? "" : name.substr(0, end);
}

/// A model's matrices, sorted by where a step multiplies them. Norms and biases are left out.
struct SortedWeights {
  explicit SortedWeights(const ModelPlan& plan) {
    std::string current;
    for (const WeightInfo& weight : plan.weights()) {
      if (weight.role == Role::kNorm || weight.role == Role::kBias) continue;
      if (const std::string block = block_of(weight.name); !block.empty()) {
        if (std::exchange(current, block) != block) blocks.emplace_back();
        blocks.back().push_back(&weight);
      } else if (weight.role == Role::kEmbedding || weight.name == "lm_head.weight") {
        head = &weight;  // With tied embeddings, no LM head follows the table.
      } else {
        draft_input.push_back(&weight);
      }
    }
    require(head != nullptr && std::ssize(blocks) == 2 * plan.layers_with_draft(), "the weights form ",
            blocks.size(), " blocks, but ", plan.layers_with_draft(), " layers have two each");
  }

  std::vector<Weights> blocks;  // Attention and MLP alternate.
  const WeightInfo* head = nullptr;
  Weights draft_input;
};

nb::dict describe_attention(const ModelPlan& plan, const Weights& weights,
                            const std::vector<CachePart>& cache, int64_t layer) {
  int64_t kv_channels = 0;
  int64_t kv_bytes = 0;
  int64_t state_elements = 0;
  for (const CachePart& part : cache) {
    if (part.layer != layer) continue;
    int64_t elements = 1;  // In one page, or in one sequence's state.
    for (int axis = 1; axis < part.tensor.shape().rank(); ++axis) elements *= part.tensor.size(axis);
    // The matrices are F32. Any other state is records, which are kept beside them.
    if (part.kind == CachePart::Kind::kState && part.tensor.dtype() == DType::kF32)
      state_elements += elements;
    if (part.kind != CachePart::Kind::kPages) continue;
    kv_channels += elements / kPageTokens;
    kv_bytes += elements / kPageTokens * size_of(part.tensor.dtype());
  }

  const ModelShape shape = plan.shape();
  const MlaConfig& mla = plan.config().mla;
  nb::dict out;
  out["weights"] = describe_weights(weights, false);
  out["kv_channels"] = kv_channels;
  out["kv_bytes_per_token"] = kv_bytes;
  out["state_elements"] = state_elements;
  if (state_elements > 0) {
    out["kind"] = "gdn";
  } else if (mla.rank > 0) {
    out["kind"] = "mla";
    out["macs_per_pair"] = shape.heads * (2 * mla.rank + mla.rope);
    out["expanded_macs_per_pair"] = shape.heads * (mla.nope + mla.rope + mla.value);
  } else {
    out["kind"] = "gqa";
    out["macs_per_pair"] = 2 * shape.heads * shape.head_dim;
    out["expanded_macs_per_pair"] = 2 * shape.heads * shape.head_dim;
  }
  return out;
}

nb::dict describe_mlp(const Weights& weights) {
  const bool has_experts = std::ranges::any_of(weights, [](const auto* weight) { return is_stack(*weight); });
  nb::dict out;
  out["kind"] = has_experts ? "moe" : "dense";
  out["weights"] = describe_weights(weights, true);
  return out;
}

nb::dict describe_shape(const ModelShape& shape) {
  nb::dict out;
  out["hidden"] = shape.hidden;
  out["vocabulary"] = shape.vocabulary;
  out["experts"] = shape.experts;
  out["top_k"] = shape.top_k;
  return out;
}

/// A ModelPlan with random weights, so that only the folder's configs are read, and only once.
class PythonModelPlan {
 public:
  PythonModelPlan(const std::filesystem::path& folder, const std::optional<std::string>& quantization,
                  bool fp8_cache, int drafts)
      : PythonModelPlan({.folder = folder,
                         .fp8_cache = fp8_cache,
                         .random_weights = true,
                         .quantization = quantization ? format_named(*quantization) : Format::kPlain,
                         .drafts = drafts},
                        nullptr) {}

  PythonModelPlan(const ModelPlan::Options& options, std::shared_ptr<const ModelFiles> files)
      : options_(options), plan_(options, std::move(files)) {}

  [[nodiscard]] bool fits(int tensor, int data) const {
    const Layout layout = checked_layout(tensor, data);
    try {
      require_fit(layout, plan_.config());
      return true;
    } catch (const InvalidInput&) {
      return false;
    }
  }

  /// Builds the last TP rank's part, which has the most channels where they do not divide evenly.
  [[nodiscard]] std::unique_ptr<PythonModelPlan> shard(int tensor, int data) const {
    ModelPlan::Options options = options_;
    options.shard = {checked_layout(tensor, data), tensor - 1};
    require_fit(options.shard.layout, plan_.config());
    options.is_checked = true;
    return std::make_unique<PythonModelPlan>(options, plan_.files());
  }

  void require_gpu_support() const { cuda::require_within_limits(plan_.shape()); }

  [[nodiscard]] int64_t scratch_bytes(int tokens, int sequences) const {
    require<InvalidInput>(sequences >= 1 && tokens >= int64_t{sequences} * (options_.drafts + 1),
                          "a step of ", tokens, " tokens cannot decode ", sequences, " sequences");
    const ScratchBytes bytes = plan_.scratch_bytes(tokens, sequences);
    return bytes.first + bytes.second;
  }

  [[nodiscard]] nb::dict describe() const {
    const SortedWeights sorted(plan_);
    const std::vector<CachePart> cache = plan_.cache_parts();
    nb::list layers;
    nb::list draft_layers;
    for (int64_t index = 0; index < plan_.layers_with_draft(); ++index) {
      nb::dict layer;
      layer["attention"] = describe_attention(plan_, sorted.blocks[2 * index], cache, index);
      layer["mlp"] = describe_mlp(sorted.blocks[2 * index + 1]);
      (index < plan_.config().layers ? layers : draft_layers).append(layer);
    }

    const ModelFiles& files = *plan_.files();
    const Json own_drafts = text_config(files.config)[find_family(files.config).draft_layers_key];
    nb::dict out;
    out["shape"] = describe_shape(plan_.shape());
    out["layers"] = layers;
    out["draft_layers"] = draft_layers;
    out["draft_input"] = describe_weights(sorted.draft_input, false);
    out["head"] = describe_weight(*sorted.head, "projection");
    out["format"] =
        text(options_.quantization == Format::kPlain ? files.storage.format : options_.quantization);
    out["max_positions"] = plan_.max_positions();
    out["has_own_draft_layer"] = own_drafts && own_drafts.integer(0, kMostLayers) > 0;
    out["can_dispatch_microscaled"] = plan_.config().hidden % kQuantizedRowWidth == 0;
    out["weight_bytes"] = plan_.weight_bytes();
    out["page_tokens"] = kPageTokens;
    out["page_bytes"] = plan_.page_bytes();
    out["state_bytes"] = plan_.state_bytes();
    return out;
  }

 private:
  static Layout checked_layout(int tensor, int data) {
    require<InvalidInput>(
        tensor >= 1 && data >= 1 && int64_t{tensor} * data <= std::numeric_limits<int>::max(),
        "tensor_parallel_size ", tensor, " and data_parallel_size ", data, " are not a layout");
    return {tensor, data};
  }

  ModelPlan::Options options_;
  ModelPlan plan_;
};

}  // namespace

void bind_model_info(nb::module_& module) {
  nb::class_<PythonModelPlan>(module, "ModelPlan")
      .def(nb::init<std::filesystem::path, std::optional<std::string>, bool, int>(), nb::arg("folder"),
           nb::arg("quantization").none(), nb::arg("fp8_cache"), nb::arg("drafts"))
      .def("fits", &PythonModelPlan::fits, nb::arg("tensor_parallel_size"), nb::arg("data_parallel_size"))
      .def("shard", &PythonModelPlan::shard, nb::arg("tensor_parallel_size"), nb::arg("data_parallel_size"))
      .def("require_gpu_support", &PythonModelPlan::require_gpu_support)
      .def("describe", &PythonModelPlan::describe)
      .def("scratch_bytes", &PythonModelPlan::scratch_bytes, nb::arg("tokens"), nb::arg("sequences"));
}

}  // namespace shunter
