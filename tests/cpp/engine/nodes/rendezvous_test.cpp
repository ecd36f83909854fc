// Who is let in at the master port. No model is loaded.

#include <arpa/inet.h>
#include <gmock/gmock.h>
#include <poll.h>

#include <future>

#include "engine/nodes/handshake.h"
#include "engine/nodes/rendezvous.h"
#include "engine/nodes/socket_peer.h"
#include "engine/support/fixtures.h"

namespace shunter {
namespace {

using testing::HasSubstr;
using testing::Not;
using Settings = std::vector<std::string>;

constexpr Seconds kTimeout{60};

Message next_message(Link& link) { return link.receive(kTimeout, kLargestHandshakeMessage).value(); }

std::string letters(const Bytes& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

class Rendezvous : public testing::Test {
 protected:
  [[nodiscard]] Links meet(int node, const std::string& secret, const Settings& settings = {"ours"}) const {
    return connect_nodes({.count = nodes,
                          .rank = node,
                          .master_addr = node == 0 ? listening_address : "127.0.0.1",
                          .master_port = port.number,
                          .cluster_secret = secret,
                          .startup_timeout = kTimeout},
                         settings, [] {});
  }

  [[nodiscard]] std::future<Links> start(int node, const std::string& secret,
                                         const Settings& settings = {"ours"}) const {
    return std::async(std::launch::async, [=, this] { return meet(node, secret, settings); });
  }

  /// Waits until node 0 listens.
  [[nodiscard]] std::unique_ptr<Link> connect_to_port(
      Descriptor socket = Descriptor(::socket(AF_INET, SOCK_STREAM, 0))) const {
    const sockaddr_in address{AF_INET, htons(port.number), {htonl(INADDR_LOOPBACK)}};
    require(eventually([&] {
              return connect(socket.number(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) ==
                     0;
            }),
            "nothing listens");
    return std::make_unique<Link>(std::move(socket));
  }

  /// In node 0's place.
  [[nodiscard]] std::unique_ptr<Link> accept_at_port() const {
    listen(port.socket.number(), 1);
    pollfd waiting{.fd = port.socket.number(), .events = POLLIN};
    require(poll(&waiting, 1, static_cast<int>(kTimeout.count() * 1e3)) == 1, "no node came");
    return std::make_unique<Link>(Descriptor(accept(port.socket.number(), nullptr, nullptr)));
  }

  /// Swaps nonces as a joining node would.
  static void challenge(Link& link) {
    link.send(MessageType::kChallenge, Bytes(32), kTimeout);
    EXPECT_EQ(next_message(link).type, MessageType::kChallenge);
  }

  ReservedPort port;
  int nodes = 2;
  std::string listening_address = "127.0.0.1";
};

TEST_F(Rendezvous, ANodeOfAnotherJobIsToldAndDroppedWhateverItsSettings) {
  for (const std::string secret : {"ours", ""}) {
    testing::internal::CaptureStderr();
    auto leading = start(0, secret);
    for (const std::string other : {"theirs", secret.empty() ? "ours" : ""}) {
      for (const Settings& settings : {Settings{"ours"}, Settings{"other"}}) {
        const std::string error = refusal([&] { std::ignore = meet(1, other, settings); });
        EXPECT_THAT(error,
                    HasSubstr(other.empty() ? "this node has no cluster secret" : "belongs to another job"));
        EXPECT_THAT(error, HasSubstr("SHUNTER_CLUSTER_SECRET"));
      }
    }
    EXPECT_EQ(meet(1, secret).size(), 1);
    EXPECT_EQ(leading.get().size(), 1);
    const std::string log = testing::internal::GetCapturedStderr();
    EXPECT_THAT(log, HasSubstr("node 0 dropped a connection from 127.0.0.1, and goes on waiting"));
    EXPECT_EQ(std::ranges::count(log, '\n'), 1) << log;
  }
}

TEST_F(Rendezvous, AMemberWithOtherSettingsFailsAllMembersAndTellsNoStranger) {
  nodes = 3;
  auto leading = start(0, "ours");
  const auto stranger = connect_to_port();
  challenge(*stranger);
  const auto late = connect_to_port();
  Handshake handshake(*late, Handshake::Side::kJoining, "ours");
  const std::string cause = "the nodes disagree: node 0 has ours, but node 1 has other";
  EXPECT_EQ(refusal([&] { std::ignore = meet(1, "ours", {"other"}); }), cause);

  while (!handshake.done()) handshake.advance(kTimeout);
  late->send(MessageType::kHello, {}, kTimeout);
  EXPECT_THAT(letters(next_message(*late).body), HasSubstr(cause));
  EXPECT_EQ(refusal([&] { leading.get(); }), cause);
  EXPECT_THAT([&] { next_message(*stranger); }, testing::ThrowsMessage<Error>(HasSubstr("closed")));
}

TEST_F(Rendezvous, AProofServesOnlyOnceAndOnlyItsOwnSide) {
  // A node meets something that is not its node 0, which sends its proof back.
  auto joining = start(1, "the secret", {"a setting"});
  const auto false_node_0 = accept_at_port();
  const Message nonce = next_message(*false_node_0);
  false_node_0->send(MessageType::kChallenge, Bytes(32), kTimeout);
  const Message proof = next_message(*false_node_0);
  false_node_0->send(MessageType::kProof, proof.body, kTimeout);
  EXPECT_THAT(refusal([&] { joining.get(); }), HasSubstr("belongs to another job"));
  EXPECT_THAT(letters(nonce.body) + letters(proof.body),
              Not(testing::AnyOf(HasSubstr("secret"), HasSubstr("setting"))));
  EXPECT_THROW(next_message(*false_node_0), Error);

  port = ReservedPort();
  auto leading = start(0, "the secret");
  const auto replay = connect_to_port();
  replay->send(MessageType::kChallenge, nonce.body, kTimeout);
  next_message(*replay);
  replay->send(MessageType::kProof, proof.body, kTimeout);
  EXPECT_EQ(next_message(*replay).type, MessageType::kFailure);
  EXPECT_EQ(meet(1, "the secret").size(), 1);
}

TEST_F(Rendezvous, ANodeThatKnowsNoHandshakeIsToldAndDropped) {
  auto leading = start(0, "");
  const auto old = connect_to_port();
  old->send(MessageType::kHello, pack(uint32_t{4}, int32_t{1}, uint64_t{0}), kTimeout);
  EXPECT_THAT(refusal([&] { std::rethrow_exception(unpack_failure(next_message(*old).body)); }),
              HasSubstr("another version of Shunter"));
  EXPECT_EQ(meet(1, "").size(), 1);
}

TEST_F(Rendezvous, SilentAndSlowStrangersHoldUpNoOne) {
  auto leading = start(0, "ours");
  std::vector<std::unique_ptr<Link>> strangers(300);  // More than node 0 keeps open.
  for (auto& stranger : strangers) stranger = connect_to_port();
  challenge(*strangers.back());
  const Deadline first_stranger_times_out(kHandshakeTimeout);
  EXPECT_EQ(meet(1, "ours").size(), 1);
  EXPECT_FALSE(first_stranger_times_out.passed());
}

TEST_F(Rendezvous, WithoutASecretAnIpv4NodeMeetsAnIpv6SocketOfItsOwnUser) {
  if (!Descriptor(socket(AF_INET6, SOCK_STREAM, 0))) GTEST_SKIP() << "this kernel has no IPv6";
  listening_address = "::ffff:127.0.0.1";
  auto leading = start(0, "");
  EXPECT_EQ(peer_user(meet(1, "").at(0)->socket()), geteuid());
}

TEST_F(Rendezvous, WithoutASecretAnotherUserIsAStranger) {
  constexpr uid_t kOtherUser = 54321;
  Descriptor socket(::socket(AF_INET, SOCK_STREAM, 0));
  if (fchown(socket.number(), kOtherUser, -1) != 0)
    GTEST_SKIP() << "only root can give a socket to another user";
  auto leading = start(0, "");
  const auto link = connect_to_port(std::move(socket));
  Handshake handshake(*link, Handshake::Side::kJoining, "");
  handshake.advance(kTimeout);
  EXPECT_EQ(next_message(*link).type, MessageType::kFailure);
  EXPECT_EQ(meet(1, "").size(), 1);
}

}  // namespace
}  // namespace shunter
