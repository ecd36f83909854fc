#pragma once

#include <functional>
#include <string>

#include "device/device.h"
#include "shunter/exchange.h"
#include "workload.h"

namespace shunter::comm {

/// The ways in which a caller can use an exchange.
struct Usage {
  bool graph = false;  ///< Replays captured calls, with a live count and garbage in the other tokens.
  bool caller_quantizes = false;
  bool wide_experts = false;
  bool fixed_stride = false;
  bool column_major_scales = false;
  bool own_results = false;
  bool late_weights = false;
  bool add = false;
  bool count_first = false;
};

/// One rank of a test: its exchange, its buffers, and the checks of each call. A failed check throws.
class TestRank {
 public:
  TestRank(const Group& group, std::unique_ptr<Device> device, Workload workload, Usage usage);

  /// Moves on to the next step's tokens.
  void load_tokens();
  void send();
  void receive();
  /// Checks the rows that came, and computes their results.
  void run_experts();
  void combine();
  /// Compares the output with the reference. `invalid_token`, if there is one, must be NaN.
  void check_output(int invalid_token = -1);
  void step();

  /// Waits for the stream, and throws what the exchange found.
  void settle();
  void mask(const std::vector<int>& ranks);
  [[nodiscard]] Row output(int token) const;
  [[nodiscard]] bool output_is_nan(int token) const;
  [[nodiscard]] int rank() const { return group.rank(); }
  [[nodiscard]] StreamHandle handle() const { return stream_->native_handle(); }

 private:
  template <typename T>
  T* pinned(int64_t count);
  void* on_device(int64_t bytes);
  void queue_receive();
  void queue_combine();
  [[nodiscard]] float scale_at(int expert, int index, int block) const;

  // These are declared before the exchange, whose kernels use them until it is destroyed.
  std::unique_ptr<Device> device_;
  std::unique_ptr<Stream> stream_;
  std::vector<Memory> memory_;

 public:
  Group group;
  Workload workload;
  Usage usage;
  Exchange exchange;
  Tokens tokens;
  ExpertRows rows;
  Combined combined;

 private:
  int64_t value_bytes_;
  int64_t result_bytes_;
  int scale_blocks_;
  float* weights_ = nullptr;
  Results results_;
  std::byte* staging_ = nullptr;  ///< This has room for one expert's rows.
  Arrivals promised_;
  std::function<void()> dispatch_graph_;
  std::function<void()> combine_graph_;
};

}  // namespace shunter::comm
