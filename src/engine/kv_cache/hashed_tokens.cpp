#include "engine/kv_cache/hashed_tokens.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <utility>

#include "ops/batch.h"

namespace shunter {

HashedTokens::HashedTokens(std::shared_ptr<const std::vector<int32_t>> prompt, std::string salt)
    : prompt_(std::move(prompt)), salt_(std::move(salt)) {
  hash_full_pages();
  prompt_hashes_ = std::make_shared<const std::vector<PageHash>>(std::exchange(page_hashes_, {}));
}

HashedTokens::HashedTokens(std::vector<int32_t> prompt, std::string salt)
    : HashedTokens(std::make_shared<const std::vector<int32_t>>(std::move(prompt)), std::move(salt)) {}

void HashedTokens::append(int32_t token) {
  if (prompt_) {
    tokens_.reserve(prompt_->size() + prompt_->size() / 8 + kPageTokens);
    tokens_ = *std::exchange(prompt_, nullptr);
    page_hashes_ = *std::exchange(prompt_hashes_, nullptr);
  }
  tokens_.push_back(token);
  hash_full_pages();
}

void HashedTokens::hash_full_pages() {
  for (size_t page = page_hashes_.size(); page < tokens().size() / kPageTokens; ++page) {
    const PageHash seed = page == 0 ? XXH3_64bits(salt_.data(), salt_.size()) : page_hashes_.back();
    page_hashes_.push_back(
        XXH3_64bits_withSeed(&tokens()[page * kPageTokens], kPageTokens * sizeof(int32_t), seed));
  }
}

}  // namespace shunter
