#include <fcntl.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <utility>

#include "device/cpu/host_limits.h"
#include "device/device.h"
#include "engine/front_link/engine_client.h"
#include "engine/front_link/engine_server.h"
#include "python/bindings.h"
#include "python/masks.h"
#include "python/without_gil.h"
#include "shunter/engine.h"

namespace nb = nanobind;

namespace shunter {
namespace {

using front_link::EngineClient;
using front_link::EngineServer;

/// An engine in this process, or the client of one in another. A method that only one of the two has does not
/// compile. Other Python threads run while it loads and while it shuts down.
class PythonEngine {
  /// Calls `method` with whichever this is.
  auto with(const auto& method) const { return client_ ? method(*client_) : method(*engine_); }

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
  explicit PythonEngine(front_link::Sockets link)
      : client_(std::make_unique<EngineClient>(std::move(link))) {}

  ~PythonEngine() {
    const WithoutGil no_gil;
    engine_.reset();
  }

  PythonEngine(const PythonEngine&) = delete;
  PythonEngine& operator=(const PythonEngine&) = delete;

  std::vector<RequestId> submit(std::vector<Request> requests) {
    return with([&](auto& engine) { return engine.submit(std::move(requests)); });
  }
  void cancel(RequestId request) {
    with([&](auto& engine) { engine.cancel(request); });
  }
  void pause(RequestId request) {
    with([&](auto& engine) { engine.pause(request); });
  }
  void unpause(RequestId request) {
    with([&](auto& engine) { engine.unpause(request); });
  }
  [[nodiscard]] int ready_descriptor() const {
    return with([](auto& engine) { return engine.ready_descriptor(); });
  }
  void guide(RequestId request, const nb::bytes& masks) {
    with([&](auto& engine) { engine.guide(request, masks_of(masks)); });
  }
  std::vector<Output> poll(double timeout) {
    return with([&](auto& engine) { return engine.poll(Seconds(timeout)); });
  }
  std::vector<HandoffEvent> poll_handoffs(double timeout) {
    return with([&](auto& engine) { return engine.poll_handoffs(Seconds(timeout)); });
  }
  AcceptedOrder fill(const nb::bytes& order) {
    const std::span bytes(static_cast<const std::byte*>(order.data()), order.size());
    const WithoutGil no_gil;
    return with([&](auto& engine) { return engine.fill(bytes); });
  }
  void reorder(RequestId request) {
    with([&](auto& engine) { engine.reorder(request); });
  }
  void close() {
    with([](auto& engine) { engine.close(); });
  }
  bool wait_until_closed(double timeout) {
    return with([&](auto& engine) { return engine.wait_until_closed(Seconds(timeout)); });
  }
  [[nodiscard]] EngineLoad load() const {
    return with([](auto& engine) { return engine.load(); });
  }
  [[nodiscard]] CacheChanges cache_changes(uint64_t since) const {
    return with([&](auto& engine) { return engine.cache_changes(since); });
  }
  [[nodiscard]] EngineInfo info() const {
    return with([](auto& engine) { return engine.info(); });
  }
  [[nodiscard]] EngineStats stats() const {
    return with([](auto& engine) { return engine.stats(); });
  }

  Engine& local() {
    require<InvalidInput>(engine_ != nullptr,
                          "only an engine's own process can serve it, or reset its cache");
    return *engine_;
  }

 private:
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<EngineClient> client_;
};

std::unique_ptr<PythonEngine> connect_to_engine(int commands, int outputs, int handoffs) {
  return std::make_unique<PythonEngine>(
      front_link::Sockets{Descriptor(commands), Descriptor(outputs), Descriptor(handoffs)});
}

std::vector<int> new_link(EngineServer& server) {
  const front_link::Sockets link = server.connect();
  std::vector<int> copies;
  for (const Descriptor* end : {&link.commands, &link.outputs, &link.handoffs}) {
    copies.push_back(fcntl(end->number(), F_DUPFD_CLOEXEC, 0));
    require_system(copies.back() >= 0, "cannot make a link for a front process");
  }
  return copies;
}

}  // namespace

void bind_engine(nb::module_& module) {
  const nb::call_guard<WithoutGil> without_gil;
  nb::class_<PythonEngine>(module, "Engine")
      .def(nb::init<EngineOptions, nb::handle>(), nb::arg("options"), nb::arg("on_progress") = nb::none())
      .def_static("connect", &connect_to_engine, nb::arg("commands"), nb::arg("outputs"), nb::arg("handoffs"))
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
      .def(
          "reset_prefix_cache",
          [](PythonEngine& engine, bool keeps_host_tier) {
            return engine.local().reset_prefix_cache(keeps_host_tier);
          },
          nb::arg("keeps_host_tier") = false, without_gil)
      .def("close", &PythonEngine::close, without_gil)
      .def("wait_until_closed", &PythonEngine::wait_until_closed, nb::arg("timeout"), without_gil)
      .def("load", &PythonEngine::load)
      .def("cache_changes", &PythonEngine::cache_changes, nb::arg("since"))
      .def("info", &PythonEngine::info)
      .def("stats", &PythonEngine::stats);
  nb::class_<EngineServer>(module, "EngineServer")
      .def(
          "__init__",
          [](EngineServer* self, PythonEngine& engine) { new (self) EngineServer(engine.local()); },
          nb::arg("engine"), nb::keep_alive<1, 2>())
      .def("connect", &new_link, without_gil);
  module.def("cuda_obstacle", [] { return cuda_obstacle(); });
  module.def("usable_cores", [] { return cpu::usable_cores(); });
}

}  // namespace shunter
