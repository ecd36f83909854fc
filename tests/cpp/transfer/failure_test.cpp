// What every provider must do when input is bad, or a peer stalls, leaves or dies.

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <thread>

#include "harness.h"
#include "transfer/core/wire.h"
#include "transfer/hardware.h"

namespace shunter::transfer {
namespace {

class FailureConformance : public testing::TestWithParam<Fabric> {
 protected:
  static Options options(const std::string& name) { return GetParam().options(name); }
  static std::string label(const std::string& name) { return name + " (" + GetParam().provider + ")"; }
  /// Whether the fabric efa emulates writes depends on the device and on libfabric. efa_test checks the
  /// answer.
  static bool emulates_writes(const Node& node) {
    return GetParam().provider == "efa" && !decode_address(node.engine.address()).revokes_writes;
  }
};
class ProcessConformance : public FailureConformance {};

INSTANTIATE_TEST_SUITE_P(On, FailureConformance, testing::ValuesIn(fabrics()), fabric_name);
INSTANTIATE_TEST_SUITE_P(On, ProcessConformance, testing::ValuesIn(fabrics(/*between_processes=*/true)),
                         fabric_name);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(ProcessConformance);

TEST_P(FailureConformance, BadRangesAndCorruptDescriptorsAreRefusedBeforePosting) {
  Node a(options("a"), pattern(100, 1));
  Node b(options("b"), Bytes(50));
  const RemoteRegion to = a.import(b);
  const auto write = [&](int64_t from_offset, int64_t to_offset, int64_t bytes) {
    return thrown([&] { a.engine.write({a.region, from_offset, to, to_offset, bytes}); });
  };
  EXPECT_EQ(write(0, 1, 50),
            "50 bytes at offset 1 do not fit the region of " + label("b") + ", which has 50 bytes");
  EXPECT_TRUE(has(write(99, 0, 2), "source region, which has 100 bytes"));
  EXPECT_TRUE(has(write(0, -1, 1), "do not fit"));
  EXPECT_TRUE(has(write(0, 0, -1), "do not fit"));
  EXPECT_TRUE(has(write(0, INT64_MAX, 2), "do not fit"));
  const auto page = [&](int32_t index, int64_t stride) {
    const std::vector<int32_t> pages{0, index};
    return thrown([&] { a.engine.write_pages({a.region, {pages}, to, {pages, stride}, 10}); });
  };
  EXPECT_TRUE(has(page(5, 10), "page 5"));
  EXPECT_TRUE(has(page(-1, 10), "page -1"));
  EXPECT_TRUE(has(page(4, int64_t{1} << 62), "page 4"));
  const PeerGroup group = a.engine.make_group({&to, 1});
  const auto scatter = [&](Slice second) {
    return thrown([&] { a.engine.scatter({a.region, group, std::vector<Slice>{{0, 0, 0, 1}, second}}); });
  };
  EXPECT_TRUE(has(scatter({0, 0, 50, 1}), "do not fit"));
  EXPECT_TRUE(has(scatter({1, 0, 0, 1}), "member 1"));
  EXPECT_TRUE(has(thrown([&] { a.engine.write({.from = b.region, .to = to}); }), "not this engine's"));
  Bytes corrupt = b.region.descriptor();
  corrupt[corrupt.size() - 9] ^= std::byte{1};
  EXPECT_TRUE(has(thrown([&] { a.engine.import_region(corrupt); }), "corrupt"));

  ASSERT_TRUE(a.write({.from = a.region, .to = to}).ok());
  EXPECT_EQ(a.engine.statistics().writes, std::vector<int64_t>(GetParam().nics));
}

TEST_P(FailureConformance, StaleAndAlteredDescriptorsFailAndWriteNothing) {
  Node a(options("a"), pattern(64, 1));
  Node b(options("b"), Bytes(64));
  const auto write_through = [&](ByteView descriptor) {
    return a.write({.from = a.region, .to = a.engine.import_region(descriptor), .bytes = 64, .immediate = 1});
  };
  const RemoteRegion held = a.reach(b);
  EXPECT_TRUE(b.engine.deregister(b.region));
  const Region again = b.engine.register_memory(b.memory.data(), 32);  // It may get the same key.
  const Status status = a.write({.from = a.region, .to = held, .bytes = 64, .immediate = 1});
  EXPECT_EQ(status.outcome, Outcome::kStale);
  EXPECT_EQ(status.message, "write to " + label("b") + ": its region has been deregistered");
  EXPECT_EQ(write_through(b.region.descriptor()).outcome, Outcome::kStale);
  Descriptor enlarged = decode_descriptor(again.descriptor());
  enlarged.bytes = 64;
  EXPECT_EQ(write_through(encode(enlarged)).outcome, Outcome::kStale);
  EXPECT_TRUE(all_zero(b.memory));
  EXPECT_EQ(b.engine.reset_counter(1), 0);
  EXPECT_TRUE(
      a.write({.from = a.region, .to = a.engine.import_region(again.descriptor()), .bytes = 32}).ok());
}

TEST_P(FailureConformance, ADescriptorFromBeforeARestartWritesNothing) {
  Node a(options("a"), pattern(64, 1));
  Node b(options("b"), Bytes(64));
  Descriptor earlier = decode_descriptor(b.region.descriptor());
  ++earlier.owner.session;  // A restarted engine may have the same NIC addresses, region number and keys.
  const Status status = a.write(
      {.from = a.region, .to = a.engine.import_region(encode(earlier)), .bytes = 64, .timeout = kShort});
  EXPECT_TRUE(has(status.message, "write to " + label("b")));
  EXPECT_EQ(a.engine.statistics().writes, std::vector<int64_t>(GetParam().nics));
  EXPECT_TRUE(all_zero(b.memory));
}

TEST_P(FailureConformance, NothingLandsAfterDeregisteringUnderTraffic) {
  Node a(options("a"), pattern(20000, 1));
  Node b(options("b"), Bytes(20000));
  const RemoteRegion to = a.reach(b);
  std::thread writer([&] {
    Status status;
    while (status.ok()) status = a.write({.from = a.region, .to = to, .bytes = 20000, .immediate = 1});
    EXPECT_EQ(status.outcome, Outcome::kStale) << status.message;
  });
  EXPECT_TRUE(b.await(1, 3).ok());
  EXPECT_TRUE(b.engine.deregister(b.region));
  std::memset(b.memory.data(), 0, b.memory.size());
  writer.join();
  EXPECT_TRUE(all_zero(b.memory));
}

TEST_P(FailureConformance, AStalledPeerIsDroppedAloneAndCanReconnect) {
  Node a(options("a"), pattern(64, 1));
  Node b(options("b"), Bytes(64));
  Node c(options("c"), Bytes(64));
  const std::vector<RemoteRegion> to{a.reach(b), a.reach(c)};
  {
    const Stall stall(b.engine);
    const Result sent;
    const Result counted;
    a.engine.expect({.immediate = 8, .from = to[0].peer()}, counted);
    a.engine.send(to[0].peer(), pattern(6000, 1), sent, kShort);
    EXPECT_TRUE(a.write({.from = a.region, .to = to[1], .bytes = 64}).ok());
    EXPECT_EQ(sent.status().outcome, Outcome::kTimedOut);
    EXPECT_EQ(sent.status().message, "send to " + label("b") + ": no answer within 0.3 s");
    EXPECT_TRUE(
        has(counted.status().message, "waiting for immediate 8 from " + label("b") + ": 0 of 1 came"));

    const Result barrier;
    a.engine.barrier({.to = a.engine.make_group(to), .immediate = 2}, barrier);
    EXPECT_EQ(barrier.status().outcome, Outcome::kPeerFailed);
    EXPECT_EQ(barrier.status().peer, to[0].peer());
    EXPECT_TRUE(c.await(2).ok());
  }
  // The first try may meet the remains of the old connection.
  EXPECT_TRUE(eventually([&] {
    return a.engine.connect(b.engine.address()) == to[0].peer() &&
           a.write({.from = a.region, .to = to[0], .bytes = 64, .immediate = 3, .timeout = Seconds(5)}).ok();
  }));
  ASSERT_TRUE(b.await(3).ok());
  EXPECT_TRUE(same(b.memory, a.memory));
}

TEST_P(FailureConformance, StoppingCancelsOwnOperationsAndTellsPeers) {
  Node a(options("a"), Bytes(8));
  const Result cancelled;
  RemoteRegion to;
  {
    Node b(options("b"), Bytes(8));
    to = a.reach(b);
    b.engine.expect({.immediate = 1}, cancelled);
  }
  ASSERT_TRUE(cancelled.ended());
  EXPECT_EQ(cancelled.status().outcome, Outcome::kCancelled);
  const Status status = a.write({.from = a.region, .to = to, .bytes = 8, .timeout = Seconds(3)});
  EXPECT_EQ(status.peer, to.peer());
  EXPECT_TRUE(has(status.message, label("b")));
}

TEST_P(FailureConformance, AnEngineStopsWhileAPeerIsWritingToIt) {
  Node a(options("a"), pattern(8, 1));
  for (int round = 0; round < 3; ++round) {
    std::optional<Node> b(std::in_place, options("b"), Bytes(8));
    const RemoteRegion to = a.reach(*b);
    const Result ended;
    const Callback write_again = [&, end = static_cast<Callback>(ended)](const Status& status) {
      if (!status.ok())
        return Callback(end)(status);  // It is copied, since this lambda may be gone once it has run.
      a.engine.write({.from = a.region, .to = to, .bytes = 8, .immediate = 1, .timeout = kTestTimeout / 3},
                     std::ref(write_again));
    };
    write_again({});
    EXPECT_TRUE(b->await(1, 20).ok());
    b.reset();
    EXPECT_EQ(ended.status().peer, to.peer());
  }
}

/// A bare endpoint that sends whatever bytes it is given to an engine.
class RawSender {
 public:
  RawSender(const Options& options, const Address& engine)
      : hardware_(open_hardware(options)), nic_(*hardware_.endpoints[0]) {
    registration_ =
        nic_.register_memory({.data = memory_.data(), .bytes = std::ssize(memory_), .remote = false});
    for (int i = 1; i < 16; ++i) nic_.receive(buffer(i, kWireMessageBytes), &memory_[i]);
    nic_.connect(Peer{0}, engine.endpoints[0]);
  }
  ~RawSender() { nic_.stop(); }

  [[nodiscard]] Address address() const { return {1234, hardware_.provider, "raw sender", {nic_.address()}}; }

  bool send(ByteView message) {
    std::copy(message.begin(), message.end(), memory_.begin());
    return finish([&] { return nic_.send(Peer{0}, buffer(0, std::ssize(message)), this); }) ==
           CompletionEvent::Kind::kDone;
  }

  /// Polls until `post` has been taken and has completed, and returns the completion's kind.
  std::optional<CompletionEvent::Kind> finish(const std::function<bool()>& post) {
    bool posted = false;
    CompletionEvent event;
    const bool ended = eventually([&] {
      posted = posted || post();
      nic_.flush();
      return nic_.poll({&event, 1}) == 1 && event.context == this;
    });
    return ended ? std::optional(event.kind) : std::nullopt;
  }

  /// Posts the last message again, without waiting for its completion.
  bool send_again(int64_t bytes) {
    const bool taken = nic_.send(Peer{0}, buffer(0, bytes), this);
    nic_.flush();
    return taken;
  }

  Endpoint& nic() { return nic_; }

 private:
  Buffer buffer(int index, int64_t bytes) {
    return {&memory_[index * kWireMessageBytes], bytes, registration_->local};
  }

  Bytes memory_ = Bytes(16 * kWireMessageBytes);
  Hardware hardware_;
  Endpoint& nic_;
  std::unique_ptr<Registration> registration_;
};

Bytes from_raw_sender(const Address& to, MessageType type, ByteView body, uint32_t generation = 0) {
  Bytes bytes;
  encode({.type = type, .from = 1234, .to = to.session, .generation = generation, .body = body}, bytes);
  return bytes;
}

TEST(Engine, ALateHelloDoesNotReviveADroppedPeer) {
  const Fabric fabric{"local"};
  TransferEngine engine(fabric.options("a"));
  const Address address = decode_address(engine.address());
  RawSender sender(fabric.options("raw sender"), address);
  const Bytes hello = encode(sender.address());
  ASSERT_TRUE(sender.send(from_raw_sender(address, MessageType::kHello, hello, /*generation=*/1)));
  ASSERT_TRUE(sender.send(from_raw_sender(address, MessageType::kUser, {}, /*generation=*/1)));
  const Peer peer = engine.receive(kTestTimeout).value().from;
  engine.disconnect(peer);
  ASSERT_TRUE(sender.send(from_raw_sender(address, MessageType::kHello, hello, /*generation=*/0)));
  ASSERT_TRUE(eventually([&] { return engine.statistics().rejected_messages == 1; }));
  EXPECT_EQ(engine.peer_status(peer).failure, "it was disconnected");
}

TEST(Tcp, DeregisteringStopsAWriteThatADroppedPeerBeganOnANewConnection) {
  constexpr int64_t kLong = 64 << 20;  // This is far more than the sockets hold.
  const Fabric fabric{"tcp"};
  Bytes source = pattern(kLong, 1);
  Node b(fabric.options("b"), Bytes(kLong));
  const Descriptor target = decode_descriptor(b.region.descriptor());
  RawSender writer(fabric.options("raw sender"), target.owner);
  const auto key = writer.nic().register_memory({.data = source.data(), .bytes = kLong, .remote = false});
  const auto post = [&](int64_t bytes) {
    return writer.nic().write({Peer{0}, {source.data(), bytes, key->local}, target.keys[0]}, &writer);
  };
  ASSERT_TRUE(writer.send(from_raw_sender(target.owner, MessageType::kHello, encode(writer.address()))));
  ASSERT_TRUE(writer.send(from_raw_sender(target.owner, MessageType::kAttach, b.region.descriptor())));
  ASSERT_TRUE(writer.send(from_raw_sender(target.owner, MessageType::kUser, {})));
  b.engine.disconnect(b.engine.receive(kTestTimeout).value().from);
  ASSERT_TRUE(
      eventually([&] { return writer.finish([&] { return post(1); }) == CompletionEvent::Kind::kDone; }));

  {
    const Stall stall(b.engine);
    ASSERT_TRUE(post(kLong));
    CompletionEvent event;
    ASSERT_EQ(writer.nic().poll({&event, 1}), 0);
  }
  ASSERT_TRUE(eventually([&] {
    const Stall stall(b.engine);
    return b.memory[1] != std::byte{0};
  }));
  EXPECT_TRUE(b.engine.deregister(b.region));
  std::memset(b.memory.data(), 0, kLong);
  EXPECT_EQ(writer.finish([] { return true; }), CompletionEvent::Kind::kFailed);
  EXPECT_TRUE(all_zero(b.memory));
}

TEST_P(FailureConformance, ANicClosesWithMessagesThatItHasNotRead) {
  const Hardware hardware = open_hardware(options("a"));
  Endpoint& nic = *hardware.endpoints[0];
  Bytes inbox(kWireMessageBytes);
  const auto key = nic.register_memory({.data = inbox.data(), .bytes = kWireMessageBytes, .remote = false});
  RawSender sender(options("raw sender"), {.endpoints = {nic.address()}});
  ASSERT_TRUE(nic.receive({inbox.data(), kWireMessageBytes, key->local}, &inbox));
  {
    const std::jthread receiver([&] {
      EXPECT_TRUE(eventually([&] {
        CompletionEvent event;
        return nic.poll({&event, 1}) == 1 && event.kind == CompletionEvent::Kind::kReceived;
      }));
    });
    EXPECT_TRUE(sender.send(pattern(8, 1)));
  }
  for (int i = 0; i < 4; ++i) EXPECT_TRUE(sender.send_again(8));
  std::this_thread::sleep_for(kShort);
  nic.stop();  // The test fails by crashing here.
}

TEST_P(FailureConformance, MalformedMessagesAreCountedAndHarmless) {
  Node a(options("a"), pattern(64, 1));
  Node b(options("b"), Bytes(64));
  const Descriptor target = decode_descriptor(b.region.descriptor());
  RawSender sender(options("raw sender"), target.owner);
  const auto message = [&](MessageType type, ByteView body, int copies = 1) {
    Bytes bytes;
    encode({.type = type, .from = 1234, .to = target.owner.session, .copies = copies, .body = body}, bytes);
    return bytes;
  };
  int64_t rejected = 0;
  const auto is_rejected = [&](ByteView bytes) {
    ++rejected;
    return sender.send(bytes) &&
           eventually([&] { return b.engine.statistics().rejected_messages == rejected; });
  };
  ASSERT_TRUE(is_rejected(pattern(1, 1)));
  ASSERT_TRUE(is_rejected(pattern(kWireMessageBytes, 2)));
  ASSERT_TRUE(is_rejected(message(MessageType::kUser, {}))) << "from a stranger";
  ASSERT_TRUE(is_rejected(message(MessageType::kHello, pattern(50, 3))));
  Address unreachable = sender.address();
  unreachable.endpoints[0].resize(3);
  ASSERT_TRUE(is_rejected(message(MessageType::kHello, encode(unreachable))));

  ASSERT_TRUE(sender.send(message(MessageType::kHello, encode(sender.address()))));
  ASSERT_TRUE(sender.send(message(MessageType::kAttach, b.region.descriptor())));
  ASSERT_TRUE(sender.send(message(MessageType::kOpenStaging, {})));
  ASSERT_TRUE(is_rejected(part(message(MessageType::kUser, pattern(9, 4)), 0, 50)));
  ASSERT_TRUE(is_rejected(message(static_cast<MessageType>(200), {})));
  ASSERT_TRUE(is_rejected(message(MessageType::kUser, {}, 0)));
  for (const MessageType type : {MessageType::kReply, MessageType::kAttach, MessageType::kRevoke,
                                 MessageType::kCount, MessageType::kUnpack}) {
    ASSERT_TRUE(is_rejected(message(type, pattern(3, 5)))) << static_cast<int>(type);
  }
  // The slots are one of the next few regions. Whichever it is, the segment runs past the target's end.
  for (uint64_t slots = target.region + 1; slots <= target.region + 3; ++slots) {
    Bytes body;
    Encoder(body).number(slots).number(0, 1).number(target.region).number(60).number(5, 4);
    ASSERT_TRUE(is_rejected(message(MessageType::kUnpack, body)));
  }
  EXPECT_FALSE(b.engine.receive(Seconds(0)));
  EXPECT_EQ(b.engine.statistics().immediates, 0);
  a.engine.write({.from = a.region, .to = a.import(b), .bytes = 64, .immediate = 1});
  ASSERT_TRUE(b.await(1).ok());
  EXPECT_TRUE(same(b.memory, a.memory));
}

constexpr int64_t kBytes = PeerProcess::kBytes;

TEST_P(ProcessConformance, BytesGoToAnotherProcessAndBack) {
  Bytes source = pattern(kBytes, 1);
  Node a(options("a"), Bytes(kBytes));
  PeerProcess child(GetParam(), a, "echo");
  const Region from = a.engine.register_memory(source.data(), kBytes);
  a.engine.write({.from = from, .to = child.region, .bytes = kBytes, .immediate = PeerProcess::kImmediate});
  ASSERT_TRUE(a.await(PeerProcess::kImmediate).ok());
  EXPECT_TRUE(same(a.memory, source));
  a.engine.send(child.region.peer(), {});
  EXPECT_EQ(child.wait(), 0);
}

TEST_P(ProcessConformance, APeerKilledMidTransferFailsOnlyItsOwnOperations) {
  Node a(options("a"), pattern(kBytes, 1));
  Node b(options("b"), Bytes(kBytes));
  const RemoteRegion survivor = a.reach(b);
  PeerProcess child(GetParam(), a, "idle");
  const std::vector<Result> results(500);
  for (const Result& result : results) {
    a.engine.write(
        {.from = a.region, .to = child.region, .bytes = 200000, .immediate = PeerProcess::kImmediate},
        result);
  }
  ASSERT_TRUE(results[2].ok());
  child.signal(SIGKILL);
  EXPECT_EQ(WTERMSIG(child.wait()), SIGKILL);
  EXPECT_TRUE(a.write({.from = a.region, .to = survivor, .bytes = kBytes, .immediate = 1}).ok());

  const Deadline soon(kTestTimeout / 3);  // The earlier writes have the whole of kTestTimeout.
  const Status last = a.write({.from = a.region, .to = child.region, .bytes = kBytes, .timeout = kShort});
  EXPECT_FALSE(soon.passed());
  EXPECT_EQ(last.peer, child.region.peer());
  EXPECT_TRUE(has(last.message, "write to " + label("child") + ": "));
  for (const Result& result : results) {
    ASSERT_TRUE(result.status().ok() || result.status().peer == child.region.peer());
  }
  EXPECT_TRUE(eventually([&] { return a.engine.peer_status(child.region.peer()).held_pieces == 0; }));
  ASSERT_TRUE(b.await(1).ok());
  EXPECT_TRUE(same(b.memory, a.memory));
  EXPECT_TRUE(a.write({.from = a.region, .to = survivor, .bytes = 1}).ok());
  EXPECT_TRUE(a.engine.deregister(a.region) || emulates_writes(a));
}

TEST_P(ProcessConformance, DeregisteringFencesAPeerThatFrozeMidWrite) {
  Node a(options("a"), Bytes(kBytes));
  PeerProcess child(GetParam(), a, "flood");
  a.engine.send(child.region.peer(), {});
  ASSERT_TRUE(WIFSTOPPED(child.wait()));
  const Result fenced;
  a.engine.fence(child.region.peer(), fenced, kShort);
  EXPECT_TRUE(has(fenced.status().message, "fence with " + label("child") + ": "));

  const bool revokes = GetParam().provider != "shm" && !emulates_writes(a);
  EXPECT_EQ(a.engine.can_revoke(a.region, child.region.peer()), revokes);
  EXPECT_EQ(a.engine.deregister(a.region), revokes);
  if (!revokes) return;
  EXPECT_FALSE(all_zero(a.memory));
  std::memset(a.memory.data(), 0, kBytes);
  const Region again = a.engine.register_memory(a.memory.data(), kBytes);
  EXPECT_NE(decode_descriptor(again.descriptor()).keys, decode_descriptor(a.region.descriptor()).keys);
  child.signal(SIGCONT);
  std::this_thread::sleep_for(kShort);
  EXPECT_EQ(a.engine.statistics().immediates, 0);
  EXPECT_TRUE(all_zero(a.memory));
}

TEST(Shm, AFrozenWriterHasNotStoppedAndADeadOneHas) {
  const Fabric fabric{"shm"};
  Node a(fabric.options("a"), Bytes(kBytes));
  PeerProcess child(fabric, a, "flood");
  a.engine.send(child.region.peer(), {});
  ASSERT_TRUE(WIFSTOPPED(child.wait()));
  EXPECT_FALSE(a.engine.has_stopped(child.region.peer()));
  child.signal(SIGKILL);
  ASSERT_TRUE(eventually([&] { return a.engine.has_stopped(child.region.peer()); }));
  std::memset(a.memory.data(), 0, kBytes);
  EXPECT_TRUE(a.engine.deregister(a.region, kShort));
  EXPECT_TRUE(all_zero(a.memory));
}

TEST(Shm, AKilledProcessesFilesAreRemovedByTheNextEngineAndALiveOnesAreKept) {
  const Fabric fabric{"shm"};
  Node a(fabric.options("a"), Bytes(kBytes));
  PeerProcess child(fabric, a, "idle");
  const std::vector<std::string> files = child.shm_files();
  ASSERT_FALSE(files.empty());
  const Node b(fabric.options("b"), Bytes(8));
  EXPECT_TRUE(std::ranges::includes(child.shm_files(), files));
  child.signal(SIGKILL);
  child.wait();
  const Node c(fabric.options("c"), Bytes(8));
  EXPECT_TRUE(child.shm_files().empty());
}

TEST(Shm, AnEngineThatShutDownHasStoppedAndAStagedRegionCanBeRevoked) {
  const Fabric fabric{"shm"};
  Node a(fabric.options("a"), Bytes(8), /*fake_gpu=*/true);
  Peer writer{};
  {
    Node b(fabric.options("b"), Bytes(8));
    b.reach(a);
    writer = a.engine.connect(b.engine.address());
    EXPECT_TRUE(a.engine.can_revoke(a.region, writer));
    EXPECT_FALSE(a.engine.has_stopped(writer));
  }
  EXPECT_TRUE(eventually([&] { return a.engine.has_stopped(writer); }));
}

}  // namespace
}  // namespace shunter::transfer
