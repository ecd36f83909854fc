// Each node here is an Engine in this process. tests/python/server/test_server_ranks.py runs nodes as
// processes.

#include <arpa/inet.h>
#include <gmock/gmock.h>

#include <future>

#include "engine/nodes/nodes.h"
#include "engine/support/fixtures.h"

namespace shunter {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Seconds kTimeout{120};

sockaddr_in loopback(int port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

class NodesTest : public testing::Test {
 protected:
  NodesTest() {
    options.master_port = port.number;
    options.nnodes = options.data_parallel_size = 2;
    options.startup_timeout_seconds = kTimeout.count();
  }

  [[nodiscard]] EngineOptions options_of(int node) const {
    EngineOptions own = options;
    own.node_rank = node;
    return own;
  }

  static std::future<std::unique_ptr<Engine>> start(const EngineOptions& own) {
    return std::async(std::launch::async, [own] { return std::make_unique<Engine>(own); });
  }

  [[nodiscard]] std::vector<std::unique_ptr<Engine>> start_all() const {
    std::vector<std::future<std::unique_ptr<Engine>>> starting(options.nnodes);
    for (int node = 0; node < options.nnodes; ++node) starting[node] = start(options_of(node));
    std::vector<std::unique_ptr<Engine>> engines(options.nnodes);
    for (int node = 0; node < options.nnodes; ++node) engines[node] = starting[node].get();
    return engines;
  }

  ReservedPort port;
  ModelFolder folder{splittable_config()};
  EngineOptions options = folder.options("dummy");
};

TEST_F(NodesTest, NodesMatchOneRankAndShutDownWithNode0) {
  Engine alone(folder.options("dummy"));
  std::vector<Request> requests = mixed_requests(6);
  requests[1].sampling.top_logprobs = 3;
  const std::vector<Completion> expected = complete(alone, requests);
  // A DP rank may lie within a node or span several.
  for (const auto& [tensor, data, nodes] : {std::tuple{1, 4, 2}, {2, 1, 2}, {2, 3, 2}}) {
    options.tensor_parallel_size = tensor;
    options.data_parallel_size = data;
    options.nnodes = nodes;
    const auto engines = start_all();
    const std::vector<Completion> completions = complete(*engines[0], requests);
    expect_alike(completions, expected, true);
    EXPECT_EQ(completions[1].top_tokens, expected[1].top_tokens);
    EXPECT_THAT(engines[0]->load().expert_tokens[0], testing::Each(testing::Gt(0)));
    EXPECT_THAT(refusal([&] { engines[1]->submit(requests); }), HasSubstr("requests go to node 0"));
    EXPECT_FALSE(engines[1]->wait_until_closed(Seconds(0.01)));
    engines[0]->close();
    EXPECT_TRUE(engines[1]->wait_until_closed(kTimeout));
    EXPECT_THAT([&] { engines[0]->submit(requests); }, ThrowsMessage<Error>(HasSubstr("closed")));
  }
}

TEST_F(NodesTest, ANodeThatShutsDownIsNamedOnAllOthers) {
  options.nnodes = 3;
  options.data_parallel_size = 6;
  const auto engines = start_all();
  engines[2]->close();
  const auto named = ThrowsMessage<Error>(HasSubstr("node 2 (ranks 4 to 5) was shut down"));
  EXPECT_THAT([&] { engines[0]->poll(kTimeout); }, named);
  EXPECT_THAT([&] { engines[1]->wait_until_closed(kTimeout); }, named);
}

TEST_F(NodesTest, ASilentNodeTimesOutButAnIdleNodeDoesNot) {
  options.distributed_timeout_seconds = 1;
  const NodeSettings node_0 = resolve_settings(options).nodes;
  const NodeSettings node_1 = resolve_settings(options_of(1)).nodes;
  for (const bool listens : {true, false}) {
    auto joining = std::async(std::launch::async, [&] { return connect_nodes(node_1, {}, [] {}); });
    std::array<ShutdownState, 2> shutdowns;
    Nodes first(node_0, connect_nodes(node_0, {}, [] {}), shutdowns[0]);
    Nodes second(node_1, joining.get(), shutdowns[1]);
    first.listen([](const Message&) {});
    if (listens) second.listen([](const Message&) {});
    std::this_thread::sleep_for(Seconds(2.5));
    if (listens) {
      EXPECT_NO_THROW(shutdowns[0].check());
    } else {
      EXPECT_THAT([&] { shutdowns[0].check(); },
                  ThrowsMessage<Error>(HasSubstr("node 1 (rank 1) was silent for 1 s")));
    }
  }
}

TEST_F(NodesTest, AnOptionMismatchFailsBothNodes) {
  EngineOptions other = options_of(1);
  other.max_num_seqs = 5;
  auto joining = start(other);
  const std::string cause = "the nodes disagree: node 0 has max_num_seqs 12, but node 1 has max_num_seqs 5";
  EXPECT_EQ(refusal(options), cause);
  EXPECT_EQ(refusal([&] { joining.get(); }), cause);
}

TEST_F(NodesTest, QuantizationMustAgree) {
  EngineOptions other = options_of(1);
  other.quantization = "nvfp4";
  auto joining = start(other);
  EXPECT_THAT(refusal(options),
              HasSubstr("node 0 has quantization unset, but node 1 has quantization nvfp4"));
  EXPECT_THROW(joining.get(), InvalidInput);
}

TEST_F(NodesTest, AModelMismatchFailsBothNodes) {
  const auto cause_with = [&](const Members& changes, float shift) {
    const ModelFolder own;
    const ModelFolder others(small_config(changes));
    Tensors tensors = small_weights();
    own.write("model.safetensors", safetensors_bytes(tensors));
    for (auto& [name, tensor] : tensors) tensor.values[0] += shift;
    others.write("model.safetensors", safetensors_bytes(tensors));
    options.load_format = "auto";
    options.model = others.path();
    auto joining = start(options_of(1));
    options.model = own.path();
    std::string cause = refusal(options);
    EXPECT_EQ(refusal([&] { joining.get(); }), cause);
    return cause;
  };
  EXPECT_THAT(cause_with({{"rope_theta", "60000"}}, 0), HasSubstr("node 0 has a config.json with checksum"));
  EXPECT_THAT(cause_with({}, 1), HasSubstr("node 0 has weights whose sample has checksum"));
}

TEST_F(NodesTest, ANodeThatRestartsDuringTheRendezvousCanRejoin) {
  options.nnodes = options.data_parallel_size = 3;
  auto node_0 = start(options);
  EngineOptions short_timeout = options_of(1);
  short_timeout.startup_timeout_seconds = 1;
  EXPECT_THROW(Engine{short_timeout}, Error);
  auto again = start(options_of(1));
  const Engine last(options_of(2));
  EXPECT_EQ(complete(*node_0.get(), {{{1}, {.max_tokens = 2}}})[0].tokens.size(), 2);
}

TEST_F(NodesTest, ALoadFailureOnOneNodeFailsBoth) {
  EngineOptions other = options_of(1);
  other.kv_cache_memory_bytes = 1;
  auto joining = start(other);
  const auto named = testing::StartsWith("rank 1: kv_cache_memory_bytes is 1");
  EXPECT_THAT(refusal(options), named);
  EXPECT_THAT(refusal([&] { joining.get(); }), named);
}

TEST_F(NodesTest, ANodeThatNeverJoinsIsNamed) {
  options.startup_timeout_seconds = 0.3;
  EXPECT_THAT([&] { Engine{options}; },
              ThrowsMessage<Error>(HasSubstr("start-up: node 1 did not come to 127.0.0.1 port")));
  EXPECT_THAT([&] { Engine{options_of(1)}; },
              ThrowsMessage<Error>(HasSubstr("within 0.3 s: Connection refused")));
}

TEST_F(NodesTest, ABusyPortIsRefused) {
  ASSERT_EQ(listen(port.socket.number(), 1), 0);
  EXPECT_THAT(refusal(options), HasSubstr("Address already in use; set master_addr and master_port"));
}

TEST_F(NodesTest, OtherConnectionsAreIgnored) {
  auto node_0 = start(options);
  std::vector<Descriptor> outsiders;
  for (const std::string words : {"GET /health HTTP/1.1\r\n\r\n", "SH", ""}) {
    sockaddr_in address = loopback(options.master_port);
    const int outsider = outsiders.emplace_back(socket(AF_INET, SOCK_STREAM, 0)).number();
    ASSERT_TRUE(eventually(
        [&] { return connect(outsider, reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0; }));
    ASSERT_EQ(write(outsider, words.data(), words.size()), words.size());
  }
  const Engine other(options_of(1));
  EXPECT_EQ(complete(*node_0.get(), {{{1}, {.max_tokens = 2}}})[0].tokens.size(), 2);
}

}  // namespace
}  // namespace shunter
