// Finds the user's line behind a collective, or the whole stack behind a kernel. This runs for each
// one, so what can be known of a code object is worked out once.
#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>
#include <torch/csrc/utils/pythoncapi_compat.h>

#include <set>

#include "distributed/progress/call_site.h"
#include "python/bindings.h"

namespace npu::python {
namespace {

constexpr size_t kMostCodeObjects = 20'000;

thread_local const std::string* label = nullptr;

const std::string* intern(py::handle text) {
  static auto& texts = *new std::set<std::string>;
  const py::bytes encoded = text.attr("encode")("utf-8", "backslashreplace");
  return &*texts.insert(std::string(encoded).substr(0, 512)).first;
}

template <typename T>
py::object own(T* reference) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(reference));
}

// A wrapper is the standard library, what PyTorch decorates with, or code that it has generated.
enum class Origin { kUser, kWrapper, kFramework, kCheckpoint };

// By where a file lies or what it was imported as, since the user's may have any name.
Origin origin_of(const std::string& file, const std::string& module) {
  static const auto& folders = *[] {
    auto* found = new std::vector<std::string>;
    for (const char* package : {"torch", "torch_npu"}) {
      for (const py::handle folder : py::module_::import(package).attr("__path__")) {
        found->push_back(*intern(folder) + "/");
      }
    }
    return found;
  }();
  static const auto* contextlib = intern(py::module_::import("contextlib").attr("__file__"));
  for (const std::string& folder : folders) {
    if (!file.starts_with(folder)) continue;
    return file.starts_with(folder + "distributed/checkpoint") ? Origin::kCheckpoint
                                                               : Origin::kFramework;
  }
  const bool is_standard = file.starts_with("<frozen ") ||
                           (file.starts_with(contextlib->substr(0, contextlib->rfind('/') + 1)) &&
                            file.find("-packages/") == file.npos);
  const bool is_generated = module.starts_with("torch.") || file.starts_with("<eval_with_key>") ||
                            (module.empty() && file.starts_with("fx_generated_"));
  const bool is_helper = module == "typing_extensions" || module.starts_with("optree.") ||
                         module.starts_with("torch_npu_watchdog.");
  return is_standard || is_generated || is_helper ? Origin::kWrapper : Origin::kUser;
}

struct KnownCode {
  py::object code;  // Held, so that its address is not used again.
  hccl::CallSite site;
  Origin origin;
  ska::flat_hash_map<int, int> lines{};  // By instruction. Python would search for each.
};

KnownCode& look_up(PyFrameObject* frame) {
  static auto& known = *new ska::flat_hash_map<PyObject*, KnownCode>;
  const py::object code = own(PyFrame_GetCode(frame));
  if (const auto found = known.find(code.ptr()); found != known.end()) return found->second;
  const hccl::CallSite site{intern(code.attr("co_filename")), intern(code.attr("co_name"))};
  const py::object globals = py::handle(reinterpret_cast<PyObject*>(frame)).attr("f_globals");
  KnownCode entry{code, site,
                  origin_of(*site.file, *intern(py::str(globals.attr("get")("__name__", ""))))};
  if (known.size() >= kMostCodeObjects) std::exchange(known, {}).clear();
  return known.emplace(code.ptr(), std::move(entry)).first->second;
}

int line_of(PyFrameObject* frame) {
  int& line = look_up(frame).lines[PyFrame_GetLasti(frame)];
  if (line == 0) line = PyFrame_GetLineNumber(frame);
  return line;
}

}  // namespace

// On autograd's thread or a pool's, no frame may be the user's. Then the framework's outermost one
// says most.
hccl::CallSite find_call_site() {
  hccl::CallSite site;
  if (PyGILState_GetThisThreadState() == nullptr) return site;
  const py::gil_scoped_acquire_simple gil;
  bool is_checkpoint = false;
  py::object chosen;
  for (py::object frame = own(PyThreadState_GetFrame(PyThreadState_Get())); frame;) {
    auto* current = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const KnownCode& code = look_up(current);
    const Origin origin = code.origin;
    is_checkpoint |= origin == Origin::kCheckpoint;
    if (origin != Origin::kWrapper) {
      site = code.site;
      chosen = frame;
    }
    frame = origin == Origin::kUser ? py::object() : own(PyFrame_GetBack(current));
  }
  if (chosen) site.line = line_of(reinterpret_cast<PyFrameObject*>(chosen.ptr()));
  site.label = label;
  site.is_checkpoint = is_checkpoint;
  return site;
}

// Line numbers are slow to work out, so a stack is known by its code objects and their positions.
const CallStack* find_call_stack() {
  if (!Py_IsInitialized() || PyGILState_GetThisThreadState() == nullptr) return nullptr;
  const py::gil_scoped_acquire_simple gil;
  using Key = std::vector<std::pair<PyObject*, int>>;
  static auto& stacks = *new std::unordered_map<Key, const CallStack*, c10::hash<Key>>;
  const auto for_each_frame = [](auto visit) {
    for (py::object frame = own(PyThreadState_GetFrame(PyThreadState_Get())); frame;) {
      auto* current = reinterpret_cast<PyFrameObject*>(frame.ptr());
      visit(current);
      frame = own(PyFrame_GetBack(current));
    }
  };
  Key key;
  key.reserve(128);
  for_each_frame([&](PyFrameObject* frame) {
    key.emplace_back(own(PyFrame_GetCode(frame)).ptr(), PyFrame_GetLasti(frame));
  });
  if (const auto found = stacks.find(key); found != stacks.end()) return found->second;
  CallStack stack;
  for_each_frame([&](PyFrameObject* frame) {
    own(PyFrame_GetCode(frame)).release();  // So that its address is not used again.
    const KnownCode& code = look_up(frame);
    if (code.origin == Origin::kWrapper) return;
    stack.push_back({*code.site.file, *code.site.function, PyFrame_GetLineNumber(frame),
                     code.origin == Origin::kUser});
  });
  std::ranges::reverse(stack);
  // One line has several positions, since Python rewrites a call that it has run a few times.
  static auto& distinct = *new std::set<CallStack>;
  return stacks[key] = &*distinct.insert(std::move(stack)).first;
}

py::str exchange_label(const py::str& text) {
  const std::string* previous = std::exchange(label, py::len(text) == 0 ? nullptr : intern(text));
  return py::bytes(previous == nullptr ? "" : *previous).attr("decode")("utf-8", "ignore");
}

}  // namespace npu::python
