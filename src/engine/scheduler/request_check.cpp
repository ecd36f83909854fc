#include "engine/scheduler/request_check.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <random>
#include <utility>

#include "base/check.h"
#include "engine/common/capacity.h"
#include "engine/scheduler/request_bans.h"

namespace shunter {
namespace {

/// A lower temperature counts as 0: dividing by it could overflow, and the best token would be drawn anyway.
constexpr float kMinTemperature = 1e-5F;
constexpr size_t kMaxSaltBytes = 1024;

template <typename Number>
void check_range(const char* name, Number value, Number least, Number most) {
  require<InvalidInput>(value >= least && value <= most, name, " is ", value, ", but must be from ", least,
                        " to ", most);
}

void check_token(const char* owner, int32_t token, int vocabulary) {
  require<InvalidInput>(token >= 0 && token < vocabulary, owner, " has token id ", token,
                        ", but the model's ids run from 0 to ", vocabulary - 1);
}

void check_count(const char* name, size_t count, size_t most) {
  require<InvalidInput>(count <= most, name, " has ", count, " entries, but the limit is ", most);
}

void check_lengths(int64_t prompt, std::optional<int> max_tokens, int max_model_len) {
  require<InvalidInput>(prompt > 0, "the prompt is empty, but needs at least one token");
  require<InvalidInput>(prompt < max_model_len, "the prompt has ", prompt,
                        " tokens, but the maximum context length is ", max_model_len, ", output included");
  if (!max_tokens) return;
  require<InvalidInput>(*max_tokens > 0, "max_tokens is ", *max_tokens, ", but must be at least 1");
  require<InvalidInput>(prompt + *max_tokens <= max_model_len, "the prompt's ", prompt,
                        " tokens and max_tokens of ", *max_tokens, " come to ", prompt + *max_tokens,
                        ", but the maximum context length is ", max_model_len);
}

void check_sampling(const SamplingParams& params, int vocabulary) {
  require<InvalidInput>(params.temperature >= 0 && std::isfinite(params.temperature), "temperature is ",
                        params.temperature, ", but must be finite and at least 0");
  require<InvalidInput>(params.top_k >= -1, "top_k is ", params.top_k,
                        ", but must be positive, or 0 or -1 for all");
  require<InvalidInput>(params.top_p > 0 && params.top_p <= 1, "top_p is ", params.top_p,
                        ", but must be above 0 and at most 1");
  require<InvalidInput>(params.repetition_penalty > 0 && std::isfinite(params.repetition_penalty),
                        "repetition_penalty is ", params.repetition_penalty,
                        ", but must be finite and above 0");
  check_range("min_p", params.min_p, 0.0F, 1.0F);
  check_range("frequency_penalty", params.frequency_penalty, -2.0F, 2.0F);
  check_range("presence_penalty", params.presence_penalty, -2.0F, 2.0F);
  check_range("the number of top logprobs", params.top_logprobs, 0, kMaxTopLogprobs);

  check_count("logit_bias", params.logit_bias.size(), kMaxLogitBiases);
  for (const auto& [token, bias] : params.logit_bias) {
    check_token("logit_bias", token, vocabulary);
    check_range("a value of logit_bias", bias, -100.0F, 100.0F);
  }
  check_count("stop_token_ids", params.stop_token_ids.size(), kMaxStopTokens);
  for (const int32_t token : params.stop_token_ids) check_token("stop_token_ids", token, vocabulary);
}

void check_bans(const SamplingParams& params, int max_tokens, int vocabulary) {
  check_range("min_tokens", params.min_tokens, 0, max_tokens);
  check_count("ignored_eos_ids", params.ignored_eos_ids.size(),
              kMaxStopTokens - params.stop_token_ids.size());
  for (const int32_t token : params.ignored_eos_ids) check_token("ignored_eos_ids", token, vocabulary);
  check_count("allowed_token_ids", params.allowed_token_ids.size(), kMaxAllowedTokens);
  for (const int32_t token : params.allowed_token_ids) check_token("allowed_token_ids", token, vocabulary);
  size_t word_tokens = 0;
  for (const std::vector<int32_t>& word : params.bad_words) {
    require<InvalidInput>(!word.empty(), "a word of bad_words has no tokens");
    for (const int32_t token : word) check_token("bad_words", token, vocabulary);
    word_tokens += word.size();
  }
  check_range("the number of tokens in bad_words", word_tokens, size_t{0}, size_t{kMaxBadWordTokens});
  if (const auto& budget = params.thinking_budget) {
    check_range("thinking_budget.tokens", budget->tokens, 0, max_tokens);
    check_token("thinking_budget", budget->end_token, vocabulary);
    check_token("thinking_budget", budget->start_token.value_or(0), vocabulary);
  }
}

uint64_t fresh_seed() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

SamplingRow sampling_row(const SamplingParams& params, int prompt_length, int vocabulary) {
  return {.seed = params.seed ? *params.seed : fresh_seed(),
          .prompt_length = prompt_length,
          .temperature = params.temperature < kMinTemperature ? 0 : params.temperature,
          .top_k = params.top_k < vocabulary ? std::max(params.top_k, 0) : 0,
          .top_p = params.top_p,
          .min_p = params.min_p,
          .repetition_penalty = params.repetition_penalty,
          .frequency_penalty = params.frequency_penalty,
          .presence_penalty = params.presence_penalty,
          .top_logprobs = params.top_logprobs};
}

}  // namespace

void check_masks(std::span<const uint32_t> masks, int vocabulary, int most) {
  const size_t words = ceil_div(vocabulary, 32);
  require<InvalidInput>(!masks.empty() && masks.size() % words == 0 && masks.size() <= most * words,
                        "the masks have ", masks.size(), " words, but must be from 1 to ", most, " masks of ",
                        words);
  for (; !masks.empty(); masks = masks.subspan(words)) {
    const auto word = std::ranges::find_if(masks.first(words), std::identity());
    const auto index = static_cast<size_t>(word - masks.begin());
    require<InvalidInput>(
        index < words && static_cast<int>(index) * 32 + std::countr_zero(*word) < vocabulary,
        "a mask allows no token");
  }
}

namespace {

/// `prompt` stands for the request's prompt and salt.
Sequence check_request(Request request, HashedTokens prompt, const EngineInfo& engine) {
  SamplingParams& params = request.sampling;
  check_lengths(std::ssize(prompt.tokens()), params.max_tokens, engine.max_model_len);
  check_sampling(params, engine.vocab_size);
  require<InvalidInput>(!request.prompt_logits || engine.max_prompt_logits > 0,
                        "the request asks for prompt logits, but the engine's max_prompt_logits is 0");
  require<InvalidInput>(!request.prompt_logits || !request.prompt_logprobs,
                        "a request may ask for prompt logits or prompt logprobs, but not for both");
  require<InvalidInput>(request.cache_salt.size() <= kMaxSaltBytes, "cache_salt has ",
                        request.cache_salt.size(), " bytes, but the limit is ", kMaxSaltBytes);
  if (!request.mask.empty()) check_masks(request.mask, engine.vocab_size, 1);

  const auto prompt_length = static_cast<int>(prompt.tokens().size());
  Sequence sequence(std::move(prompt));
  sequence.max_length = params.max_tokens ? prompt_length + *params.max_tokens : engine.max_model_len;
  require<InvalidInput>(prompt_length + std::ssize(request.output_tokens) < sequence.max_length,
                        "output_tokens has ", request.output_tokens.size(),
                        " tokens, but the request ends after ", sequence.max_length - prompt_length);
  for (const int32_t token : request.output_tokens) {
    check_token("output_tokens", token, engine.vocab_size);
    sequence.text.append(token);
  }
  sequence.priority = request.priority;
  sequence.max_local_prefill_tokens = request.max_local_prefill_tokens;
  sequence.sampling = sampling_row(params, prompt_length, engine.vocab_size);
  for (const auto& [token, bias] : params.logit_bias) sequence.biases.push_back({token, bias});
  check_bans(params, sequence.max_length - prompt_length, engine.vocab_size);
  append_bans(params, prompt_length, engine.vocab_size, sequence.biases);
  sequence.sampling.bias_count = static_cast<int32_t>(sequence.biases.size());
  sequence.stop_tokens = std::move(params.stop_token_ids);
  if (request.prompt_logits || request.prompt_logprobs) sequence.logits_end = prompt_length - 1;
  sequence.scores_prompt = request.prompt_logprobs;
  sequence.guided = !request.mask.empty();
  if (sequence.guided) sequence.masks = std::make_shared<const TokenMasks>(std::move(request.mask));
  return sequence;
}

}  // namespace

std::vector<Sequence> check_requests(std::vector<Request> requests, const EngineInfo& engine) {
  std::map<std::pair<SharedPrompt, std::string>, HashedTokens> prompts;
  std::map<const std::vector<int32_t>*, int> holders;
  std::vector<Sequence> sequences;
  sequences.reserve(requests.size());
  for (Request& request : requests) {
    if (!request.shared_prompt)
      request.shared_prompt = std::make_shared<const std::vector<int32_t>>(std::move(request.prompt));
    const auto [prompt, is_new] = prompts.try_emplace({request.shared_prompt, request.cache_salt},
                                                      request.shared_prompt, request.cache_salt);
    if (is_new) {
      for (const int32_t token : *request.shared_prompt) check_token("the prompt", token, engine.vocab_size);
    }
    sequences.push_back(check_request(std::move(request), prompt->second, engine));
    ++holders[&sequences.back().text.tokens()];
  }
  // A prompt that is not shared gains nothing by waiting for the engine loop to copy it.
  for (Sequence& sequence : sequences) {
    if (holders[&sequence.text.tokens()] == 1) sequence.text.unshare();
  }
  return sequences;
}

}  // namespace shunter
