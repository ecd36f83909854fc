#pragma once

#include <cstddef>
#include <cstdint>

namespace shunter::cpu {

/// Bytes, for a loop that reads straight on. On Zen 3 it adds a tenth to what the hardware's prefetcher gets.
inline constexpr int64_t kStreamLookahead = 512;

/// A prefetch past the end of the data is harmless.
inline void prefetch(const void* position, int64_t lookahead) {
  __builtin_prefetch(static_cast<const std::byte*>(position) + lookahead);
}

}  // namespace shunter::cpu
