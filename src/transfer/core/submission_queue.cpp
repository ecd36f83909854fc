#include "transfer/core/submission_queue.h"

namespace shunter::transfer {
namespace {

uint64_t with_slot(uint64_t head, uint32_t slot) { return ((head >> 32) + 1) << 32 | slot; }

}  // namespace

SubmissionQueue::SubmissionQueue(int capacity) : operations_(capacity), next_free_(capacity) {
  for (int slot = 0; slot < capacity; ++slot) next_free_[slot].store(slot + 1, std::memory_order_relaxed);
}

Operation* SubmissionQueue::acquire() {
  uint64_t head = free_.load(std::memory_order_acquire);
  uint32_t slot = 0;
  do {
    slot = static_cast<uint32_t>(head);
    if (slot == operations_.size()) return nullptr;
  } while (!free_.compare_exchange_weak(
      head, with_slot(head, next_free_[slot].load(std::memory_order_relaxed)), std::memory_order_acquire));
  if (!operations_[slot]) {
    operations_[slot] = std::make_unique<Operation>();
    operations_[slot]->slot = slot;
  }
  return operations_[slot].get();
}

void SubmissionQueue::release(Operation& operation) {
  const uint32_t slot = operation.slot;
  uint64_t head = free_.load(std::memory_order_relaxed);
  do {
    next_free_[slot].store(static_cast<uint32_t>(head), std::memory_order_relaxed);
  } while (!free_.compare_exchange_weak(head, with_slot(head, slot), std::memory_order_release,
                                        std::memory_order_relaxed));
}

void SubmissionQueue::push(Operation& operation) {
  operation.next = newest_.load(std::memory_order_relaxed);
  while (!newest_.compare_exchange_weak(operation.next, &operation)) {
  }
}

IntrusiveQueue<Operation> SubmissionQueue::take_all() {
  IntrusiveQueue<Operation> taken;
  if (newest_.load() == nullptr) return taken;
  for (Operation* operation = newest_.exchange(nullptr); operation != nullptr;) {
    Operation* older = operation->next;
    taken.push_front(*operation);
    operation = older;
  }
  return taken;
}

}  // namespace shunter::transfer
