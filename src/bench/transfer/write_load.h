#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "bench/transfer/cases.h"

namespace shunter::bench {

/// Operation i moves the i-th run of `pages` slots, wrapping around, from the source to `places` in the
/// target.
struct WriteLoad {
  explicit WriteLoad(const WriteCase& shape);

  WriteCase shape;
  int slots_in_operation;
  std::vector<int32_t> slots;   ///< The source's slots: 0, 1, 2 and so on.
  std::vector<int32_t> places;  ///< The target's slots, shuffled so that neighbours cannot be merged.
  std::vector<std::byte> source;
  std::vector<std::byte> target;
};

/// Runs this many operations, and returns when the receiver has them all.
using TimedLoop = std::function<void(int64_t operations)>;

/// Returns a loop of fi_writemsg and fi_cq_read and nothing else, on one thread for each side. It asks for
/// FI_DELIVERY_COMPLETE, as the engine does, if `delivery`, and for FI_TRANSMIT_COMPLETE if not.
TimedLoop bare_libfabric_loop(WriteLoad& load, bool delivery);

}  // namespace shunter::bench
