#include "engine/kv_cache/hashed_tokens.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <utility>

#include "ops/batch.h"

namespace shunter {

HashedTokens::HashedTokens(std::vector<int32_t> tokens, std::string salt)
    : tokens_(std::move(tokens)), salt_(std::move(salt)) {
  hash_full_pages();
}

void HashedTokens::append(int32_t token) {
  tokens_.push_back(token);
  hash_full_pages();
}

void HashedTokens::hash_full_pages() {
  for (size_t page = page_hashes_.size(); page < tokens_.size() / kPageTokens; ++page) {
    const PageHash seed = page == 0 ? XXH3_64bits(salt_.data(), salt_.size()) : page_hashes_.back();
    page_hashes_.push_back(
        XXH3_64bits_withSeed(&tokens_[page * kPageTokens], kPageTokens * sizeof(int32_t), seed));
  }
}

}  // namespace shunter
