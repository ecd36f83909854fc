#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>

#include <algorithm>
#include <cctype>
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

/// The parts of a tensor's name, LAYER.BLOCK.rest, where LAYER ends with the layer's number. BLOCK is an
/// attention or MLP block. Each is empty for a tensor that is in none.
struct NameParts {
  explicit NameParts(const std::string& name) {
    size_t number = name.find('.');
    while (number != std::string::npos && std::isdigit(static_cast<unsigned char>(name[number + 1])) == 0)
      number = name.find('.', number + 1);
    if (number == std::string::npos) return;
    layer = name.substr(0, name.find('.', number + 1));
    const size_t end = name.find('.', layer.size() + 1);
    if (end != std::string::npos && name.substr(end) != ".weight") block = name.substr(0, end);
  }

  std::string layer;
  std::string block;
};

/// A model's matrices, sorted by where a step multiplies them. Norms, biases and look-up tables are left out.
struct SortedWeights {
  explicit SortedWeights(const ModelPlan& plan) {
    std::string layer;
    std::string block;
    for (const WeightInfo& weight : plan.weights()) {
      const bool is_matrix = weight.role == Role::kProjection || weight.role == Role::kClassifier;
      if (!is_matrix && weight.role != Role::kFilter && weight.role != Role::kEmbedding) continue;
      if (const NameParts name(weight.name); !name.block.empty()) {
        if (std::exchange(block, name.block) != name.block) blocks.emplace_back();
        layer = name.layer;
        blocks.back().push_back(&weight);
      } else if (weight.role == Role::kEmbedding || weight.name.ends_with("head.weight")) {
        head = &weight;  // With tied embeddings, no LM head follows the table.
      } else if (is_matrix) {
        draft_input.push_back(&weight);
      } else if (!layer.empty() && name.layer == layer) {
        blocks.back().push_back(&weight);  // A layer's hyper-connections count with its MLP.
      }
    }
    require(head != nullptr && std::ssize(blocks) == 2 * plan.layers_with_draft(), "the weights form ",
            blocks.size(), " blocks, but ", plan.layers_with_draft(), " layers have two each");
  }

  std::vector<Weights> blocks;  // Attention and MLP alternate.
  const WeightInfo* head = nullptr;
  Weights draft_input;
};

nb::dict describe_read(const ContextRead& read) {
  nb::dict out;
  out["entry_bytes"] = read.entry_bytes;
  out["macs_per_pair"] = read.macs_per_pair;
  out["expanded_macs_per_pair"] =
      read.expanded_macs_per_pair > 0 ? read.expanded_macs_per_pair : read.macs_per_pair;
  out["tokens_per_entry"] = read.tokens_per_entry;
  out["most_entries"] = read.most_entries;
  out["skipped_up_to"] = read.skipped_up_to;
  out["multiplies_in_fp8"] = read.multiplies_in_fp8;
  return out;
}

nb::dict describe_attention(const ModelPlan& plan, const Weights& weights,
                            const std::vector<CachePart>& cache, int64_t layer) {
  nb::list reads;
  for (const ContextRead& read : plan.context_reads(layer)) reads.append(describe_read(read));
  const bool is_recurrent = plan.context_reads(layer).empty();
  int64_t page_elements = 0;
  int64_t page_bytes = 0;
  int64_t state_elements = 0;
  for (const CachePart& part : cache) {
    if (part.layer != layer) continue;
    int64_t elements = 1;  // In one page, or in one sequence's state.
    for (int axis = 1; axis < part.tensor.shape().rank(); ++axis) elements *= part.tensor.size(axis);
    // The matrices are F32. Any other state is records, which are kept beside them.
    if (is_recurrent && part.kind == CachePart::Kind::kState && part.tensor.dtype() == DType::kF32)
      state_elements += elements;
    if (part.kind != CachePart::Kind::kPages) continue;
    page_elements += elements;
    page_bytes += elements * size_of(part.tensor.dtype());
  }

  nb::dict out;
  out["kind"] = is_recurrent ? "gdn" : plan.config().mla.rank > 0 ? "mla" : "gqa";
  out["weights"] = describe_weights(weights, false);
  out["reads"] = reads;
  out["kv_channels"] = page_elements / kPageTokens;
  out["kv_bytes_per_token"] = page_bytes / kPageTokens;
  out["state_elements"] = state_elements;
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
  out["streams"] = shape.streams;
  return out;
}

/// A ModelPlan with random weights, so that only the folder's configs are read, and only once.
class PythonModelPlan {
 public:
  PythonModelPlan(const std::filesystem::path& folder, const std::optional<std::string>& quantization,
                  bool fp8_cache, int drafts, bool has_ngram_drafts)
      : PythonModelPlan({.folder = folder,
                         .fp8_cache = fp8_cache,
                         .random_weights = true,
                         .quantization = quantization ? format_named(*quantization) : Format::kPlain,
                         .drafts = drafts,
                         .has_ngram_drafts = has_ngram_drafts},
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
      .def(nb::init<std::filesystem::path, std::optional<std::string>, bool, int, bool>(), nb::arg("folder"),
           nb::arg("quantization").none(), nb::arg("fp8_cache"), nb::arg("drafts"),
           nb::arg("has_ngram_drafts") = false)
      .def("fits", &PythonModelPlan::fits, nb::arg("tensor_parallel_size"), nb::arg("data_parallel_size"))
      .def("shard", &PythonModelPlan::shard, nb::arg("tensor_parallel_size"), nb::arg("data_parallel_size"))
      .def("require_gpu_support", &PythonModelPlan::require_gpu_support)
      .def("describe", &PythonModelPlan::describe)
      .def("scratch_bytes", &PythonModelPlan::scratch_bytes, nb::arg("tokens"), nb::arg("sequences"));
}

}  // namespace shunter
