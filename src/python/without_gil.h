#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace shunter {

/// Releases the GIL. Before 3.14, an exiting Python ends a daemon thread that asks for the GIL back by
/// unwinding its stack, which aborts the process from inside a C++ destructor. This parks the thread, as 3.14
/// does.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace shunter
