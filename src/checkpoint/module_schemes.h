#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/storage.h"

namespace shunter {

/// Finds the scheme that a declaration gives a module, where there are no tensors to tell it.
class ModuleSchemes {
 public:
  /// A regular expression that C++ cannot read is logged, and matches nothing.
  explicit ModuleSchemes(const std::vector<ModulePattern>& patterns);

  /// `module` is a name such as model.layers.0.mlp.experts.7.up_proj. Returns the scheme of the first pattern
  /// that matches it, if any does.
  [[nodiscard]] std::optional<Scheme> find(const std::string& module) const;

 private:
  struct Matcher {
    size_t index;
    std::function<bool(const std::string& module)> matches;
  };

  std::vector<Scheme> schemes_;
  // Declarations may list every expert of every layer, so plain names are looked up rather than tried.
  std::map<std::string, size_t> names_;
  std::vector<Matcher> matchers_;
};

}  // namespace shunter
