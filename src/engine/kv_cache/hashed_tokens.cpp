#include "engine/kv_cache/hashed_tokens.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <utility>

#include "ops/batch.h"

namespace shunter {

HashedTokens::HashedTokens(std::shared_ptr<const std::vector<int32_t>> prompt, std::string salt)
    : size_(static_cast<int>(prompt->size())), prompt_(std::move(prompt)), salt_(std::move(salt)) {
  hash_full_pages();
  prompt_hashes_ = std::make_shared<const std::vector<PageHash>>(std::exchange(page_hashes_, {}));
}

HashedTokens::HashedTokens(std::vector<int32_t> prompt, std::string salt)
    : HashedTokens(std::make_shared<const std::vector<int32_t>>(std::move(prompt)), std::move(salt)) {}

void HashedTokens::unshare() {
  if (!prompt_) return;
  const size_t room = prompt_->size() + prompt_->size() / 8 + kPageTokens;
  tokens_.reserve(room);
  page_hashes_.reserve(room / kPageTokens);
  tokens_ = *std::exchange(prompt_, nullptr);
  page_hashes_ = *std::exchange(prompt_hashes_, nullptr);
}

void HashedTokens::append(int32_t token) {
  if (recent_count_ == 0) unshare();
  if (recent_count_ == std::ssize(recent_)) store_recent();
  recent_[recent_count_++] = token;
  if (++size_ % kPageTokens == 0) hash_full_pages();
}

const std::vector<int32_t>& HashedTokens::tokens() const {
  if (prompt_) return *prompt_;
  if (recent_count_ > 0) store_recent();
  return tokens_;
}

void HashedTokens::store_recent() const {
  tokens_.insert(tokens_.end(), recent_.begin(), recent_.begin() + std::exchange(recent_count_, 0));
}

void HashedTokens::hash_full_pages() {
  for (size_t page = page_hashes_.size(); page < tokens().size() / kPageTokens; ++page) {
    const PageHash seed = page == 0 ? XXH3_64bits(salt_.data(), salt_.size()) : page_hashes_.back();
    page_hashes_.push_back(
        XXH3_64bits_withSeed(&tokens()[page * kPageTokens], kPageTokens * sizeof(int32_t), seed));
  }
}

}  // namespace shunter
