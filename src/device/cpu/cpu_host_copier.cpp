#include <cstring>

#include "device/cpu/cpu_stream.h"
#include "device/host_copier.h"

namespace shunter {
namespace {

class CpuHostCopier final : public HostCopier {
 public:
  void copy_runs(std::span<const CopyRun> runs, const Deadline& /*deadline*/) override {
    for (const CopyRun& run : runs) std::memcpy(run.to, run.from, run.bytes);
  }

  void copy_rows(const RowCopy& copy) override {
    for (int64_t row = 0; row < copy.rows; ++row)
      std::memcpy(copy.to + row * copy.to_stride, copy.from + row * copy.from_stride, copy.row_bytes);
  }

  Event& event() override { return *event_; }

 private:
  cpu::CpuStream stream_{1};
  std::unique_ptr<Event> event_ = stream_.create_event();
};

}  // namespace

std::unique_ptr<HostCopier> cpu_host_copier() { return std::make_unique<CpuHostCopier>(); }

}  // namespace shunter
