#include <gmock/gmock.h>
#include <poll.h>

#include <array>

#include "engine/front_link/engine_client.h"
#include "engine/front_link/engine_server.h"
#include "engine/kv_transfer/fake_router.h"

namespace shunter::front_link {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Seconds kGenerousWait{120};

Request seeded_request(int seed, int max_tokens) {
  return {.prompt = random_prompt(5 + seed % 7, seed), .sampling = {.max_tokens = max_tokens, .seed = seed}};
}

/// Fails if an output of any other request comes.
std::vector<int32_t> tokens_of(EngineClient& client, RequestId request) {
  std::vector<int32_t> tokens;
  while (true) {
    const std::vector<Output> outputs = client.poll(kGenerousWait);
    require(!outputs.empty(), "no output came");
    for (const Output& output : outputs) {
      EXPECT_EQ(output.request, request);
      tokens.push_back(output.token);
      if (output.finish != FinishReason::kNone) return tokens;
    }
  }
}

bool is_readable(int descriptor, int milliseconds) {
  pollfd watched{.fd = descriptor, .events = POLLIN};
  return poll(&watched, 1, milliseconds) == 1;
}

class FrontLinkTest : public testing::Test {
 protected:
  [[nodiscard]] std::vector<int32_t> reference(const Request& request) const {
    Engine direct(options);
    return complete(direct, {request}).front().tokens;
  }

  /// Runs one request of `other` to its end, and returns the tokens that others got in its last steps.
  int64_t tokens_made_beside(EngineClient& other) {
    tokens_of(other, other.submit({seeded_request(9, 10)}).front());
    const int64_t before = engine.stats().generation_tokens;
    tokens_of(other, other.submit({seeded_request(9, 10)}).front());
    return engine.stats().generation_tokens - before - 10;
  }

  ModelFolder folder{small_config({{"max_position_embeddings", "8192"}, {"num_hidden_layers", "1"}})};
  EngineOptions options = folder.options("dummy");
  Engine engine{options};
};

TEST_F(FrontLinkTest, EachClientGetsTheTokensOfItsOwnRequests) {
  std::vector<Request> requests(30);
  for (int seed = 0; seed < 30; ++seed) requests[seed] = seeded_request(seed, 1 + seed % 3);
  const std::vector<Completion> expected = complete(engine, requests);
  EngineServer server(engine);
  const auto run = [&] {
    EngineClient client(server.connect());
    for (size_t index = 0; index < requests.size(); ++index) {
      EXPECT_EQ(tokens_of(client, client.submit({requests[index]}).front()), expected[index].tokens);
    }
    EXPECT_FALSE(is_readable(client.ready_descriptor(), 0));
  };
  const std::array clients{std::jthread(run), std::jthread(run), std::jthread(run)};
}

TEST_F(FrontLinkTest, ErrorsKeepTheirKindAndLimitsSpanTheClients) {
  options.max_num_seqs = 1;
  options.max_waiting_requests = 2;
  Engine narrow(options);
  EngineServer server(narrow);
  EngineClient one(server.connect());
  EngineClient other(server.connect());
  EXPECT_THAT([&] { one.submit({Request()}); }, ThrowsMessage<InvalidInput>(HasSubstr("prompt is empty")));
  EXPECT_THROW(one.guide(0, {}), InvalidInput);
  EXPECT_THROW(one.fill({}), InvalidInput);
  one.submit({seeded_request(1, 8000)});
  ASSERT_TRUE(eventually([&] { return other.stats().running == 1; }));
  one.submit({seeded_request(2, 1), seeded_request(3, 1)});
  EXPECT_THROW(other.submit({seeded_request(4, 1)}), Overloaded);
  EXPECT_EQ(other.info().vocab_size, narrow.info().vocab_size);
}

TEST_F(FrontLinkTest, AMaskReachesItsRequest) {
  EngineServer server(engine);
  EngineClient client(server.connect());
  const auto only = [&](int token) {
    TokenMasks mask((client.info().vocab_size + 31) / 32);
    mask[token / 32] = 1U << token % 32;
    return mask;
  };
  Request request = seeded_request(1, 2);
  request.mask = only(40);
  const RequestId id = client.submit({request}).front();
  ASSERT_TRUE(is_readable(client.ready_descriptor(), 120'000));
  EXPECT_EQ(client.poll(Seconds(0)).at(0).token, 40);
  client.guide(id, only(77));
  EXPECT_THAT(tokens_of(client, id), testing::ElementsAre(77));
}

TEST_F(FrontLinkTest, AClientThatGoesHasItsRequestsCancelled) {
  EngineServer server(engine);
  EngineClient staying(server.connect());
  {
    EngineClient going(server.connect());
    going.pause(going.submit({seeded_request(1, 8000), seeded_request(2, 8000)}).front());
    ASSERT_FALSE(going.poll(kGenerousWait).empty());
  }
  EXPECT_TRUE(becomes_idle(engine));
  EXPECT_LT(engine.stats().generation_tokens, 8000);
  EXPECT_EQ(tokens_of(staying, staying.submit({seeded_request(3, 4)}).front()),
            reference(seeded_request(3, 4)));
}

TEST_F(FrontLinkTest, AClientThatDoesNotPollIsPausedAndLosesNothing) {
  EngineServer server(engine, 1000);
  EngineClient slow(server.connect());
  EngineClient other(server.connect());
  // A socket holds a few hundred short messages.
  const std::vector<RequestId> ids = slow.submit({seeded_request(1, 8000), seeded_request(2, 8000)});
  ASSERT_TRUE(eventually([&] { return tokens_made_beside(other) == 0; }));
  const int64_t made = engine.stats().generation_tokens;
  ASSERT_LT(made, 8000);

  // Once the client has caught up, only the request that it has not paused itself goes on.
  slow.pause(ids[1]);
  slow.stats();
  std::map<RequestId, std::vector<int32_t>> tokens;
  while (tokens[ids[0]].size() < tokens[ids[1]].size() + 20) {
    const std::vector<Output> outputs = slow.poll(kGenerousWait);
    ASSERT_FALSE(outputs.empty());
    for (const Output& output : outputs) tokens[output.request].push_back(output.token);
  }
  slow.cancel(ids[0]);
  EXPECT_EQ(tokens[ids[0]], reference(seeded_request(1, static_cast<int>(tokens[ids[0]].size()))));
  EXPECT_TRUE(eventually([&] { return tokens_made_beside(other) == 0; }));
  slow.unpause(ids[1]);
  EXPECT_TRUE(eventually([&] { return !slow.poll(Seconds(0)).empty() && tokens_made_beside(other) > 0; }));
}

TEST_F(FrontLinkTest, TheEnginesEndReachesEveryClient) {
  EngineServer server(engine);
  EngineClient early(server.connect());
  engine.close();
  const auto closed = ThrowsMessage<Error>(HasSubstr("the engine is closed"));
  EXPECT_THAT([&] { early.poll(kGenerousWait); }, closed);
  EXPECT_TRUE(is_readable(early.ready_descriptor(), 0));
  EngineClient late(server.connect());
  EXPECT_THAT([&] { late.poll_handoffs(kGenerousWait); }, closed);
  EXPECT_THAT([&] { late.submit({seeded_request(1, 1)}); }, closed);
}

TEST_F(FrontLinkTest, AClientNoticesThatTheServerHasGone) {
  std::optional<EngineServer> server(std::in_place, engine);
  EngineClient client(server->connect());
  EXPECT_FALSE(client.wait_until_closed(Seconds(0)));
  server.reset();
  EXPECT_TRUE(client.wait_until_closed(kGenerousWait));
  EXPECT_THROW(client.poll(kGenerousWait), Error);
  EXPECT_THROW(client.stats(), Error);
}

TEST_F(FrontLinkTest, HandoffsCrossForBothRoles) {
  Engine prefiller(with_role(options, EngineRole::kPrefill));
  Engine decoder(with_role(options, EngineRole::kDecode));
  EngineServer prefill_server(prefiller);
  EngineServer decode_server(decoder);
  EngineClient filling(prefill_server.connect());
  EngineClient owner(decode_server.connect());
  EngineClient other(decode_server.connect());
  const Request request{.prompt = random_prompt(150, 1), .sampling = {.max_tokens = 5, .seed = 1}};
  const RequestId id = owner.submit({request}).front();
  ASSERT_TRUE(is_readable(owner.ready_descriptor(), 120'000));
  EXPECT_EQ(owner.poll_handoffs(kGenerousWait).at(0).request, id);
  other.reorder(id);
  const AcceptedOrder accepted = filling.fill(owner.poll_handoffs(kGenerousWait).at(0).order);
  const HandoffEvent sent = filling.poll_handoffs(kGenerousWait).at(0);
  EXPECT_EQ(sent.request, accepted.request);
  EXPECT_EQ(sent.kind, HandoffEvent::Kind::kSent);
  EXPECT_EQ(tokens_of(owner, id), reference(request));
  EXPECT_FALSE(is_readable(other.ready_descriptor(), 0));
}

}  // namespace
}  // namespace shunter::front_link
