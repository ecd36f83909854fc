// Tests which connections node 0 accepts at the master port. No model is loaded.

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
using SharedSettings = std::vector<std::string>;

constexpr Seconds kJoinTimeout{60};

Message next_message(Link& link) { return link.receive(kJoinTimeout, kMaxHandshakeMessageBytes).value(); }

std::string as_string(const Bytes& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

class Rendezvous : public testing::Test {
 protected:
  [[nodiscard]] Links join(int node, const std::string& secret,
                           const SharedSettings& settings = {"ours"}) const {
    return connect_nodes({.count = nodes,
                          .rank = node,
                          .master_addr = node == 0 ? listening_address : "127.0.0.1",
                          .master_port = port.number,
                          .cluster_secret = secret,
                          .startup_timeout = kJoinTimeout},
                         settings, [] {});
  }

  [[nodiscard]] std::future<Links> start(int node, const std::string& secret,
                                         const SharedSettings& settings = {"ours"}) const {
    return std::async(std::launch::async, [=, this] { return join(node, secret, settings); });
  }

  /// Retries until node 0 listens.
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

  /// Accepts a connection as node 0 would.
  [[nodiscard]] std::unique_ptr<Link> accept_at_port() const {
    listen(port.socket.number(), 1);
    pollfd waiting{.fd = port.socket.number(), .events = POLLIN};
    require(poll(&waiting, 1, static_cast<int>(kJoinTimeout.count() * 1e3)) == 1, "no node came");
    return std::make_unique<Link>(Descriptor(accept(port.socket.number(), nullptr, nullptr)));
  }

  /// Swaps nonces as a joining node would.
  static void challenge(Link& link) {
    link.send(MessageType::kChallenge, Bytes(32), kJoinTimeout);
    EXPECT_EQ(next_message(link).type, MessageType::kChallenge);
  }

  ReservedPort port;
  int nodes = 2;
  std::string listening_address = "127.0.0.1";
};

TEST_F(Rendezvous, ANodeOfAnotherJobIsToldAndDroppedWhateverItsSettings) {
  for (const std::string secret : {"ours", ""}) {
    testing::internal::CaptureStderr();
    auto node_0 = start(0, secret);
    for (const std::string other : {"theirs", secret.empty() ? "ours" : ""}) {
      for (const SharedSettings& settings : {SharedSettings{"ours"}, SharedSettings{"other"}}) {
        const std::string error = refusal([&] { std::ignore = join(1, other, settings); });
        EXPECT_THAT(error,
                    HasSubstr(other.empty() ? "this node has no cluster secret" : "belongs to another job"));
        EXPECT_THAT(error, HasSubstr("SHUNTER_CLUSTER_SECRET"));
      }
    }
    EXPECT_EQ(join(1, secret).size(), 1);
    EXPECT_EQ(node_0.get().size(), 1);
    const std::string log = testing::internal::GetCapturedStderr();
    EXPECT_THAT(log, HasSubstr("node 0 dropped a connection from 127.0.0.1, and goes on waiting"));
    EXPECT_EQ(std::ranges::count(log, '\n'), 1) << log;
  }
}

TEST_F(Rendezvous, ASettingsMismatchIsReportedOnlyToAuthenticatedNodes) {
  nodes = 3;
  auto node_0 = start(0, "ours");
  const auto outsider = connect_to_port();
  challenge(*outsider);
  const auto late = connect_to_port();
  Handshake handshake(*late, Handshake::Side::kJoining, "ours");
  const std::string cause = "the nodes disagree: node 0 has ours, but node 1 has other";
  EXPECT_EQ(refusal([&] { std::ignore = join(1, "ours", {"other"}); }), cause);

  while (!handshake.done()) handshake.advance(kJoinTimeout);
  late->send(MessageType::kHello, {}, kJoinTimeout);
  EXPECT_THAT(as_string(next_message(*late).body), HasSubstr(cause));
  EXPECT_EQ(refusal([&] { node_0.get(); }), cause);
  EXPECT_THAT([&] { next_message(*outsider); }, testing::ThrowsMessage<Error>(HasSubstr("closed")));
}

TEST_F(Rendezvous, AProofCannotBeReflectedOrReplayed) {
  // A node connects to an impostor, which reflects the node's proof back.
  auto joining = start(1, "the secret", {"a setting"});
  const auto false_node_0 = accept_at_port();
  const Message nonce = next_message(*false_node_0);
  false_node_0->send(MessageType::kChallenge, Bytes(32), kJoinTimeout);
  const Message proof = next_message(*false_node_0);
  false_node_0->send(MessageType::kProof, proof.body, kJoinTimeout);
  EXPECT_THAT(refusal([&] { joining.get(); }), HasSubstr("belongs to another job"));
  EXPECT_THAT(as_string(nonce.body) + as_string(proof.body),
              Not(testing::AnyOf(HasSubstr("secret"), HasSubstr("setting"))));
  EXPECT_THROW(next_message(*false_node_0), Error);

  port = ReservedPort();
  auto node_0 = start(0, "the secret");
  const auto replay = connect_to_port();
  replay->send(MessageType::kChallenge, nonce.body, kJoinTimeout);
  next_message(*replay);
  replay->send(MessageType::kProof, proof.body, kJoinTimeout);
  EXPECT_EQ(next_message(*replay).type, MessageType::kFailure);
  EXPECT_EQ(join(1, "the secret").size(), 1);
}

TEST_F(Rendezvous, ANodeThatSkipsTheHandshakeIsToldAndDropped) {
  auto node_0 = start(0, "");
  const auto old = connect_to_port();
  old->send(MessageType::kHello, pack(uint32_t{4}, int32_t{1}, uint64_t{0}), kJoinTimeout);
  EXPECT_THAT(refusal([&] { std::rethrow_exception(unpack_failure(next_message(*old).body)); }),
              HasSubstr("another version of Shunter"));
  EXPECT_EQ(join(1, "").size(), 1);
}

TEST_F(Rendezvous, SilentAndSlowConnectionsDelayNoNode) {
  auto node_0 = start(0, "ours");
  std::vector<std::unique_ptr<Link>> outsiders(300);  // This is more than node 0 keeps open.
  for (auto& outsider : outsiders) outsider = connect_to_port();
  challenge(*outsiders.back());
  const Deadline first_stranger_times_out(kHandshakeTimeout);
  EXPECT_EQ(join(1, "ours").size(), 1);
  EXPECT_FALSE(first_stranger_times_out.passed());
}

TEST_F(Rendezvous, WithoutASecretAnIpv4NodeJoinsAnIpv6SocketOfItsOwnUser) {
  if (!Descriptor(socket(AF_INET6, SOCK_STREAM, 0))) GTEST_SKIP() << "this kernel has no IPv6";
  listening_address = "::ffff:127.0.0.1";
  auto node_0 = start(0, "");
  EXPECT_EQ(peer_user(join(1, "").at(0)->socket()), geteuid());
}

TEST_F(Rendezvous, WithoutASecretAnotherUserIsRefused) {
  constexpr uid_t kOtherUser = 54321;
  Descriptor socket(::socket(AF_INET, SOCK_STREAM, 0));
  if (fchown(socket.number(), kOtherUser, -1) != 0)
    GTEST_SKIP() << "only root can give a socket to another user";
  auto node_0 = start(0, "");
  const auto link = connect_to_port(std::move(socket));
  Handshake handshake(*link, Handshake::Side::kJoining, "");
  handshake.advance(kJoinTimeout);
  EXPECT_EQ(next_message(*link).type, MessageType::kFailure);
  EXPECT_EQ(join(1, "").size(), 1);
}

}  // namespace
}  // namespace shunter
