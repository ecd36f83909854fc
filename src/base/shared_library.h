#pragma once

#include <dlfcn.h>

#include <string>
#include <utility>

#include "base/check.h"

namespace shunter {

/// A library that only some hosts have, and so is not linked. It stays loaded until the process ends.
class SharedLibrary {
 public:
  /// `wanted` says which releases have every function, as in "rdma-core 34 or later".
  SharedLibrary(const char* file, std::string wanted)
      : file_(file), wanted_(std::move(wanted)), handle_(dlopen(file, RTLD_NOW)) {
    if (handle_ == nullptr) throw Error(text(file_, " cannot be loaded: ", dlerror()));
  }

  template <typename Function>
  void find(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, name));
    require(function != nullptr, file_, " has no ", name, "; Shunter needs ", wanted_);
  }

 private:
  std::string file_;
  std::string wanted_;
  void* handle_;
};

}  // namespace shunter
