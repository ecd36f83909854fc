// One rank's end of hand-offs, on a NIC that fails, against a bare TransferEngine in the other role.

#include <gmock/gmock.h>

#include "device/device.h"
#include "engine/handoff/notes.h"
#include "engine/handoff/receiver.h"
#include "engine/handoff/sender.h"
#include "fixtures.h"

namespace shunter {
namespace {

using testing::HasSubstr;
using transfer::Bytes;
using transfer::ByteView;
using transfer::Peer;

constexpr Seconds kPatience{30};

struct NicState {
  std::atomic<int> registrations = 0;  // Of the cache, in all.
  std::atomic<int> refusals = 0;
  std::atomic<bool> full = false;
  std::atomic<bool> broken = false;
  std::atomic<bool> revokes = true;
  std::atomic<bool> peers_ended = false;
  std::atomic<bool> stalled = false;  // It takes writes, and makes them only once this is cleared.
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
  int poll(std::span<transfer::NicEvent> events) override {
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

class CourierTest : public testing::Test {
 protected:
  Courier::Setup setup(Seconds timeout = kPatience) {
    Courier::Setup setup{.cache = {.data = cache.data(), .bytes = std::ssize(cache), .layers = 1},
                         .transfer = {.provider = "local", .name = "the courier", .timeout = timeout},
                         .listener = [this](HandoffReport report) {
                           const std::scoped_lock lock(mutex);
                           reports[report.ticket] = std::move(report);
                         }};
    setup.hardware = transfer::open_hardware(setup.transfer);
    setup.hardware.endpoints[0] = std::make_unique<FaultyNic>(std::move(setup.hardware.endpoints[0]), nic);
    return setup;
  }

  HandoffReport latest(Ticket ticket) {
    const std::scoped_lock lock(mutex);
    return reports[ticket];
  }

  bool settles(Ticket ticket) {
    return eventually([&] { return latest(ticket).settled; });
  }

  std::string why_it_ended() {
    try {
      ending.check();
      return "";
    } catch (const Error& error) {
      return error.what();
    }
  }

  transfer::Message next_message() { return other.receive(kPatience).value(); }

  /// In a prefiller's place. Empty if it is refused.
  Bytes claim(Ticket ticket, int32_t sender = 0, int32_t senders = 1) {
    other.send(decoder, encode(Claim{.ticket = ticket, .sender = sender, .senders = senders}));
    return decode_verdict(next_message().bytes).descriptor;
  }

  void open(Receiver& receiver, Ticket ticket) {
    receiver.obey({.ticket = ticket});
    decoder = other.connect(latest(ticket).address);
  }

  /// Its prefiller claims it, and is not heard from again.
  Bytes lose(Receiver& receiver, Ticket ticket) {
    open(receiver, ticket);
    Bytes descriptor = claim(ticket);
    receiver.obey({.ticket = ticket, .abandon = true});
    return descriptor;
  }

  /// Up to its claim, which goes to `other`.
  void begin(Sender& sender, Ticket ticket) {
    sender.obey({.ticket = ticket, .reservation = {.ticket = 7, .addresses = {other.address()}}});
    sender.begin_step({{.ticket = ticket}}, *stream);
  }

  Bytes cache = Bytes(64);
  NicState nic;
  Ending ending;
  std::mutex mutex;
  std::map<Ticket, HandoffReport> reports;
  transfer::TransferEngine other{{.provider = "local", .name = "the other"}};
  Peer decoder{};
  std::unique_ptr<Device> device = open_cpu(1);
  std::unique_ptr<Stream> stream = device->create_stream();
};

TEST_F(CourierTest, EachRankOfOneLayoutIsGrantedATicketOnce) {
  Receiver receiver(setup(), ending);
  open(receiver, 1);
  EXPECT_FALSE(claim(1, 0, 3).empty());
  EXPECT_TRUE(claim(1, 0, 3).empty());
  EXPECT_TRUE(claim(1, 1, 2).empty());
  EXPECT_FALSE(claim(1, 1, 3).empty());
  EXPECT_TRUE(claim(2).empty());

  receiver.obey({.ticket = 1, .abandon = true});
  EXPECT_TRUE(claim(1, 2, 3).empty());
  for (int sender = 0; sender < 2; ++sender) other.send(decoder, encode(Receipt{.ticket = 1, .complete = 1}));
  ASSERT_TRUE(settles(1));
  EXPECT_EQ(latest(1).failure, "it was abandoned");
  EXPECT_EQ(nic.registrations, 1);
}

TEST_F(CourierTest, TheCacheIsRegisteredTwiceAtMost) {
  Receiver receiver(setup(), ending);
  open(receiver, 1);
  const Bytes first = claim(1);
  lose(receiver, 2);
  ASSERT_TRUE(eventually([&] { return nic.registrations == 2; }));
  Ticket last = 2;
  ASSERT_TRUE(eventually([&] { return lose(receiver, ++last) != first; }));
  std::this_thread::sleep_for(Seconds(1.5));  // Past its grace.
  EXPECT_EQ(nic.registrations, 2);
  EXPECT_FALSE(latest(2).settled);

  receiver.obey({.ticket = 1, .abandon = true});
  EXPECT_TRUE(settles(1) && settles(2) && settles(last));
}

TEST_F(CourierTest, AnOrderThatIsNotClaimedYetKeepsNoRegistrationOpen) {
  Receiver receiver(setup(), ending);
  open(receiver, 1);
  lose(receiver, 2);
  ASSERT_TRUE(settles(2));
  EXPECT_FALSE(claim(1).empty());
}

TEST_F(CourierTest, ARefusedRegistrationIsTriedAgain) {
  Receiver receiver(setup(), ending);
  nic.full = true;
  lose(receiver, 1);
  ASSERT_TRUE(eventually([&] { return nic.refusals > 0; }));
  EXPECT_FALSE(latest(1).settled);
  nic.full = false;
  EXPECT_TRUE(eventually([&] { return latest(1).settled || !why_it_ended().empty(); }));
  EXPECT_EQ(why_it_ended(), "");
}

TEST_F(CourierTest, MemoryThatCannotBeCutOffIsHeldUntilEverySenderHasStopped) {
  nic.revokes = false;
  testing::internal::CaptureStderr();
  Receiver receiver(setup(), ending);
  for (const Ticket ticket : {1, 2, 3}) open(receiver, ticket);
  for (const Ticket ticket : {1, 2, 3}) claim(ticket);
  for (const Ticket ticket : {1, 2, 3}) receiver.obey({.ticket = ticket, .abandon = true});
  other.send(decoder, encode(Stopped{{.ticket = 1, .buffer = 9}}));  // It is about another claim.
  std::this_thread::sleep_for(Seconds(3.5));                         // Until it is logged.
  EXPECT_FALSE(latest(1).settled || latest(2).settled || latest(3).settled);
  EXPECT_TRUE(decode_verdict(next_message().bytes).descriptor.empty());

  other.send(decoder, encode(Stopped{{.ticket = 1}}));
  other.send(decoder, encode(Receipt{.ticket = 2}));
  EXPECT_TRUE(settles(1) && settles(2));
  EXPECT_FALSE(latest(3).settled);
  nic.peers_ended = true;
  EXPECT_TRUE(settles(3));
  EXPECT_EQ(nic.registrations, 1);
  EXPECT_THAT(
      testing::internal::GetCapturedStderr(),
      testing::AllOf(HasSubstr("pages of abandoned hand-off 3 until the other answers or its process ends"),
                     HasSubstr("frees the memory of hand-off 3")));
}

// The sender's write times out, so it sends no receipt, and it drops the decoder.
TEST_F(CourierTest, AWriteThatOutlivesItsDeadlineLandsBeforeItsMemoryIsFreed) {
  constexpr Ticket kParcel = 7;
  nic.revokes = false;
  nic.stalled = true;
  Bytes pages(64);
  Bytes source(pages.size(), std::byte{1});
  const auto with_cache = [&](Bytes& memory) {
    Courier::Setup own = setup(Seconds(1));
    own.cache.data = memory.data();
    own.cache.parts = {{CachePart::Kind::kPages,
                        Tensor(memory.data(), DType::kF32, {1, 1, 16}),
                        {.first = 0, .count = 1, .total = 1}}};
    return own;
  };
  Receiver receiver(with_cache(pages), ending);
  Sender sender(with_cache(source), ending);
  receiver.obey({.ticket = 1});
  sender.obey(
      {.ticket = kParcel,
       .reservation = {
           .ticket = 1, .pages = {0}, .placements = latest(1).placements, .addresses = {latest(1).address}}});
  sender.begin_step({{.ticket = kParcel, .pages = {0}}}, *stream)(0);
  ASSERT_TRUE(settles(kParcel));
  ASSERT_GT(nic.stalled_writes, 0) << latest(kParcel).failure;

  receiver.obey({.ticket = 1, .abandon = true});
  std::this_thread::sleep_for(Seconds(5));  // Longer than it takes to cut a sender off where that works.
  EXPECT_FALSE(latest(1).settled);
  nic.stalled = false;
  ASSERT_TRUE(settles(1));
  EXPECT_EQ(pages, source);
}

TEST_F(CourierTest, AFailedNicEndsAnIdleDecoder) {
  const Receiver receiver(setup(), ending);
  nic.broken = true;
  ASSERT_TRUE(eventually([&] { return !why_it_ended().empty(); }));
  EXPECT_THAT(why_it_ended(), testing::AllOf(HasSubstr("the courier"), HasSubstr("the NIC is on fire")));
}

TEST_F(CourierTest, AFailedNicEndsAnIdlePrefiller) {
  const Sender sender(setup(), ending);
  nic.broken = true;
  ASSERT_TRUE(eventually([&] { return !why_it_ended().empty(); }));
  EXPECT_THAT(why_it_ended(), HasSubstr("the NIC is on fire"));
}

TEST_F(CourierTest, AClaimThatIsNeverAnsweredFailsByItsDeadline) {
  Sender sender(setup(Seconds(1)), ending);
  begin(sender, 1);
  ASSERT_TRUE(settles(1));
  EXPECT_EQ(latest(1).failure, "the other did not answer a claim within 1 s");
}

TEST_F(CourierTest, AGrantThatComesTooLateIsGivenBack) {
  Sender sender(setup(), ending);
  begin(sender, 1);
  const transfer::Message message = next_message();
  sender.obey({.ticket = 1, .abandon = true});
  EXPECT_TRUE(latest(1).settled);

  const transfer::Region region = other.register_memory(cache.data(), std::ssize(cache));
  other.send(message.from, encode(Verdict{std::get<Claim>(decode_note(message.bytes)), region.descriptor()}));
  const auto receipt = std::get<Receipt>(decode_note(next_message().bytes));
  EXPECT_EQ(std::tuple(receipt.ticket, receipt.writes, receipt.complete), std::tuple(7U, 0, 0));
}

}  // namespace
}  // namespace shunter
