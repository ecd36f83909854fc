// The TransferEngine on EFA devices that fail. The conformance suites also run on these devices, from
// transfer_test.

#include <gmock/gmock.h>

#include <thread>

#include "base/deadline.h"
#include "test_bed.h"
#include "transfer/core/wire.h"
#include "transfer/fake_gpu.h"
#include "transfer/hardware.h"
#include "transfer/harness.h"
#include "transfer/providers/libfabric/library.h"

namespace shunter::transfer {
namespace {

using fake_efa::Call;

constexpr int64_t kHalf = 600'000;  // A write of this size is split over both NICs.

/// An engine that writes the first half of its memory into the second half of another's.
struct Side : Node {
  Side(const Options& options, uint64_t seed) : Node(options, pattern(2 * kHalf, seed)) {}

  /// Connects, writes, sends a message and fences, and returns the first failure. The timeouts are short,
  /// since some losses show only as silence.
  Status try_everything(Side& other) {
    const Peer peer = engine.connect(other.engine.address());
    const uint32_t immediate = ++attempts;
    Status status = write({region, 0, import(other), kHalf, kHalf, immediate, kShort});
    if (status.ok()) status = other.await(immediate, 1, kShort);
    if (!status.ok()) return status;
    EXPECT_TRUE(same(part(other.memory, kHalf, kHalf), part(memory, 0, kHalf)));
    const Result sent;
    const Result fenced;
    engine.send(peer, pattern(kMaxMessageBytes, immediate), sent, kShort);
    engine.fence(peer, fenced, kShort);
    return sent.ok() ? fenced.status() : sent.status();
  }

  /// Tries again until everything gets through, or either engine has failed. Returns the last failure.
  std::string reach_again(Side& other) {
    std::string failure;
    eventually([&] {
      for (Side* side : {this, &other}) {
        failure = side->await(0, 0).message;
        if (!failure.empty()) return true;
      }
      try {
        failure = try_everything(other).message;
      } catch (const InvalidInput& error) {  // The NIC could not take the peer's address.
        failure = error.what();
      }
      return failure.empty();
    });
    return failure;
  }

  uint32_t attempts = 0;
};

class EfaTransfer : public fake_efa::EfaTest {
 protected:
  static Options options(int pair) {
    return {.provider = GetParam(),
            .nics = fake_efa::nic_pair(pair),
            .name = text("side ", pair),
            .timeout = kTestTimeout};
  }
};

SHUNTER_ON_BOTH_FABRICS(EfaTransfer);

TEST(EfaChoice, AutoPrefersEfaDirectAndOnlyTheDevicesOwnWritesCanBeRevoked) {
  const bool direct = fake_efa::has_rdma_write() && libfabric().api_version >= FI_VERSION(2, 0);
  fake_efa::reset();
  EXPECT_EQ(TransferEngine({}).provider(), direct ? "efa-direct" : "efa");
  EXPECT_EQ(decode_address(TransferEngine({.provider = "efa"}).address()).revokes_writes, direct);
}

TEST_P(EfaTransfer, TheDevicesCarryWhatTheEngineCounts) {
  Side a(options(0), 1);
  Side b(options(1), 2);
  if (!decode_address(a.engine.address()).revokes_writes) GTEST_SKIP() << "these writes are made of messages";
  ASSERT_TRUE(a.write({a.region, 0, a.import(b), kHalf, kHalf}).ok());
  for (const int nic : {0, 1}) {
    const int64_t bytes = a.engine.statistics().bytes[nic];
    EXPECT_GT(bytes, kHalf / 3);
    EXPECT_EQ(fake_efa::traffic(nic).sent_bytes, bytes);
    EXPECT_EQ(fake_efa::traffic(2 + nic).received_bytes, bytes);
  }
}

TEST_P(EfaTransfer, APairTalksAgainAfterOneLostMessage) {
  Side a(options(0), 1);
  Side b(options(1), 2);
  for (const int lost : {1, 2}) {  // First the message, and then its reply.
    ASSERT_EQ(a.reach_again(b), "");
    // The loss may hit one of libfabric's own packets instead.
    ASSERT_TRUE(eventually([&] {
      fake_efa::fail(Call::kPacket, lost);
      const Result sent;
      a.engine.send(a.engine.connect(b.engine.address()), {}, sent, kShort);
      return !sent.ok();
    }));
  }
  EXPECT_EQ(a.reach_again(b), "");
  EXPECT_EQ(b.reach_again(a), "");
}

// After a lost handshake a write waits without an error. Its engine has no reason to drop the peer yet.
TEST_P(EfaTransfer, APeerThatConnectsAgainIsNotHeldUpByAStuckWrite) {
  for (int lost = 1; lost <= 5; ++lost) {
    Side a(options(0), 1);
    Side b(options(1), 2);
    fake_efa::fail(Call::kPacket, lost);
    const Result written;
    a.engine.write({a.region, 0, a.import(b), kHalf, kHalf}, written);
    const Deadline settled(kShort / 3);
    eventually([&] { return written.ended() || settled.passed(); });
    ASSERT_EQ(b.reach_again(a), "") << "after losing packet " << lost;
  }
}

// Where libfabric emulates the write, it reports the failure and then the peer's receipt.
TEST_P(EfaTransfer, ANativeOrEmulatedWriteWhoseAcknowledgementIsLostEndsOnce) {
  Side a(options(0), 1);
  Side b(options(1), 2);
  for (const int64_t bytes : {0, 100}) {
    ASSERT_EQ(a.reach_again(b), "");
    const RemoteRegion to = a.import(b);
    // The loss may hit one of libfabric's own packets instead.
    ASSERT_TRUE(eventually([&] {
      fake_efa::fail(Call::kAcknowledgement);
      return !a.write({a.region, 0, to, kHalf, bytes, 0xffff, kShort}).ok();
    }));
    std::this_thread::sleep_for(kShort / 10);  // The receipt comes meanwhile.
    EXPECT_TRUE(eventually([&] { return a.engine.peer_status(to.peer()).held_pieces == 0; }));
  }
  EXPECT_EQ(a.reach_again(b), "");
}

TEST_P(EfaTransfer, OutagesCutOffOnlyTheirPeerAndLeaveNothingPinned) {
  Side a(options(0), 1);
  Side b(options(1), 2);
  Side c(options(2), 3);
  const RemoteRegion bystander = a.reach(c);
  std::vector<int64_t> pinned;
  for (int outage = 0; outage < 4; ++outage) {
    ASSERT_EQ(a.reach_again(b), "");
    pinned.push_back(fake_efa::locked_bytes());
    const RemoteRegion lost = a.import(b);
    const std::vector<Result> results(50);
    for (const Result& result : results) a.engine.write({a.region, 0, bystander, kHalf, 1000}, result);
    fake_efa::set_pair_down(1, true);
    EXPECT_EQ(a.write({a.region, 0, lost, kHalf, kHalf}).outcome, Outcome::kPeerFailed);
    EXPECT_TRUE(eventually([&] { return a.engine.peer_status(lost.peer()).held_pieces == 0; }));
    for (const Result& result : results) ASSERT_TRUE(result.ok());
    fake_efa::set_pair_down(1, false);
  }
  ASSERT_EQ(a.reach_again(b), "");
  // A replaced endpoint stays open until its last posts have completed.
  EXPECT_TRUE(eventually([&] { return fake_efa::locked_bytes() < std::min(pinned[1], pinned[2]) * 1.05; }));
}

TEST_P(EfaTransfer, RunningOutOfLockedMemoryIsAnErrorThatNamesTheLimit) {
  int64_t needed = 0;
  {
    const TransferEngine engine(options(0));
    needed = fake_efa::locked_bytes();
  }
  for (int eighths = 0; eighths < 8; ++eighths) {
    fake_efa::limit_locked_memory(needed * eighths / 8);
    EXPECT_TRUE(has(thrown<Error>([] { const TransferEngine engine(options(0)); }), "ulimit -l")) << eighths;
  }
}

TEST_P(EfaTransfer, AKeyThatCannotBeClosedFailsTheEngine) {
  Side a(options(0), 1);
  fake_efa::fail(Call::kDeregMr);
  EXPECT_FALSE(a.engine.deregister(a.region));
  EXPECT_TRUE(has(a.await(1).message, "the engine has failed: a NIC failed to close a memory key"));
}

// has_stopped drains the NICs, and a decoder asks it even of an engine that has failed.
TEST_P(EfaTransfer, ANicThatHasFailedTakesNoMorePackets) {
  Side a(options(0), 1);
  Side b(options(1), 2);
  Side c(options(2), 3);
  // With another Q_Key, which starts at byte 20, these addresses are those of a process that has ended.
  Address gone = decode_address(c.engine.address());
  ++gone.session;
  for (Bytes& endpoint : gone.endpoints) endpoint[20] ^= std::byte{1};
  const Peer ended = a.engine.connect(encode(gone));
  const Result refused;
  a.engine.send(ended, {}, refused);
  ASSERT_FALSE(refused.ok());
  {
    const Stall stall(a.engine);
    const Result sent;
    b.engine.send(b.engine.connect(a.engine.address()), {}, sent, kShort);
    ASSERT_FALSE(sent.ok());
    // The fabric efa needs an address handle for b's hello, and efa-direct must post its receive again.
    fake_efa::fail(GetParam() == "efa" ? Call::kCreateAh : Call::kPostRecv);
  }
  ASSERT_TRUE(has(a.await(1).message, "the engine has failed: "));
  const Result sent;
  c.engine.send(c.engine.connect(a.engine.address()), {}, sent, kShort);
  ASSERT_FALSE(sent.ok());
  EXPECT_TRUE(a.engine.has_stopped(ended));
}

TEST_P(EfaTransfer, GpuMemoryThatTheNicRefusesIsStagedOnlyOnRequest) {
  Bytes memory(100);
  const auto is_staged = [&](bool requested) {
    Options chosen = options(0);
    chosen.stage_gpu_memory = requested;
    Hardware hardware = open_hardware(chosen);
    hardware.gpu = std::make_unique<FakeGpu>(memory);
    return TransferEngine(chosen, std::move(hardware)).register_memory(memory.data(), 100).staged();
  };
  EXPECT_TRUE(is_staged(true));
  EXPECT_THAT(thrown<Error>([&] { is_staged(false); }),
              testing::AllOf(
                  testing::StartsWith("efa_0-rdm cannot use 100 bytes of GPU memory: libfabric has no CUDA"),
                  testing::HasSubstr("stage_gpu_memory")));
}

TEST_P(EfaTransfer, SurvivesEachCallFailingInTurn) {
  fake_efa::fail_each_call_in_turn({.quick_samples = 2, .soak_samples = 1000}, [] {
    std::optional<Side> a;
    std::optional<Side> b;
    try {
      a.emplace(options(0), 1);
      b.emplace(options(1), 2);
    } catch (const Error& error) {
      return fake_efa::expect_failed_start(error.what());
    }
    for (const std::string& failure : {a->reach_again(*b), b->reach_again(*a)}) {
      if (!failure.empty()) return fake_efa::expect_failed_engine(failure);
    }
    b->engine.deregister(b->region, kShort);
  });
}

}  // namespace
}  // namespace shunter::transfer
