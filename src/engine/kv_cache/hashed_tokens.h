#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace shunter {

/// A hash of a request's cache salt and of its tokens up to the end of one page.
using PageHash = uint64_t;

/// The start of a sequence, as the prefix cache reads it.
struct TokenView {
  std::span<const int32_t> tokens;
  std::string_view salt;
  std::span<const PageHash> page_hashes;  // There is one for each full page of `tokens`, at least.

  [[nodiscard]] int size() const { return static_cast<int>(tokens.size()); }
  [[nodiscard]] TokenView first(int count) const { return {tokens.first(count), salt, page_hashes}; }
};

/// A sequence's tokens. Each page is hashed once, when it fills, however many caches are searched for it.
/// Copies share the prompt and its hashes until they append to it.
class HashedTokens {
 public:
  /// `salt` is `Request::cache_salt`.
  explicit HashedTokens(std::shared_ptr<const std::vector<int32_t>> prompt, std::string salt = "");
  explicit HashedTokens(std::vector<int32_t> prompt, std::string salt = "");

  void append(int32_t token);

  [[nodiscard]] const std::vector<int32_t>& tokens() const { return prompt_ ? *prompt_ : tokens_; }
  [[nodiscard]] const std::string& salt() const { return salt_; }
  [[nodiscard]] const std::vector<PageHash>& page_hashes() const {
    return prompt_ ? *prompt_hashes_ : page_hashes_;
  }
  [[nodiscard]] TokenView view() const { return {tokens(), salt_, page_hashes()}; }

 private:
  void hash_full_pages();

  // The first `append` copies these two into the next two, and resets them.
  std::shared_ptr<const std::vector<int32_t>> prompt_;
  std::shared_ptr<const std::vector<PageHash>> prompt_hashes_;
  std::vector<int32_t> tokens_;
  std::vector<PageHash> page_hashes_;
  std::string salt_;
};

}  // namespace shunter
