#pragma once

#include <initializer_list>
#include <utility>

#include "base/check.h"
#include "comm/group_state.h"

// The checks that every collective makes of its options and arguments. They throw InvalidInput.
namespace shunter::comm {

/// Throws InvalidInput unless each field has the same value on all ranks. It is collective, and every rank
/// passes the same names.
inline void require_agreement(const GroupState& group,
                              std::initializer_list<std::pair<const char*, int64_t>> fields) {
  const std::vector<Bytes> all = group.gather([&] {
    Bytes values;
    for (const auto& [name, value] : fields) std::ranges::copy(to_bytes(value), std::back_inserter(values));
    return values;
  });
  for (size_t rank = 1; rank < all.size(); ++rank) {
    require(all[rank].size() == all[0].size(), "all ranks must construct the same things in the same order");
    auto at = int64_t{0};
    for (const auto& [name, value] : fields) {
      const auto of = [&](const Bytes& blob) {
        return from_bytes<int64_t>({blob.begin() + at, blob.begin() + at + sizeof(int64_t)});
      };
      require<InvalidInput>(of(all[rank]) == of(all[0]), "the ranks disagree: ", name, " is ", of(all[0]),
                            " on rank 0, but ", of(all[rank]), " on rank ", rank);
      at += sizeof(int64_t);
    }
  }
}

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
