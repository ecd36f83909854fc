#include "checkpoint/module_schemes.h"

#include <fnmatch.h>

#include <regex>

#include "base/log.h"

namespace shunter {
namespace {

constexpr std::string_view kRegexPrefix = "re:";
constexpr size_t kLongestRegex = 1024;  // The parser recurses, so a longer one could overflow the stack.

/// Tools disagree on where a multimodal model keeps its language model, so those parts of a name are dropped.
std::string without_wrappers(std::string name) {
  while (name.starts_with("model.") || name.starts_with("language_model.")) name.erase(0, name.find('.') + 1);
  return name;
}

std::optional<std::regex> compile_pattern(const std::string& pattern) {
  if (pattern.size() > kLongestRegex) return std::nullopt;
  try {
    // The second flag rules out backtracking, which can take exponential time.
    return std::regex(pattern, std::regex::ECMAScript | std::regex_constants::__polynomial);
  } catch (const std::regex_error&) {
    return std::nullopt;
  }
}

}  // namespace

ModuleSchemes::ModuleSchemes(const std::vector<ModulePattern>& patterns) {
  for (const auto& [pattern, scheme] : patterns) {
    const size_t index = schemes_.size();
    schemes_.push_back(scheme);
    if (pattern.starts_with(kRegexPrefix)) {
      std::optional<std::regex> regex = compile_pattern(pattern.substr(kRegexPrefix.size()));
      if (!regex) {
        log_warning("random weights and plans ignore the pattern of modules ", printable(pattern),
                    ", which Shunter cannot read");
        continue;
      }
      matchers_.push_back({index, [regex = std::move(*regex)](const std::string& module) {
                             return std::regex_search(module, regex, std::regex_constants::match_continuous);
                           }});
    } else if (pattern.find('*') != std::string::npos) {
      matchers_.push_back({index, [glob = without_wrappers(pattern)](const std::string& module) {
                             return fnmatch(glob.c_str(), without_wrappers(module).c_str(), 0) == 0;
                           }});
    } else {
      names_.try_emplace(without_wrappers(pattern), index);
    }
  }
}

std::optional<Scheme> ModuleSchemes::find(const std::string& module) const {
  size_t first = schemes_.size();
  const std::string dotted = module + ".";
  for (size_t begin = 0; begin < dotted.size(); begin = dotted.find('.', begin) + 1) {
    for (size_t end = dotted.find('.', begin); end != std::string::npos; end = dotted.find('.', end + 1)) {
      const auto found = names_.find(dotted.substr(begin, end - begin));
      if (found != names_.end()) first = std::min(first, found->second);
    }
  }
  for (const Matcher& matcher : matchers_) {
    if (matcher.index < first && matcher.matches(module)) first = matcher.index;
  }
  return first < schemes_.size() ? std::optional(schemes_[first]) : std::nullopt;
}

}  // namespace shunter
