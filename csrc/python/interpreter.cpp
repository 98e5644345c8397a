// Signals during waits. Python runs handlers only on the main thread, and during backward that
// thread sleeps inside autograd while one of autograd's threads does the waiting. So Ctrl-C is
// also noted by a handler of our own in front of Python's, where that thread can see it.
#include <torch/csrc/autograd/graph_task.h>

#include <csignal>

#include "core/runtime/device.h"
#include "core/runtime/wait.h"
#include "distributed/progress/callers.h"
#include "python/bindings.h"

namespace npu::python {
namespace {

std::atomic<void (*)(int)> python_handler{nullptr};
std::atomic<int> interrupted_task{-1};  // The backward pass that was running at the last Ctrl-C.
std::atomic<int> waiting_task{-1};

void note_interrupt(int number) {
  interrupted_task = waiting_task.load();
  python_handler.load()(number);
}

// Needs the GIL. False if the program handles Ctrl-C in its own way.
bool watch_interrupts() {
  const py::module_ signal = py::module_::import("signal");
  if (!signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"))) return false;
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  if (action.sa_handler == note_interrupt) return true;
  if (action.sa_flags & SA_SIGINFO || action.sa_handler == SIG_DFL ||
      action.sa_handler == SIG_IGN) {
    return false;
  }
  python_handler = std::exchange(action.sa_handler, note_interrupt);
  return sigaction(SIGINT, &action, nullptr) == 0;
}

void handle_signals() {
  if (!Py_IsInitialized()) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  const int task = torch::autograd::get_current_graph_task_id();
  if (task == -1 || !watch_interrupts()) return;
  waiting_task = task;
  if (interrupted_task == task) throw std::runtime_error("Backward was interrupted by Ctrl-C.");
}

}  // namespace

void connect_interpreter() {
  set_interpreter({
      .suspend = []() -> void* {
        hccl::begin_thread_wait();
        return PyGILState_Check() ? PyEval_SaveThread() : nullptr;
      },
      .resume =
          [](void* state) {
            hccl::end_thread_wait();
            if (state != nullptr) PyEval_RestoreThread(static_cast<PyThreadState*>(state));
          },
      .handle_signals = handle_signals,
  });
  set_stack_reader(find_call_stack);
  Py_AtExit(finalize);  // Later than `atexit` handlers and the last tensors, which need the device.
}

}  // namespace npu::python
