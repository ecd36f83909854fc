// What does not depend on the provider, over the in-process one, and what is peculiar to one provider.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <ctime>
#include <deque>
#include <random>
#include <thread>

#include "fake_gpu.h"
#include "harness.h"
#include "transfer/core/wire.h"
#include "transfer/hardware.h"
#include "transfer/providers/libfabric/library.h"
#include "transfer/providers/libfabric/shm_locks.h"

namespace shunter::transfer {
namespace {

Options local(const std::string& name, int nics = 1) { return Fabric{"local", nics}.options(name); }

TEST(Wire, AnyChangedOrMissingByteIsNoticed) {
  const Bytes good = encode(Descriptor{
      {7, "tcp", "rank\n5", {pattern(16, 1), pattern(16, 2)}}, 3, int64_t{1} << 40, {{1, 2}, {3, 4}}});
  const Descriptor decoded = decode_descriptor(good);
  EXPECT_EQ(decoded.bytes, int64_t{1} << 40);
  EXPECT_EQ(decoded.owner.name, "rank?5");
  EXPECT_EQ(decoded.keys[1], (RemoteKey{3, 4}));
  for (size_t i = 0; i < good.size(); ++i) {
    Bytes bad = good;
    bad[i] ^= std::byte{1} << (i % 8);
    EXPECT_THROW(decode_descriptor(bad), InvalidInput);
    EXPECT_THROW(decode_descriptor(ByteView(good).first(i)), InvalidInput);
  }
  Bytes newer = good;
  newer[4] = std::byte{3};
  EXPECT_TRUE(has(thrown([&] { decode_descriptor(newer); }), "protocol version 3, but this engine speaks 2"));
  EXPECT_TRUE(has(thrown([&] { decode_address(good); }), "are no engine address"));
}

TEST(Engine, BadOptionsAndArgumentsAreNamed) {
  const auto opening = [](const Options& options) { return thrown([&] { TransferEngine{options}; }); };
  EXPECT_TRUE(has(opening({.provider = "ib"}), "no transfer provider 'ib'"));
  EXPECT_TRUE(has(opening({.provider = "local", .nics = {"eth9"}}), "no NIC 'eth9'; it has local"));
  EXPECT_TRUE(has(opening({.provider = "local", .max_operations = 0}), "max_operations"));
  EXPECT_TRUE(has(opening({.provider = "local", .cpus = std::vector{-1}}), "-1"));
  Node a(local("a"), Bytes(1));
  const Peer self = a.engine.connect(a.engine.address());
  EXPECT_TRUE(has(thrown([&] { a.engine.send(Peer{4}, {}); }), "no peer 4"));
  EXPECT_TRUE(has(thrown([&] { a.engine.send(self, Bytes(8001)); }), "8001 bytes, but the limit is 8000"));
  EXPECT_TRUE(has(thrown([&] { a.engine.fence(self, {}, Seconds(-1)); }), "must be positive"));
  EXPECT_TRUE(has(thrown([&] { a.engine.register_memory(nullptr, 8); }), "cannot register 8 bytes"));
  EXPECT_TRUE(has(thrown([&] {
                    a.engine.connect(encode(Address{1, "efa", "z", {{}}}));
                  }),
                  "z uses the provider efa"));
  a.engine.deregister(a.region);
  EXPECT_TRUE(has(thrown([&] { a.engine.deregister(a.region); }), "already"));
  EXPECT_TRUE(has(thrown([&] { a.engine.write({.from = a.region, .to = a.import(a)}); }), "deregistered"));
}

TEST(Engine, FullQueuesPushBackAndLeaveRoomForOtherPeers) {
  Options small = local("a");
  small.max_operations = 3;
  small.max_operations_per_peer = 2;
  Node a(small, Bytes(1));
  Node b(local("b"), Bytes(1));
  const Peer slow = a.engine.connect(b.engine.address());
  Completion done;
  {
    const Stall stall(b.engine);
    a.engine.send(slow, {}, done.callback());
    a.engine.send(slow, {}, done.callback());
    EXPECT_TRUE(has(thrown<Overloaded>([&] { a.engine.send(slow, {}); }), "b (local) has 2 unfinished"));
    a.reach(a);
    a.engine.expect({.immediate = 1});
    EXPECT_TRUE(has(thrown<Overloaded>([&] { a.engine.expect({.immediate = 1}); }), "has 3 unfinished"));
  }
  done.wait(2);
  a.engine.send(slow, {}, done.callback());
  done.wait();
}

TEST(Engine, AFullInboxRefusesMessagesAndLosesNone) {
  TransferEngine engine({.provider = "local", .max_operations_per_peer = 2000});
  const Peer self = engine.connect(engine.address());
  Completion done;
  for (int i = 0; i < 1025; ++i) engine.send(self, {}, done.callback());
  EXPECT_TRUE(has(thrown<TransferError>([&] { done.wait(1025); }), "1024 messages that it has not received"));
  int received = 0;
  while (engine.receive(Seconds(0))) ++received;
  EXPECT_EQ(received, 1024);
}

TEST(Engine, ExpectationsAreServedInOrderAndFailuresUseNothingUp) {
  Node a(local("a"), Bytes(1));
  const RemoteRegion self = a.import(a);
  for (int i = 0; i < 2; ++i) a.write({.from = a.region, .to = self, .immediate = 1});
  const Flag flag = a.engine.make_flag();
  const Result first;
  const Result second;
  const Result third;
  a.engine.expect({.immediate = 1, .count = 3, .flag = &flag, .timeout = kShort}, first);
  a.engine.expect({.immediate = 1, .count = 1}, second);
  a.engine.expect({.immediate = 1, .count = 2}, third);
  EXPECT_TRUE(second.ok());
  ASSERT_TRUE(first.ended());
  EXPECT_EQ(first.status().message, "waiting for immediate 1: 2 of 3 came, and no more within 0.3 s");
  EXPECT_EQ(flag.load(), 0);
  EXPECT_EQ(a.engine.reset_counter(1), 1);
  EXPECT_EQ(third.status().outcome, Outcome::kCancelled);
}

TEST(Engine, CallbacksMayUnwatchAndThrowButNotWait) {
  Node a(local("a"), Bytes(1));
  const Flag flag = a.engine.make_flag();
  flag.store(UINT32_MAX);
  std::atomic<uint32_t> steps = 0;
  a.engine.watch(flag, [&](uint32_t before, uint32_t now) {
    a.engine.unwatch(flag);
    EXPECT_TRUE(has(thrown([&] { a.engine.deregister(a.region); }), "a callback cannot"));
    steps += now - before;
    throw Error("on purpose");
  });
  flag.store(1);
  ASSERT_TRUE(eventually([&] { return steps == 2; }));
  flag.store(5);
  a.reach(a);
  EXPECT_EQ(steps, 2);
}

TEST(Engine, ADroppedNicTimesOutAndCompletesItsWorkRequests) {
  Options doomed = local("b");
  doomed.faults.drop_after_writes = 5;
  Node a(local("a"), pattern(100, 1));
  Node b(doomed, Bytes(100));
  const RemoteRegion to = a.reach(b);
  const std::vector<int32_t> pages{0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
  const Result result;
  a.engine.write_pages({a.region, {pages, 10}, to, {pages, 10}, 10, 1, Seconds(1)}, result);
  EXPECT_EQ(result.status().message, "paged write to b (local): no answer within 1 s");
  EXPECT_TRUE(a.engine.deregister(a.region));
  EXPECT_EQ(a.engine.peer_status(to.peer()).held_pieces, 0);
  EXPECT_EQ(std::count(b.memory.begin(), b.memory.end(), std::byte{0}), 50);
  EXPECT_EQ(b.engine.statistics().immediates, 0);
}

TEST(Engine, AKeyThatALostPeerHoldsIsNotGivenOutAgain) {
  Node a(local("a"), pattern(8, 1));
  Node b(local("b"), Bytes(8));
  const RemoteRegion to = a.reach(b);
  b.engine.disconnect(b.engine.connect(a.engine.address()));
  b.engine.deregister(b.region);
  const Region again = b.engine.register_memory(b.memory.data(), 8);
  EXPECT_NE(decode_descriptor(again.descriptor()).keys, decode_descriptor(b.region.descriptor()).keys);
  EXPECT_EQ(a.write({.from = a.region, .to = to, .bytes = 8}).outcome, Outcome::kPeerFailed);
  a.engine.connect(b.engine.address());
  EXPECT_EQ(a.write({.from = a.region, .to = to, .bytes = 8}).outcome, Outcome::kStale);
  EXPECT_TRUE(all_zero(b.memory));
}

TEST(Engine, DirectGpuWritesAreFlushedBeforeTheFlagRises) {
  Bytes memory = pattern(5000, 1);
  Flag flag;
  using Flushes = std::vector<std::pair<uint32_t, Readers>>;  // Each has the flag's value at that time.
  Flushes flushes;
  Hardware hardware = open_hardware(local("a"));
  hardware.endpoints[0] = std::make_unique<DirectNic>(std::move(hardware.endpoints[0]));
  auto gpu = std::make_unique<FakeGpu>(memory);
  gpu->on_flush = [&](Readers readers) { flushes.emplace_back(flag.load(), readers); };
  hardware.gpu = std::move(gpu);
  TransferEngine engine(local("a"), std::move(hardware));
  flag = engine.make_flag();
  const Region region = engine.register_memory(memory.data(), 5000);
  EXPECT_FALSE(region.staged());

  engine.expect({.immediate = 1, .flag = &flag});
  engine.write({region, 0, engine.import_region(region.descriptor()), 2500, 2500, 1});
  ASSERT_TRUE(eventually([&] { return flag.load() == 1; }));
  EXPECT_TRUE(same(part(memory, 2500, 2500), part(memory, 0, 2500)));
  EXPECT_EQ(engine.statistics().writes[0], 4);  // Three carry the bytes, and one the immediate.

  engine.expect({.immediate = 1, .flag = &flag, .flag_value = 2, .for_all_gpus = true});
  engine.write({region, 0, engine.import_region(region.descriptor()), 2500, 8, 1});
  ASSERT_TRUE(eventually([&] { return flag.load() == 2; }));
  EXPECT_EQ(flushes, (Flushes{{0, Readers::kOwner}, {1, Readers::kAllGpus}}));
}

TEST(Engine, AStagingCopyThatMissesItsDeadlineSpoilsNoLaterWrite) {
  Bytes memory = pattern(200, 1);
  Options options = local("a");
  options.stage_gpu_memory = true;
  Hardware hardware = open_hardware(options);
  auto gpu = std::make_unique<FakeGpu>(memory);
  gpu->on_finish = [first = true](const Deadline& deadline) mutable {
    if (!std::exchange(first, false)) return;
    EXPECT_LT(deadline.budget(), kTestTimeout) << "the operation has used up some of its time";
    throw Error("the GPU is busy");
  };
  hardware.gpu = std::move(gpu);
  TransferEngine engine(options, std::move(hardware));
  const Region region = engine.register_memory(memory.data(), 200);
  Node b(local("b"), Bytes(100));
  Node c(local("c"), pattern(100, 2));

  const Result late;
  engine.write({.from = region, .to = engine.import_region(b.region.descriptor()), .bytes = 100}, late);
  EXPECT_EQ(late.status().message, "write to b (local): the GPU is busy");
  ASSERT_TRUE(c.write({c.region, 0, c.engine.import_region(region.descriptor()), 100, 100}).ok());
  EXPECT_TRUE(same(part(memory, 100, 100), c.memory));
}

TEST(Engine, APeerThatLeavesIsCutOffBeforeItsStagingSlotsAreUnmapped) {
  Bytes memory(8);
  MemoryRange slots;
  std::atomic<int> cuts = 0;
  Hardware hardware = open_hardware(local("b"));
  auto nic = std::make_unique<DirectNic>(std::move(hardware.endpoints[0]));
  nic->on_register = [&](const MemoryRange& range) {
    if (range.remote) slots = range;
  };
  nic->on_disconnect = [&] {
    EXPECT_GT(slots.bytes, 8);
    EXPECT_EQ(msync(slots.data, slots.bytes, MS_ASYNC), 0);
    ++cuts;
  };
  hardware.endpoints[0] = std::move(nic);
  TransferEngine engine(local("b"), std::move(hardware));
  const Region region = engine.register_memory(memory.data(), 8);
  {
    Options prompt = local("a");
    prompt.faults.max_delay = Seconds(0);  // Its goodbye is delivered however busy the machine is.
    Node a(prompt, pattern(8, 1), /*fake_gpu=*/true);
    ASSERT_TRUE(
        a.write({.from = a.region, .to = a.engine.import_region(region.descriptor()), .bytes = 8}).ok());
  }
  EXPECT_TRUE(eventually([&] { return cuts == 1; }));
}

TEST(LocalProvider, ReordersAndKeepsEfaRules) {
  Options options = local("a");
  options.faults.max_delay = Seconds(0.2);
  const Hardware hardware = open_hardware(options);
  Endpoint& nic = *hardware.endpoints[0];
  std::byte byte{};
  const auto registration = nic.register_memory({.data = &byte, .bytes = 1});
  nic.connect(Peer{0}, nic.address());
  for (uint32_t i = 0; i < 20; ++i)
    nic.write({.from = {&byte}, .to = registration->remote, .immediate = i}, &byte);
  nic.write({.from = {&byte}, .immediate = 99}, &byte);  // This write has no remote address.
  std::vector<uint32_t> order;
  int failures = 0;
  ASSERT_TRUE(eventually([&] {
    for (CompletionEvent event; nic.poll({&event, 1}) == 1;) {
      if (event.kind == CompletionEvent::Kind::kImmediate) order.push_back(event.value);
      if (event.kind == CompletionEvent::Kind::kFailed) ++failures;
    }
    return order.size() == 20 && failures == 1;
  }));
  EXPECT_FALSE(std::is_sorted(order.begin(), order.end()));
}

TEST(Shm, LocksThatADeadPeerLeftHeldAreReleased) {
  const Hardware hardware = open_hardware({.provider = "shm"});
  const Bytes address = hardware.endpoints[0]->address();
  const std::string name = reinterpret_cast<const char*>(&address[30]);
  const std::shared_ptr<ShmLock> own = ShmLock::find(name, getpid());
  ASSERT_EQ(own != nullptr, libfabric().api_version == FI_VERSION(1, 17));
  if (!own) return;  // No other version has such a lock.
  EXPECT_FALSE(own->held());

  // A child takes the endpoint's lock and one that stands for its own, and dies.
  const int file = shm_open(name.substr(name.rfind('/') + 1).c_str(), O_RDWR, 0);
  constexpr int kLockWord = 6;
  auto* mine = static_cast<int*>(mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  auto* its =
      static_cast<int*>(mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  close(file);
  pthread_spin_init(its + kLockWord, PTHREAD_PROCESS_SHARED);
  const auto theirs = std::make_shared<ShmLock>(its);
  const pid_t child = fork();
  if (child == 0) {
    pthread_spin_lock(mine + kLockWord);
    pthread_spin_lock(its + kLockWord);
    raise(SIGKILL);
  }
  ASSERT_TRUE(eventually([&] { return has_ended(child); }));
  ASSERT_TRUE(own->held() && theirs->held());
  LockBreaker breaker(own);
  breaker.watch(child, theirs);
  EXPECT_TRUE(eventually([&] { return !own->held() && !theirs->held(); }));
  waitpid(child, nullptr, 0);
  munmap(mine, 4096);
}

TEST(Engine, ThreadsPostRandomWritesThatEachCountAfterTheirLastByte) {
  constexpr int kThreads = 4;
  constexpr int64_t kShare = 1 << 20;
  Node a(local("a", 3), pattern(kShare, 1));
  Node b(local("b", 3), Bytes(kThreads * kShare));
  const RemoteRegion to = a.import(b);
  std::vector<std::jthread> threads;
  for (uint32_t thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      std::mt19937 random(thread);
      for (int step = 0; step < 40; ++step) {
        const auto bytes = static_cast<int64_t>(random() % (kShare >> random() % 12));
        const auto offset = static_cast<int64_t>(random() % (kShare - bytes));
        a.engine.write({a.region, offset, to, thread * kShare, bytes, thread});
        ASSERT_TRUE(b.await(thread).ok());
        ASSERT_TRUE(same(part(b.memory, thread * kShare, bytes), part(a.memory, offset, bytes)));
      }
    });
  }
  threads.clear();
  EXPECT_EQ(b.engine.statistics().immediates, kThreads * 40);
}

TEST(Engine, SixtyFourRanksExchangeWithEachOther) {
  constexpr int kRanks = 64;
  std::deque<Node> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    Bytes memory(kRanks + 1);
    memory[kRanks] = static_cast<std::byte>(rank + 1);
    ranks.emplace_back(local("rank " + std::to_string(rank)), memory);
  }
  for (int rank = 0; rank < kRanks; ++rank) {
    std::vector<RemoteRegion> regions;
    std::vector<Slice> slices;
    for (int other = 0; other < kRanks; ++other) {
      regions.push_back(ranks[rank].import(ranks[other]));
      slices.push_back({other, kRanks, rank, 1});
    }
    ranks[rank].engine.scatter({ranks[rank].region, ranks[rank].engine.make_group(regions), slices, 1});
  }
  for (Node& node : ranks) {
    ASSERT_TRUE(node.await(1, kRanks).ok());
    for (int other = 0; other < kRanks; ++other)
      ASSERT_EQ(node.memory[other], static_cast<std::byte>(other + 1));
  }
}

TEST(Engine, AnIdlePollingThreadSleeps) {
  const Node a(local("a"), Bytes(1));
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(kShort);
  EXPECT_LT(static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC, kShort.count() / 5);
}

}  // namespace
}  // namespace shunter::transfer
