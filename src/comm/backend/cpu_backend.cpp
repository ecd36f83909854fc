// Runs every stage and all-reduce on the calling thread, in host memory.

#include <cstring>

#include "comm/all_reduce/cpu/rows.h"
#include "comm/backend/backend.h"
#include "comm/expert_parallel/cpu/rows.h"

namespace shunter::comm {
namespace {

class CpuBackend final : public Backend {
 public:
  SharedAllocator& device_memory() override { return *memory_; }
  SharedAllocator& host_memory() override { return *memory_; }

  HostWrittenWords allocate_words(int64_t count) override {
    const auto words =
        std::static_pointer_cast<uint64_t>(memory_->allocate(8 * count, Reach::kProcess).memory);
    return {.host = words, .device = words.get()};
  }

  void read(void* to, const void* from, int64_t bytes) override {
    if (bytes == sizeof(int64_t)) {  // Eight bytes are a counter, which must not tear.
      const int64_t word = __atomic_load_n(static_cast<const int64_t*>(from), __ATOMIC_ACQUIRE);
      std::memcpy(to, &word, sizeof(word));
      return;
    }
    for (int64_t at = 0; at < bytes; at += 4) {
      const int32_t word = __atomic_load_n(static_cast<const int32_t*>(from) + at / 4, __ATOMIC_ACQUIRE);
      std::memcpy(static_cast<std::byte*>(to) + at, &word, 4);
    }
  }
  void write(void* to, const void* from, int64_t bytes) override {
    if (bytes == sizeof(uint64_t)) {  // Eight bytes are a signal, which another rank may be polling.
      uint64_t word = 0;
      std::memcpy(&word, from, sizeof(word));
      __atomic_exchange_n(static_cast<uint64_t*>(to), word, __ATOMIC_ACQ_REL);
      return;
    }
    std::memcpy(to, from, bytes);
  }

  void run(const Plan& plan, const Stage& stage, int serial, StreamHandle /*stream*/) override {
    run_on_cpu(plan, stage, serial);
  }

  void reduce(const ReducePlan& plan, const ReduceCall& call, StreamHandle /*stream*/) override {
    reduce_on_cpu(plan, call);
  }

 private:
  std::unique_ptr<SharedAllocator> memory_ = shared_host_memory();
};

}  // namespace

std::unique_ptr<Backend> cpu_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace shunter::comm
