#include "base/log.h"
#include "python/bindings.h"
#include "python/without_gil.h"

namespace nb = nanobind;

namespace shunter {

void bind_log(nb::module_& module) {
  module.def("queue_log", &queue_log);
  module.def("wait_for_log", &wait_for_log, nb::call_guard<WithoutGil>());
  module.def("take_log", [] {
    nb::list lines;
    // Messages quote paths and damaged files, so they may hold bytes that are not UTF-8.
    for (const auto& [level, message] : take_log())
      lines.append(nb::make_tuple(level == LogLevel::kWarning, nb::bytes(message.data(), message.size())));
    return lines;
  });
}

}  // namespace shunter
