#include "engine/kv_transfer/resharding.h"

#include <gmock/gmock.h>

#include <deque>

#include "ops/arena.h"

namespace shunter {
namespace {

using Kind = CachePart::Kind;

constexpr int kRows = 3;  // The number of pages, and also of slots.
constexpr int kWidth = 2;
constexpr int kLength = 70;

/// One layer's cache: pages with `heads` heads, a recurrent state with twice as many, and a ring of queries,
/// keys and values. label() gives each element a value that encodes its part, row and head.
struct ToyCache {
  ToyCache(int tensor, int rank, int heads, int ring) : memory(1 << 12) {
    Arena arena(memory.data(), std::ssize(memory) * 4);
    const Shard shard{{.tensor = tensor}, rank};
    const Share key_heads = shard.heads(heads);
    const Share value_heads = shard.heads(int64_t{2} * heads);
    const Tensor inputs =
        arena.take(DType::kI32, {kRows, ring, (2 * key_heads.count + value_heads.count) * kWidth});
    const int64_t keys = key_heads.count * kWidth;
    map = {reinterpret_cast<std::byte*>(memory.data()),
           arena.used(),
           shard,
           1,
           {{Kind::kPages, arena.take(DType::kI32, {kRows, key_heads.count, kWidth}), key_heads},
            {Kind::kState, arena.take(DType::kI32, {kRows, value_heads.count, kWidth}), value_heads},
            {Kind::kRing, inputs.slice(2, 0, keys), key_heads},
            {Kind::kRing, inputs.slice(2, keys, keys), key_heads},
            {Kind::kRing, inputs.slice(2, 2 * keys, value_heads.count * kWidth), value_heads}}};
  }

  void label(const std::vector<int32_t>& pages, int slot) {
    for (int index = 0; index < std::ssize(map.parts); ++index) {
      const auto& [kind, tensor, heads, layer] = map.parts[index];
      const auto write = [&, &heads = heads](const Tensor& row, int name) {
        for (int64_t at = 0; at < heads.count * kWidth; ++at)
          row.data<int32_t>()[at] =
              static_cast<int32_t>((index + 1) * 100'000 + name * 100 + heads.first * kWidth + at);
      };
      for (int page = 0; kind == Kind::kPages && page < std::ssize(pages); ++page)
        write(tensor[pages[page]], page);
      if (kind == Kind::kState) write(tensor[slot], 0);
      for (int position = kLength - 3; kind == Kind::kRing && position < kLength; ++position)
        write(tensor[slot][position % tensor.size(1)], position);
    }
  }

  std::vector<int32_t> memory;
  CacheMap map;
};

/// Reshards from TP size `from` to `to`. It adds where a real write would store, so that a duplicate write
/// shows.
std::deque<ToyCache> reshard(int from, int to, int heads) {
  std::deque<ToyCache> targets;
  for (int rank = 0; rank < to; ++rank) targets.emplace_back(to, rank, heads, 6);
  const Reservation reservation{.slot = 2,
                                .pages = {1, 0},
                                .layouts = targets[0].map.layouts(),
                                .addresses = std::vector<transfer::Bytes>(to)};
  for (int rank = 0; rank < from; ++rank) {
    ToyCache source(from, rank, heads, 4);
    source.label({2, 1}, 1);
    for (const PageCopy& copy : plan_layer_copies(
             source.map, 0, {.slot = 1, .pages = {2, 1}, .final_length = kLength}, reservation)) {
      for (size_t page = 0; page < copy.from.indices.size(); ++page) {
        const auto start = [&](const PageCopy::Side& side) {
          return (side.offset + side.indices.at(page) * side.stride) / 4;
        };
        for (int64_t word = 0; word < copy.page_bytes / 4; ++word)
          targets.at(copy.target).memory.at(start(copy.to) + word) +=
              source.memory.at(start(copy.from) + word);
      }
    }
  }
  return targets;
}

TEST(Resharding, FromTp1ToTp4EachOfTwoKvHeadsGoesToTwoRanks) {
  const auto first_heads = [targets = reshard(1, 4, 2)](int part) {
    std::vector<int> heads;
    for (const ToyCache& target : targets) {
      const Tensor tensor = target.map.parts[part].tensor;
      heads.push_back(*(part == 0 ? tensor[1] : tensor[2][(kLength - 1) % 6]).data<int32_t>() % 100 / kWidth);
    }
    return heads;
  };
  for (const int part : {0, 2, 3}) EXPECT_THAT(first_heads(part), testing::ElementsAre(0, 0, 1, 1));
  EXPECT_THAT(first_heads(4), testing::ElementsAre(0, 1, 2, 3));
}

TEST(Resharding, BetweenAnyLayoutsEachWantedByteIsWrittenOnceAndNoOther) {
  const auto fits = [](int ways, int heads) { return heads % ways == 0 || ways % (2 * heads) == 0; };
  for (const int heads : {1, 2, 4, 6}) {
    for (int from = 1; from <= 12; ++from) {
      for (int to = 1; to <= 12; ++to) {
        if (!fits(from, heads) || !fits(to, heads)) continue;
        const std::deque<ToyCache> targets = reshard(from, to, heads);
        for (int rank = 0; rank < to; ++rank) {
          ToyCache wanted(to, rank, heads, 6);
          wanted.label({1, 0}, 2);
          ASSERT_TRUE(targets[rank].memory == wanted.memory) << heads << " heads, " << from << " to " << to;
        }
      }
    }
  }
}

}  // namespace
}  // namespace shunter
