#include "distributed/diagnosis/diagnose.h"
#include "distributed/watchdog/jobs.h"
#include "distributed/watchdog/recorder.h"
#include "python/bindings.h"

namespace npu::python {
namespace {

void set_watchdog_service(const py::function& start) {
  watchdog::python_hooks().call_site = find_call_site;
  watchdog::python_hooks().start_service = [start](int socket, const std::string& board) {
    const py::gil_scoped_acquire gil;
    const auto [signal, file] = start(socket, py::bytes(board)).cast<std::pair<int, int>>();
    return watchdog::PythonHooks::StackDump{signal, file};
  };
}

py::bytes dump_trace(Format format, watchdog::Recorder::Selection selection) {
  check_not_forked();
  return watchdog::recorder().dump(format, selection);
}

}  // namespace

void bind_watchdog(py::module_& module) {
  using namespace pybind11::literals;
  module.def("_set_watchdog_service", set_watchdog_service);
  module.def("_set_label", exchange_label);
  module.def("_set_process_ending", watchdog::set_process_ending);
  module.def(
      "_diagnose",
      [](const std::string& json) { return serialize(diagnose(parse<diagnosis::Snapshot>(json))); },
      WithoutGil());
  module.def(
      "_watchdog_status", [] { return watchdog::current_watchdog()->status(); }, WithoutGil());
  module.def("_dump_recorder", [](const std::optional<std::string>& path) {
    std::optional<py::gil_scoped_release> without_gil(std::in_place);
    const std::string written = watchdog::current_watchdog()->dump_recorder(path);
    without_gil.reset();
    return py::bytes(written);
  });
  module.def(
      "_dump_hccl_trace",
      [](bool entries, bool frames, bool active) {
        return dump_trace(Format::kPickle, {entries, frames, active});
      },
      "includeCollectives"_a = true, "includeStackTraces"_a = true, "onlyActive"_a = false);
  module.def(
      "_dump_hccl_trace_json",
      [](bool entries, bool active) { return dump_trace(Format::kJson, {entries, true, active}); },
      "includeCollectives"_a = true, "onlyActive"_a = false);
}

}  // namespace npu::python
