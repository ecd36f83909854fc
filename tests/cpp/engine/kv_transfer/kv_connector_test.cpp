// Tests one KV connector on a NIC that injects faults. A bare TransferEngine plays the other role.

#include <gmock/gmock.h>

#include "device/device.h"
#include "engine/kv_transfer/control_messages.h"
#include "engine/kv_transfer/kv_receiver.h"
#include "engine/kv_transfer/kv_sender.h"
#include "engine/support/fixtures.h"

namespace shunter {
namespace {

using testing::HasSubstr;
using transfer::Bytes;
using transfer::ByteView;
using transfer::Peer;

constexpr Seconds kTimeout{30};

struct NicState {
  std::atomic<int> registrations = 0;  // Counts every registration of the cache.
  std::atomic<int> refusals = 0;
  std::atomic<bool> full = false;
  std::atomic<bool> broken = false;
  std::atomic<bool> revokes = true;
  std::atomic<bool> peers_ended = false;
  std::atomic<bool> stalled = false;  // The NIC accepts writes, but holds them until this is cleared.
  std::atomic<int> stalled_writes = 0;
};

class FaultyNic final : public transfer::Endpoint {
 public:
  FaultyNic(std::unique_ptr<Endpoint> nic, NicState& state) : nic_(std::move(nic)), state_(state) {}

  std::unique_ptr<transfer::Registration> register_memory(const transfer::MemoryRange& range) override {
    if (range.remote) {
      const bool full = state_.full;
      ++(full ? state_.refusals : state_.registrations);
      require(!full, "the NIC has no room");
    }
    return nic_->register_memory(range);
  }
  int poll(std::span<transfer::CompletionEvent> events) override {
    require(!state_.broken, "the NIC is on fire");
    if (!state_.stalled) {
      for (const auto& [write, context] : std::exchange(stalled_, {})) nic_->write(write, context);
    }
    return nic_->poll(events);
  }
  bool write(const transfer::WriteRequest& write, void* context) override {
    if (!state_.stalled) return nic_->write(write, context);
    stalled_.emplace_back(write, context);
    ++state_.stalled_writes;
    return true;
  }
  void disconnect(Peer peer) override {
    if (state_.revokes) nic_->disconnect(peer);
  }
  [[nodiscard]] bool revokes_writes() const override { return state_.revokes; }
  [[nodiscard]] bool knows_ended(Peer /*peer*/) const override { return state_.peers_ended; }

  void stop() override { nic_->stop(); }
  [[nodiscard]] Bytes address() const override { return nic_->address(); }
  [[nodiscard]] int64_t max_write_bytes() const override { return nic_->max_write_bytes(); }
  void connect(Peer peer, ByteView address) override { nic_->connect(peer, address); }
  bool send(Peer peer, const transfer::Buffer& message, void* context) override {
    return nic_->send(peer, message, context);
  }
  bool receive(const transfer::Buffer& buffer, void* context) override {
    return nic_->receive(buffer, context);
  }

 private:
  std::unique_ptr<Endpoint> nic_;
  NicState& state_;
  std::vector<std::pair<transfer::WriteRequest, void*>> stalled_;
};

class KvConnectorTest : public testing::Test {
 protected:
  KvConnector::Setup setup(Seconds timeout = kTimeout) {
    KvConnector::Setup setup{.cache = {.data = cache.data(), .bytes = std::ssize(cache), .layers = 1},
                             .transfer = {.provider = "local", .name = "the connector", .timeout = timeout},
                             .listener = [this](ConnectorOutput output) {
                               const std::scoped_lock lock(mutex);
                               outputs[output.transfer_id] = std::move(output);
                             }};
    setup.hardware = transfer::open_hardware(setup.transfer);
    setup.hardware.endpoints[0] = std::make_unique<FaultyNic>(std::move(setup.hardware.endpoints[0]), nic);
    return setup;
  }

  ConnectorOutput latest(TransferId transfer_id) {
    const std::scoped_lock lock(mutex);
    return outputs[transfer_id];
  }

  bool finishes(TransferId transfer_id) {
    return eventually([&] { return latest(transfer_id).finished; });
  }

  std::string shutdown_cause() {
    try {
      shutdown.check();
      return "";
    } catch (const Error& error) {
      return error.what();
    }
  }

  transfer::Message next_message() { return other.receive(kTimeout).value(); }

  /// Sends a claim as a prefiller would. Returns the granted descriptor, or nothing if the claim is refused.
  Bytes claim(TransferId transfer_id, int32_t sender = 0, int32_t senders = 1) {
    other.send(decoder, encode(Claim{.transfer_id = transfer_id, .sender = sender, .senders = senders}));
    return decode_claim_reply(next_message().bytes).descriptor;
  }

  void open(KvReceiver& receiver, TransferId transfer_id) {
    receiver.execute({.transfer_id = transfer_id});
    decoder = other.connect(latest(transfer_id).address);
  }

  /// Makes a transfer that will be lost: its prefiller claims it, and never sends a completion message.
  Bytes claim_and_abort(KvReceiver& receiver, TransferId transfer_id) {
    open(receiver, transfer_id);
    Bytes descriptor = claim(transfer_id);
    receiver.execute({.transfer_id = transfer_id, .abort = true});
    return descriptor;
  }

  /// Runs a transfer until `sender` has sent its claim to `other`.
  void begin(KvSender& sender, TransferId transfer_id) {
    sender.execute(
        {.transfer_id = transfer_id, .reservation = {.transfer_id = 7, .addresses = {other.address()}}});
    sender.begin_step({{.transfer_id = transfer_id}}, *stream);
  }

  Bytes cache = Bytes(64);
  NicState nic;
  ShutdownState shutdown;
  std::mutex mutex;
  std::map<TransferId, ConnectorOutput> outputs;
  transfer::TransferEngine other{{.provider = "local", .name = "the other"}};
  Peer decoder{};
  std::unique_ptr<Device> device = open_cpu(1);
  std::unique_ptr<Stream> stream = device->create_stream();
};

TEST_F(KvConnectorTest, EachRankOfOneLayoutIsGrantedATransferOnce) {
  KvReceiver receiver(setup(), shutdown);
  open(receiver, 1);
  EXPECT_FALSE(claim(1, 0, 3).empty());
  EXPECT_TRUE(claim(1, 0, 3).empty());
  EXPECT_TRUE(claim(1, 1, 2).empty());
  EXPECT_FALSE(claim(1, 1, 3).empty());
  EXPECT_TRUE(claim(2).empty());

  receiver.execute({.transfer_id = 1, .abort = true});
  EXPECT_TRUE(claim(1, 2, 3).empty());
  for (int sender = 0; sender < 2; ++sender)
    other.send(decoder, encode(CompletionMessage{.transfer_id = 1, .complete = 1}));
  ASSERT_TRUE(finishes(1));
  EXPECT_EQ(latest(1).failure, "it was abandoned");
  EXPECT_EQ(nic.registrations, 1);
}

TEST_F(KvConnectorTest, TheCacheIsRegisteredTwiceAtMost) {
  KvReceiver receiver(setup(), shutdown);
  open(receiver, 1);
  const Bytes first = claim(1);
  claim_and_abort(receiver, 2);
  ASSERT_TRUE(eventually([&] { return nic.registrations == 2; }));
  TransferId last = 2;
  ASSERT_TRUE(eventually([&] { return claim_and_abort(receiver, ++last) != first; }));
  std::this_thread::sleep_for(Seconds(1.5));  // This outlasts the grace period.
  EXPECT_EQ(nic.registrations, 2);
  EXPECT_FALSE(latest(2).finished);

  receiver.execute({.transfer_id = 1, .abort = true});
  EXPECT_TRUE(finishes(1) && finishes(2) && finishes(last));
}

TEST_F(KvConnectorTest, AnUnclaimedTransferKeepsNoRegistrationOpen) {
  KvReceiver receiver(setup(), shutdown);
  open(receiver, 1);
  claim_and_abort(receiver, 2);
  ASSERT_TRUE(finishes(2));
  EXPECT_FALSE(claim(1).empty());
}

TEST_F(KvConnectorTest, ARefusedRegistrationIsTriedAgain) {
  KvReceiver receiver(setup(), shutdown);
  nic.full = true;
  claim_and_abort(receiver, 1);
  ASSERT_TRUE(eventually([&] { return nic.refusals > 0; }));
  EXPECT_FALSE(latest(1).finished);
  nic.full = false;
  EXPECT_TRUE(eventually([&] { return latest(1).finished || !shutdown_cause().empty(); }));
  EXPECT_EQ(shutdown_cause(), "");
}

TEST_F(KvConnectorTest, MemoryThatCannotBeCutOffIsHeldUntilEverySenderHasStopped) {
  nic.revokes = false;
  testing::internal::CaptureStderr();
  KvReceiver receiver(setup(), shutdown);
  for (const TransferId transfer_id : {1, 2, 3}) open(receiver, transfer_id);
  for (const TransferId transfer_id : {1, 2, 3}) claim(transfer_id);
  for (const TransferId transfer_id : {1, 2, 3})
    receiver.execute({.transfer_id = transfer_id, .abort = true});
  other.send(decoder,
             // This message is about another claim.
             encode(WritesStopped{{.transfer_id = 1, .sender_transfer_id = 9}}));
  std::this_thread::sleep_for(Seconds(3.5));  // This outlasts the threshold for the warning.
  EXPECT_FALSE(latest(1).finished || latest(2).finished || latest(3).finished);
  EXPECT_TRUE(decode_claim_reply(next_message().bytes).descriptor.empty());

  other.send(decoder, encode(WritesStopped{{.transfer_id = 1}}));
  other.send(decoder, encode(CompletionMessage{.transfer_id = 2}));
  EXPECT_TRUE(finishes(1) && finishes(2));
  EXPECT_FALSE(latest(3).finished);
  nic.peers_ended = true;
  EXPECT_TRUE(finishes(3));
  EXPECT_EQ(nic.registrations, 1);
  EXPECT_THAT(
      testing::internal::GetCapturedStderr(),
      testing::AllOf(HasSubstr("pages of abandoned hand-off 3 until the other answers or its process ends"),
                     HasSubstr("frees the memory of hand-off 3")));
}

// The sender's write times out, so it sends no completion message and disconnects from the decoder.
TEST_F(KvConnectorTest, AWriteThatOutlivesItsDeadlineLandsBeforeItsMemoryIsFreed) {
  constexpr TransferId kSenderId = 7;
  nic.revokes = false;
  nic.stalled = true;
  Bytes pages(64);
  Bytes source(pages.size(), std::byte{1});
  const auto with_cache = [&](Bytes& memory) {
    KvConnector::Setup own = setup(Seconds(1));
    own.cache.data = memory.data();
    own.cache.parts = {{CachePart::Kind::kPages,
                        Tensor(memory.data(), DType::kF32, {1, 1, 16}),
                        {.first = 0, .count = 1, .total = 1}}};
    return own;
  };
  KvReceiver receiver(with_cache(pages), shutdown);
  KvSender sender(with_cache(source), shutdown);
  receiver.execute({.transfer_id = 1});
  sender.execute(
      {.transfer_id = kSenderId,
       .reservation = {
           .transfer_id = 1, .pages = {0}, .layouts = latest(1).layouts, .addresses = {latest(1).address}}});
  sender.begin_step({{.transfer_id = kSenderId, .pages = {0}}}, *stream)(0);
  ASSERT_TRUE(finishes(kSenderId));
  ASSERT_GT(nic.stalled_writes, 0) << latest(kSenderId).failure;

  receiver.execute({.transfer_id = 1, .abort = true});
  std::this_thread::sleep_for(Seconds(5));  // A fabric that can revoke writes would need less time.
  EXPECT_FALSE(latest(1).finished);
  nic.stalled = false;
  ASSERT_TRUE(finishes(1));
  EXPECT_EQ(pages, source);
}

TEST_F(KvConnectorTest, AFailedNicShutsDownAnIdleDecoder) {
  const KvReceiver receiver(setup(), shutdown);
  nic.broken = true;
  ASSERT_TRUE(eventually([&] { return !shutdown_cause().empty(); }));
  EXPECT_THAT(shutdown_cause(), testing::AllOf(HasSubstr("the connector"), HasSubstr("the NIC is on fire")));
}

TEST_F(KvConnectorTest, AFailedNicShutsDownAnIdlePrefiller) {
  const KvSender sender(setup(), shutdown);
  nic.broken = true;
  ASSERT_TRUE(eventually([&] { return !shutdown_cause().empty(); }));
  EXPECT_THAT(shutdown_cause(), HasSubstr("the NIC is on fire"));
}

TEST_F(KvConnectorTest, AClaimThatIsNeverAnsweredFailsByItsDeadline) {
  KvSender sender(setup(Seconds(1)), shutdown);
  begin(sender, 1);
  ASSERT_TRUE(finishes(1));
  EXPECT_EQ(latest(1).failure, "the other did not answer a claim within 1 s");
}

TEST_F(KvConnectorTest, ALateGrantIsReleasedWithACompletionMessage) {
  KvSender sender(setup(), shutdown);
  begin(sender, 1);
  const transfer::Message message = next_message();
  sender.execute({.transfer_id = 1, .abort = true});
  EXPECT_TRUE(latest(1).finished);

  const transfer::Region region = other.register_memory(cache.data(), std::ssize(cache));
  other.send(message.from,
             encode(ClaimReply{std::get<Claim>(decode_control_message(message.bytes)), region.descriptor()}));
  const auto done = std::get<CompletionMessage>(decode_control_message(next_message().bytes));
  EXPECT_EQ(std::tuple(done.transfer_id, done.writes, done.complete), std::tuple(7U, 0, 0));
}

}  // namespace
}  // namespace shunter
