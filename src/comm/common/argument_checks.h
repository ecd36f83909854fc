#pragma once

#include <cstdint>
#include <optional>

#include "base/check.h"
#include "base/deadline.h"

// The checks that every collective makes of its options and arguments. They throw InvalidInput.
namespace shunter::comm {

inline void require_within(const char* name, int64_t value, int64_t low, int64_t high) {
  require<InvalidInput>(value >= low && value <= high, name, " must be ", low, " to ", high, ", but is ",
                        value);
}

inline void require_timeouts(Seconds timeout, std::optional<Seconds> startup_timeout) {
  require<InvalidInput>(timeout.count() > 0, "timeout must be positive, but is ", timeout.count(), " s");
  const Seconds startup = startup_timeout.value_or(timeout);
  require<InvalidInput>(startup.count() > 0, "startup_timeout must be positive, but is ", startup.count(),
                        " s");
}

inline void require_rows(const void* rows, const char* name) {
  require<InvalidInput>(rows != nullptr && reinterpret_cast<uintptr_t>(rows) % 16 == 0, name,
                        " must be aligned to 16 bytes and not null, but are at ", rows);
}

}  // namespace shunter::comm
