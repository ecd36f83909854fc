#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <array>

namespace shunter {
namespace {

/// Early Llama checkpoints saved the rotary frequencies, and INT4 has each weight's shape. config.json also
/// determines both.
bool is_derived(const std::string& name) {
  return name.ends_with(".rotary_emb.inv_freq") || name.ends_with("weight_shape");
}

/// These scales were calibrated for activations, which Shunter scales dynamically, or for an FP8 KV cache.
bool is_calibration(const std::string& name) {
  return std::ranges::any_of(
      std::array{"input_scale", "input_global_scale", ".q_scale", ".k_scale", ".v_scale"},
      [&](const char* ending) { return name.ends_with(ending); });
}

}  // namespace

const StoredTensor* Checkpoint::find(const std::string& name) const {
  const auto entry = files_.tensors().find(name);
  return entry == files_.tensors().end() ? nullptr : &entry->second;
}

const StoredTensor& Checkpoint::claim(const std::string& name, const Shape& shape) {
  const StoredTensor* tensor = find(name);
  if (tensor == nullptr) {
    throw InvalidInput(
        text(files_.catalogue(), ": ", name, " is missing, but config.json implies one of shape ", shape));
  }
  if (tensor->shape != shape)
    throw InvalidInput(
        text(tensor->label(), " has shape ", tensor->shape, ", but config.json implies ", shape));
  claimed_.insert(tensor);
  return *tensor;
}

bool Checkpoint::is_passed_over(const std::string& name) const {
  return is_derived(name) || is_calibration(name) ||
         std::ranges::any_of(passed_over_,
                             [&](const std::string& prefix) { return name.starts_with(prefix); });
}

void Checkpoint::require_all_claimed() const {
  std::vector<const StoredTensor*> strays;
  for (const auto& [name, tensor] : files_.tensors()) {
    if (!claimed_.contains(&tensor) && !is_passed_over(name)) strays.push_back(&tensor);
  }
  if (strays.empty()) return;
  throw InvalidInput(text(strays[0]->label(), " is unexpected: the model in config.json has no place for it",
                          strays.size() > 1 ? text(", or for ", strays.size() - 1, " more") : ""));
}

void Checkpoint::read(const StoredTensor& tensor, int64_t first_row, int64_t rows, char* out) const {
  const std::span bytes(out, rows * tensor.row_bytes());
  tensor.file->read_into(tensor.offset + first_row * tensor.row_bytes(), bytes);
  if (digests_ != nullptr) digests_->add(tensor, first_row, bytes);
}

void Checkpoint::require_digests_of_unused(int rank, int ranks) const {
  if (digests_ == nullptr) return;
  int64_t unused = 0;
  for (const auto& [name, tensor] : files_.tensors()) {
    if (claimed_.contains(&tensor)) continue;
    for (int64_t row = 0; row < tensor.rows(); row += tensor.height()) {
      if (unused++ % ranks == rank) digests_->require_matrix(tensor, row);
    }
  }
}

}  // namespace shunter
