#include "engine/worker/state_saver.h"

#include <algorithm>

#include "ops/save_states.h"

namespace shunter {
namespace {

constexpr Seconds kUploadTimeout{120};

/// Parts that are columns of one tensor, such as a ring's queries, keys and values, count as that tensor.
std::vector<StateRows> state_tensors(const std::vector<CachePart>& parts) {
  std::vector<StateRows> all;
  for (const CachePart& part : parts) {
    if (part.kind == CachePart::Kind::kPages) continue;
    all.push_back({part.tensor.data<std::byte>(), part.tensor.stride(0) * size_of(part.tensor.dtype())});
  }
  std::ranges::sort(all, {}, &StateRows::data);
  std::vector<StateRows> whole;
  for (const StateRows& rows : all) {
    if (whole.empty() || rows.data >= whole.back().data + whole.back().row_bytes) whole.push_back(rows);
  }
  return whole;
}

}  // namespace

StateSaver::StateSaver(const Rank& rank) : ops_(rank.ops()) {
  if (rank.capacity().snapshots == 0) return;
  const std::vector<StateRows> tensors = state_tensors(rank.cache_parts());
  for (const StateRows& rows : tensors) {
    require(rank.device().kind() == DeviceKind::kCpu || rows.row_bytes % 16 == 0, "a row of state has ",
            rows.row_bytes, " bytes, which is not a multiple of 16");
  }
  const auto bytes = static_cast<int64_t>(std::span(tensors).size_bytes());
  memory_ = rank.device().allocate(bytes);
  tensors_ = {memory_.get(), DType::kI32, {std::ssize(tensors), kWords<StateRows>}};
  rank.stream().copy(memory_.get(), tensors.data(), bytes);
  rank.stream().synchronize(Deadline(kUploadTimeout));
}

void StateSaver::queue(const SchedulerOutput& scheduled, const Tensor& speculation_states) const {
  if (!tensors_) return;
  std::vector<StateCopy> copies;
  for (const ScheduledRow& row : std::span(scheduled.rows).first(scheduled.decode_count)) {
    if (row.snapshots.to[0].row != 0) copies.push_back({row.slot, row.snapshots.to[0]});
  }
  if (!copies.empty()) ops_.save_states({tensors_, copies, speculation_states});
}

}  // namespace shunter
