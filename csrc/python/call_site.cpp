// Finds the user's line behind a collective. This runs for each one, so what can be known of a
// code object is worked out once.
#include <c10/util/flat_hash_map.h>

#include <set>

#include "distributed/call_site.h"
#include "python/bindings.h"

namespace npu::python {
namespace {

constexpr int kDeepestFrame = 64;
constexpr size_t kMostCodeObjects = 20'000;

thread_local const std::string* label = nullptr;

const std::string* intern(py::handle text) {
  static auto& texts = *new std::set<std::string>;
  const py::bytes encoded = text.attr("encode")("utf-8", "backslashreplace");
  return &*texts.insert(std::string(encoded).substr(0, 512)).first;
}

bool is_library(const std::string& file) {
  static const auto& folders = *[] {
    auto* found = new std::vector<std::string>;
    for (const char* package : {"torch", "torch_npu"}) {
      for (const py::handle folder : py::module_::import(package).attr("__path__")) {
        found->push_back(*intern(folder) + "/");
      }
    }
    return found;
  }();
  return file.ends_with("/contextlib.py") ||
         std::ranges::any_of(folders,
                             [&](const std::string& folder) { return file.starts_with(folder); });
}

struct KnownCode {
  py::object code;  // Held, so that its address is not used again.
  hccl::CallSite site;
  bool is_library;
};

const KnownCode& look_up(py::object code) {
  static auto& known = *new ska::flat_hash_map<PyObject*, KnownCode>;
  if (const auto found = known.find(code.ptr()); found != known.end()) return found->second;
  const hccl::CallSite site{intern(code.attr("co_filename")), intern(code.attr("co_name"))};
  KnownCode entry{code, site, is_library(*site.file)};
  if (known.size() >= kMostCodeObjects) std::exchange(known, {}).clear();
  return known.emplace(code.ptr(), std::move(entry)).first->second;
}

template <typename T>
py::object own(T* reference) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(reference));
}

}  // namespace

// On autograd's thread no frame may be the user's; then the outermost one says most.
hccl::CallSite find_call_site() {
  hccl::CallSite site;
  if (PyGILState_GetThisThreadState() == nullptr) return site;
  const py::gil_scoped_acquire_simple gil;
  py::object frame = own(PyThreadState_GetFrame(PyThreadState_Get()));
  for (int depth = 1; frame; ++depth) {
    auto* current = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const KnownCode& code = look_up(own(PyFrame_GetCode(current)));
    site = code.site;
    py::object outer =
        code.is_library && depth < kDeepestFrame ? own(PyFrame_GetBack(current)) : py::object();
    if (!outer) site.line = PyFrame_GetLineNumber(current);
    frame = std::move(outer);
  }
  site.label = label;
  return site;
}

py::str exchange_label(const py::str& text) {
  const std::string* previous = std::exchange(label, py::len(text) == 0 ? nullptr : intern(text));
  return py::bytes(previous == nullptr ? "" : *previous).attr("decode")("utf-8", "ignore");
}

}  // namespace npu::python
