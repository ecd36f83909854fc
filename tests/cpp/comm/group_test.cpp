// Start-up: who shares memory with whom, and what all ranks must agree on.

#include <gmock/gmock.h>

#include <list>

#include "cluster.h"
#include "comm/group/group_state.h"

namespace shunter::comm {
namespace {

using testing::HasSubstr;

constexpr ExchangeOptions kSmall{.hidden = 16, .experts = 72, .top_k = 4, .max_tokens = 2};

/// The CPU, with a stand-in for an NVLink rack: a handle is a pointer, and only the same rack can map it.
class RackBackend final : public Backend, SharedAllocator {
 public:
  explicit RackBackend(int rack) : rack_(rack) {}

  SharedAllocator& device_memory() override { return *this; }
  SharedAllocator& host_memory() override { return cpu_->host_memory(); }
  HostWrittenWords allocate_words(int64_t count) override { return cpu_->allocate_words(count); }
  void read(void* to, const void* from, int64_t bytes) override { cpu_->read(to, from, bytes); }
  void write(void* to, const void* from, int64_t bytes) override { cpu_->write(to, from, bytes); }
  void run(const Plan& plan, const Stage& stage, int serial, StreamHandle stream) override {
    cpu_->run(plan, stage, serial, stream);
  }
  void reduce(const ReducePlan& plan, const ReduceCall& call, StreamHandle stream) override {
    cpu_->reduce(plan, call, stream);
  }

 private:
  struct Handle {
    const std::shared_ptr<void>* memory;
    int rack;
  };

  Shareable allocate(int64_t bytes, Reach reach) override {
    if (reach != Reach::kFabric) return host_memory().allocate(bytes, reach);
    const Handle handle{&exported_.emplace_back(host_memory().allocate(bytes, Reach::kProcess).memory),
                        rack_};
    Shareable shareable{.memory = exported_.back()};
    std::memcpy(shareable.fabric.data(), &handle, sizeof(handle));
    return shareable;
  }
  std::shared_ptr<void> map(const Descriptor& descriptor, int64_t bytes) override {
    return host_memory().map(descriptor, bytes);
  }
  std::shared_ptr<void> map_fabric(const FabricHandle& fabric, int64_t /*bytes*/) override {
    Handle handle{};
    std::memcpy(&handle, fabric.data(), sizeof(handle));
    require(handle.rack == rack_, "it is in another rack");
    return *handle.memory;
  }

  int rack_;
  std::unique_ptr<Backend> cpu_ = cpu_backend();
  std::list<std::shared_ptr<void>> exported_;
};

/// Calls `make` on each rank's thread with that rank's options. There are four ranks to a host.
void on_hosts_of_four(int ranks, const std::function<void(GroupOptions&)>& make) {
  const std::vector<AllGather> gathers = gather_between_threads(ranks, Seconds(60));
  on_threads(ranks, [&](int rank) {
    GroupOptions options{.rank = rank,
                         .ranks = ranks,
                         .all_gather = gathers[rank],
                         .transfer = {.provider = "local"},
                         .host = text("host ", rank / 4)};
    make(options);
  });
}

void take_steps(const Group& group) {
  TestRank rank(group, open_cpu(1), {.options = kSmall, .ranks = group.ranks(), .most_tokens = 2}, {});
  for (int step = 0; step < 3; ++step) rank.step();
}

TEST(Group, ANodeIsAHostUnlessItsRanksShareARack) {
  on_hosts_of_four(8, [](GroupOptions& options) {
    const Group group(options);
    EXPECT_EQ(group.ranks_per_node(), 4);
    EXPECT_EQ(group.peer_memory(), "pointers");
    EXPECT_EQ(group.transport(), "local");
    take_steps(group);
  });
  for (const auto& [ranks, rack] : {std::pair(kSanitized ? 12 : 72, 72), std::pair(16, 8)}) {
    on_hosts_of_four(ranks, [rack = rack](GroupOptions& options) {
      const Group group(std::make_shared<GroupState>(
          options, GroupState::Parts{std::make_unique<RackBackend>(options.rank / rack)}));
      EXPECT_EQ(group.ranks_per_node(), std::min(options.ranks, rack));
      EXPECT_EQ(group.peer_memory(), "fabric handles");
      EXPECT_EQ(group.transport(), options.ranks > rack ? "local" : "");
      take_steps(group);
    });
  }
}

TEST(Group, EveryRankIsToldWhyItCannotStart) {
  const auto refused = [](const std::function<void(GroupOptions&)>& change, const std::string& reason) {
    on_hosts_of_four(8, [&](GroupOptions& options) {
      change(options);
      EXPECT_THAT(thrown_by<InvalidInput>([&] { const Group group(options); }).what(), HasSubstr(reason));
    });
  };
  refused([](auto& o) { o.ranks_per_node = 3; }, "nodes of 3 ranks do not divide 8 ranks");
  refused([](auto& o) { o.ranks_per_node = 8; }, "ranks 0 and 4 are in one node of 8, but can share neither");
  refused([](auto& o) { o.ranks_per_node = o.rank == 5 ? 2 : 4; },
          "ranks_per_node is 4 on rank 0, but 2 on rank 5");
  refused([](auto& o) { o.transfer.provider = o.rank == 6 ? "pigeon" : "local"; },
          "rank 6: there is no transfer provider 'pigeon'");
  refused([](auto& o) { o.transfer.provider = "tcp"; }, "tcp stays on loopback");
}

TEST(Group, RanksThatDisagreeOnShapesAllSaySoAndCanTryAgain) {
  on_hosts_of_four(8, [](GroupOptions& options) {
    const Group group(options);
    const auto refusal = [&](int ExchangeOptions::*field, int value) -> std::string {
      ExchangeOptions mine = kSmall;
      if (options.rank == 5) mine.*field = value;
      return thrown_by<InvalidInput>([&] { const Exchange exchange(group, mine); }).what();
    };
    EXPECT_EQ(refusal(&ExchangeOptions::hidden, 32),
              "the ranks disagree: hidden is 16 on rank 0, but 32 on rank 5");
    EXPECT_EQ(refusal(&ExchangeOptions::top_k, 2),
              "the ranks disagree: top_k is 4 on rank 0, but 2 on rank 5");
    EXPECT_EQ(refusal(&ExchangeOptions::hidden, 24), "rank 5: hidden must be a multiple of 16, but is 24");
    EXPECT_EQ(refusal(&ExchangeOptions::experts, 5000), "rank 5: experts must be 1 to 4096, but is 5000");
    EXPECT_THAT(refusal(&ExchangeOptions::tensor_parallel_size, 8),
                HasSubstr("8 does not divide a node's 4 ranks"));
    take_steps(group);
  });
}

TEST(Group, ARankThatNeverStartsIsNamed) {
  const std::vector<AllGather> gathers = gather_between_threads(3, Seconds(1));
  on_threads(2, [&](int rank) {
    const auto error =
        thrown_by<Error>([&] { const Group group({.rank = rank, .ranks = 3, .all_gather = gathers[rank]}); });
    EXPECT_STREQ(error.what(), "start-up: rank 2 did not come within 1 s");
  });
}

TEST(Plan, WireBuffersStayUnderAGigabyteAt64Ranks) {
  const auto wire_bytes = [](Mode mode, int tokens) {
    const ExchangeOptions options{.mode = mode,
                                  .hidden = 7168,
                                  .experts = 256,
                                  .top_k = 8,
                                  .max_tokens = tokens,
                                  .payload = Payload::kFp8};
    return plan_for(geometry_of(options, 0, 64, 8), options).wire_layout.bytes;
  };
  EXPECT_LT(wire_bytes(Mode::kDecode, 128), 1'000'000'000);
  EXPECT_LT(wire_bytes(Mode::kPrefill, 4096), 1'000'000'000);
  EXPECT_EQ(wire_bytes(Mode::kPrefill, 65536), wire_bytes(Mode::kPrefill, 4096));
}

}  // namespace
}  // namespace shunter::comm
