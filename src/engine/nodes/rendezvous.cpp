#include "engine/nodes/rendezvous.h"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <thread>

#include "engine/nodes/acceptor.h"

namespace shunter {
namespace {

constexpr uint32_t kProtocolVersion = 7;
constexpr Seconds kPollInterval{0.05};
constexpr Seconds kHandshakePollInterval{0.01};
constexpr Seconds kRetryInterval{0.2};
constexpr Seconds kResolveTimeout{120};

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

std::string master_endpoint(const NodeSettings& settings) {
  return text(settings.master_addr, " port ", settings.master_port);
}

Addresses resolve(const std::string& host, int port) {
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), text(port).c_str(), &wanted, &found);
  require(status == 0, gai_strerror(status));
  return {found, freeaddrinfo};
}

/// Resolves the addresses that node 0 listens on. It retries because a Kubernetes pod's DNS name can take a
/// while to appear.
Addresses own_addresses(const NodeSettings& settings, Seconds timeout, const std::function<void()>& tick) {
  for (const Deadline deadline(timeout);; std::this_thread::sleep_for(kRetryInterval)) {
    tick();
    try {
      Addresses found = resolve(settings.master_addr, settings.master_port);
      // Debian maps a host's own name to 127.0.1.1, which other hosts cannot reach.
      constexpr uint32_t kHostnameAlias = 0x7F000101;
      const bool is_loopback_alias =
          found->ai_family == AF_INET && settings.master_addr != "127.0.1.1" &&
          reinterpret_cast<const sockaddr_in*>(found->ai_addr)->sin_addr.s_addr == htonl(kHostnameAlias);
      return is_loopback_alias ? resolve("0.0.0.0", settings.master_port) : std::move(found);
    } catch (const Error& error) {
      require<InvalidInput>(!deadline.passed(), "master_addr ", settings.master_addr,
                            " cannot be resolved: ", error.what());
    }
  }
}

Descriptor open_socket(const addrinfo& address) {
  return Descriptor(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

/// Listens on the first of `addresses` that belongs to this host.
Descriptor listen_at(const Addresses& addresses, const NodeSettings& settings) try {
  for (const addrinfo* address = addresses.get();; address = address->ai_next) {
    Descriptor listener = open_socket(*address);
    const int on = 1;
    setsockopt(listener.number(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    if (bind(listener.number(), address->ai_addr, address->ai_addrlen) == 0 &&
        listen(listener.number(), SOMAXCONN) == 0)
      return listener;
    const int cause = errno;
    require(cause != EADDRINUSE && address->ai_next != nullptr, std::generic_category().message(cause));
  }
} catch (const Error& error) {
  throw InvalidInput(text("node 0 cannot listen for the other nodes on ", master_endpoint(settings), ": ",
                          error.what(), "; set master_addr and master_port on all nodes"));
}

Descriptor connect_to(const NodeSettings& settings) {
  const Addresses addresses = resolve(settings.master_addr, settings.master_port);
  for (const addrinfo* address = addresses.get();; address = address->ai_next) {
    Descriptor socket = open_socket(*address);
    int cause = connect(socket.number(), address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
    if (cause == EINPROGRESS) {
      pollfd watched{.fd = socket.number(), .events = POLLOUT};
      socklen_t size = sizeof(cause);
      cause = ETIMEDOUT;
      if (poll(&watched, 1, static_cast<int>(kHandshakeTimeout.count() * 1e3)) > 0)
        getsockopt(socket.number(), SOL_SOCKET, SO_ERROR, &cause, &size);
    }
    if (cause == 0) return socket;
    require(address->ai_next != nullptr, std::generic_category().message(cause));
  }
}

Bytes hello(int32_t node, const std::vector<std::string>& shared) {
  Writer fields;
  fields(kProtocolVersion, node);
  fields.each(shared, [&](const std::string& setting) { fields(setting); });
  return fields.take();
}

/// Returns the sender's node rank. Throws InvalidInput if its version, settings or rank conflict with the
/// job's.
int check_hello(ByteView body, const NodeSettings& settings, const std::vector<std::string>& shared,
                const Links& links) {
  Reader fields(body);
  uint32_t version = 0;
  int32_t node = 0;
  fields(version, node);
  require<InvalidInput>(version == kProtocolVersion, "node ", node,
                        " runs another version of Shunter than node 0");
  std::vector<std::string> theirs;
  fields.each(theirs, [&](std::string& setting) { fields(setting); });
  theirs.resize(shared.size());
  for (size_t i = 0; i < shared.size(); ++i) {
    require<InvalidInput>(theirs[i] == shared[i], "the nodes disagree: node 0 has ", shared[i], ", but node ",
                          node, " has ", theirs[i]);
  }
  require<InvalidInput>(node > 0 && node < settings.count && !links.contains(node),
                        "two nodes have node_rank ", node);
  return node;
}

/// A node sends nothing between its kHello and node 0's answer, so anything readable means that it has gone.
/// Dropping its link lets it rejoin after a restart.
bool has_disconnected(Link& link) try {
  return link.receive(Seconds(0), kMaxHandshakeMessageBytes).has_value();
} catch (const Error&) {
  return true;
}

std::string missing_nodes(const NodeSettings& settings, const Links& links) {
  std::string missing;
  for (int node = 1; node < settings.count; ++node) {
    if (!links.contains(node)) missing += text(missing.empty() ? "" : ", ", "node ", node);
  }
  return missing;
}

/// Sends `failure` to the nodes that are still connecting. It may quote the settings, so each node must
/// finish its handshake first.
void notify_late_nodes(Acceptor& acceptor, ByteView failure) {
  for (const Deadline deadline(Seconds(1)); !deadline.passed();
       std::this_thread::sleep_for(kHandshakePollInterval)) {
    while (const std::optional<Acceptor::JoinedNode> late = acceptor.poll())
      send_best_effort(*late->link, MessageType::kFailure, failure);
    if (acceptor.empty()) return;
  }
}

Links gather_nodes(const NodeSettings& settings, const std::vector<std::string>& shared,
                   const std::function<void()>& tick) {
  const Deadline deadline{settings.startup_timeout};
  Acceptor acceptor(
      listen_at(own_addresses(settings, std::min(deadline.budget(), kResolveTimeout), tick), settings),
      settings.cluster_secret);
  Links links;
  std::optional<Acceptor::JoinedNode> joined;
  try {
    while (std::ssize(links) < settings.count - 1) {
      require(!deadline.passed(), "start-up: ", missing_nodes(settings, links), " did not come to ",
              master_endpoint(settings), " within ", deadline.budget().count(), " s");
      tick();
      std::this_thread::sleep_for(acceptor.empty() ? kPollInterval : kHandshakePollInterval);
      std::erase_if(links, [](const auto& entry) { return has_disconnected(*entry.second); });
      while ((joined = acceptor.poll())) {
        const int node = check_hello(joined->hello, settings, shared, links);
        links[node] = std::move(joined->link);
      }
    }
  } catch (const std::exception& error) {
    const Bytes failure = pack_failure(error);
    for (const auto& [node, link] : links) send_best_effort(*link, MessageType::kFailure, failure);
    if (joined) send_best_effort(*joined->link, MessageType::kFailure, failure);
    notify_late_nodes(acceptor, failure);
    throw;
  }
  for (const auto& [node, link] : links) send_best_effort(*link, MessageType::kHeartbeat, {});
  return links;
}

/// One connection of a joining node to node 0.
struct Attempt {
  explicit Attempt(const NodeSettings& settings)
      : link(std::make_unique<Link>(connect_to(settings))),
        handshake(*link, Handshake::Side::kJoining, settings.cluster_secret) {}

  /// Returns node 0's answer to `hello` once it has arrived. `hello` is sent only after the handshake.
  std::optional<Message> advance(ByteView hello) {
    if (handshake.done()) return link->receive(kPollInterval, kMaxHandshakeMessageBytes);
    handshake.advance(kPollInterval);
    if (handshake.done()) link->send(MessageType::kHello, hello, kHandshakeTimeout);
    return std::nullopt;
  }

  std::unique_ptr<Link> link;
  Handshake handshake;
};

/// Retries until the start-up timeout, because node 0 may not be up yet, and on Kubernetes its name may not
/// resolve yet.
Links join_node_0(const NodeSettings& settings, const std::vector<std::string>& shared,
                  const std::function<void()>& tick) {
  const Bytes own_hello = hello(settings.rank, shared);
  std::unique_ptr<Attempt> attempt;
  std::optional<Message> answer;
  std::string last_error;
  for (const Deadline deadline(settings.startup_timeout); !answer;) {
    require(!deadline.passed(), "start-up: node 0 at ", master_endpoint(settings),
            " did not let this node in within ", deadline.budget().count(), " s: ", last_error);
    tick();
    try {
      if (!attempt) attempt = std::make_unique<Attempt>(settings);
      answer = attempt->advance(own_hello);
      last_error = attempt->handshake.done() ? "it may be waiting for other nodes" : "it did not answer";
    } catch (const AuthenticationError& error) {
      throw InvalidInput(text("node 0 at ", master_endpoint(settings), ' ', error.what(),
                              ": check master_addr and master_port, and give all nodes of the job the same "
                              "--cluster-secret or SHUNTER_CLUSTER_SECRET"));
    } catch (const Error& error) {
      last_error = error.what();
      attempt.reset();
      std::this_thread::sleep_for(kRetryInterval);
    }
  }
  if (answer->type == MessageType::kFailure) std::rethrow_exception(unpack_failure(answer->body));
  Links links;
  links[0] = std::move(attempt->link);
  return links;
}

}  // namespace

Links connect_nodes(const NodeSettings& settings, const std::vector<std::string>& shared,
                    const std::function<void()>& tick) {
  if (settings.count == 1) return {};
  return settings.rank == 0 ? gather_nodes(settings, shared, tick) : join_node_0(settings, shared, tick);
}

Bytes pack_failure(const std::exception& cause) {
  // An exception from the caller's own callback would mean nothing on another node.
  const bool ours = dynamic_cast<const Error*>(&cause) != nullptr;
  return pack(dynamic_cast<const InvalidInput*>(&cause) != nullptr,
              std::string(ours ? cause.what() : "another node was interrupted"));
}

std::exception_ptr unpack_failure(ByteView body) {
  bool bad_input = false;
  std::string cause;
  unpack(body, bad_input, cause);
  return bad_input ? std::make_exception_ptr(InvalidInput(cause)) : std::make_exception_ptr(Error(cause));
}

}  // namespace shunter
