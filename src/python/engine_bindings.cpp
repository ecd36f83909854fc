#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <utility>

#include "device/cpu/host_limits.h"
#include "device/device.h"
#include "python/bindings.h"
#include "python/masks.h"
#include "python/without_gil.h"
#include "shunter/engine.h"

namespace nb = nanobind;

namespace shunter {
namespace {

/// An engine that lets other Python threads run while it loads and while it shuts down.
class PythonEngine {
 public:
  PythonEngine(EngineOptions options, nb::handle on_progress) {
    options.on_progress = [on_progress](int64_t done, int64_t total) {
      const nb::gil_scoped_acquire gil;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();  // Ctrl-C
      if (!on_progress.is_none()) on_progress(done, total);
    };
    const WithoutGil no_gil;
    engine_ = std::make_unique<Engine>(options);
  }

  ~PythonEngine() {
    const WithoutGil no_gil;
    engine_.reset();
  }

  PythonEngine(const PythonEngine&) = delete;
  PythonEngine& operator=(const PythonEngine&) = delete;

  std::vector<RequestId> submit(std::vector<Request> requests) {
    return engine_->submit(std::move(requests));
  }
  void cancel(RequestId request) { engine_->cancel(request); }
  void pause(RequestId request) { engine_->pause(request); }
  void unpause(RequestId request) { engine_->unpause(request); }
  [[nodiscard]] int ready_descriptor() const { return engine_->ready_descriptor(); }
  void guide(RequestId request, const nb::bytes& masks) { engine_->guide(request, masks_of(masks)); }
  std::vector<Output> poll(double timeout) { return engine_->poll(Seconds(timeout)); }
  std::vector<HandoffEvent> poll_handoffs(double timeout) { return engine_->poll_handoffs(Seconds(timeout)); }
  AcceptedOrder fill(const nb::bytes& order) {
    const std::span bytes(static_cast<const std::byte*>(order.data()), order.size());
    const WithoutGil no_gil;
    return engine_->fill(bytes);
  }
  void reorder(RequestId request) { engine_->reorder(request); }
  void close() { engine_->close(); }
  bool wait_until_closed(double timeout) { return engine_->wait_until_closed(Seconds(timeout)); }
  [[nodiscard]] EngineLoad load() const { return engine_->load(); }
  [[nodiscard]] EngineInfo info() const { return engine_->info(); }
  [[nodiscard]] EngineStats stats() const { return engine_->stats(); }

 private:
  std::unique_ptr<Engine> engine_;
};

}  // namespace

void bind_engine(nb::module_& module) {
  const nb::call_guard<WithoutGil> without_gil;
  nb::class_<PythonEngine>(module, "Engine")
      .def(nb::init<EngineOptions, nb::handle>(), nb::arg("options"), nb::arg("on_progress") = nb::none())
      .def("submit", &PythonEngine::submit, nb::arg("requests"), without_gil)
      .def("cancel", &PythonEngine::cancel, nb::arg("request"))
      .def("pause", &PythonEngine::pause, nb::arg("request"))
      .def("unpause", &PythonEngine::unpause, nb::arg("request"))
      .def("ready_descriptor", &PythonEngine::ready_descriptor)
      .def("guide", &PythonEngine::guide, nb::arg("request"), nb::arg("masks"))
      .def("poll", &PythonEngine::poll, nb::arg("timeout"), without_gil)
      .def("poll_handoffs", &PythonEngine::poll_handoffs, nb::arg("timeout"), without_gil)
      .def("fill", &PythonEngine::fill, nb::arg("order"))
      .def("reorder", &PythonEngine::reorder, nb::arg("request"))
      .def("close", &PythonEngine::close, without_gil)
      .def("wait_until_closed", &PythonEngine::wait_until_closed, nb::arg("timeout"), without_gil)
      .def("load", &PythonEngine::load)
      .def("info", &PythonEngine::info)
      .def("stats", &PythonEngine::stats);
  module.def("cuda_obstacle", [] { return cuda_obstacle(); });
  module.def("usable_cores", [] { return cpu::usable_cores(); });
}

}  // namespace shunter
