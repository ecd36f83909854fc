#include "engine/worker/host_masks.h"

#include <algorithm>
#include <atomic>

#include "ops/sampling.h"

namespace shunter {

HostMasks::HostMasks(const Tensor& headers, const Tensor& masks) : headers_(headers), masks_(masks) {
  std::fill_n(headers_.data<MaskHeader>(), headers_.size(0), MaskHeader());
}

void HostMasks::write(const SlotMasks& row) {
  const std::scoped_lock lock(mutex_);
  store(row);
}

void HostMasks::write_late(const SlotMasks& row) {
  const std::scoped_lock lock(mutex_);
  if (static_cast<int32_t>(row.ticket - headers_[row.slot].data<MaskHeader>()->ticket) > 0) store(row);
}

bool HostMasks::were_fetched(int32_t slot, uint32_t ticket) const {
  return headers_[slot].data<MaskHeader>()->fetched == ticket;
}

void HostMasks::store(const SlotMasks& row) {
  const int64_t count = std::ssize(*row.masks) / masks_.size(2);
  require(std::ssize(*row.masks) <= masks_.size(1) * masks_.size(2), "a row has ", count,
          " masks, but has room for ", masks_.size(1));
  MaskHeader& header = *headers_[row.slot].data<MaskHeader>();
  std::ranges::copy(*row.masks, masks_[row.slot].data<uint32_t>());
  header.count = static_cast<int32_t>(count);
  std::atomic_ref(header.ticket).store(row.ticket, std::memory_order_release);
}

}  // namespace shunter
