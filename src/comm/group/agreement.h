#pragma once

#include <initializer_list>
#include <utility>

#include "base/check.h"
#include "comm/group/group_state.h"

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

}  // namespace shunter::comm
