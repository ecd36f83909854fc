#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/deadline.h"
#include "base/integers.h"

// Tools for laying arrays out in a buffer that the host and kernels share.
namespace shunter::comm {

/// Where an array lies in a buffer. Every rank lays its buffers out alike.
template <typename T>
struct At {
  int64_t offset;

  SHUNTER_HOST_DEVICE T* in(std::byte* buffer) const { return reinterpret_cast<T*>(buffer + offset); }
};

/// Lays arrays out one after another.
struct Cursor {
  template <typename T>
  void place(At<T>& array, int64_t count) {
    array.offset = end;
    end += round_up(count * static_cast<int64_t>(sizeof(T)), 256);
  }

  int64_t end = 0;
};

/// Converts a timeout to the device's unit. It saturates at about 30 years.
inline int64_t nanoseconds(Seconds time) { return static_cast<int64_t>(std::min(time.count(), 1e9) * 1e9); }

}  // namespace shunter::comm
