#include "core/call.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <cstdarg>
#include <cstring>
#include <unordered_map>
#include <vector>

namespace fake {
namespace {

struct Injection {
  enum Kind { kReturn, kTask, kHang } kind = kReturn;
  std::string symbol;
  int code = 0;
  long only_call = 0;
  long calls = 0;
};

struct Process {
  std::mutex mutex;
  std::condition_variable changed;
  bool initialised = false;
  bool forked_after_init = false;
  std::string log_prefix;
  std::string injection_text;
  std::vector<Injection> injections;
  std::unordered_map<Handle, std::shared_ptr<Object>> objects;
  uintptr_t last_handle = 0xcafe00000000;
};

Process& process() {
  static Process* const state = [] {
    pthread_atfork([] { big_lock().lock(); }, [] { big_lock().unlock(); },
                   [] {
                     process().forked_after_init |= process().initialised;
                     big_lock().unlock();
                   });
    return new Process;
  }();
  return *state;
}

void write_line(int fd, std::string line) {
  line += '\n';
  [[maybe_unused]] auto written = write(fd, line.data(), line.size());
}

void log_line(const std::string& line) {
  if (!is_logging()) return;
  auto path = process().log_prefix + std::to_string(getpid());
  int fd = open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  if (fd < 0) return write_line(STDERR_FILENO, "cann double cannot write to " + path);
  write_line(fd, line);
  close(fd);
}

Injection parse_injection(const std::string& entry) {
  Injection result;
  const char* rest = entry.c_str();
  auto take = [&](const char* prefix) {
    bool found = strncmp(rest, prefix, strlen(prefix)) == 0;
    if (found) rest += strlen(prefix);
    return found;
  };
  auto number = [&] { return strtol(rest, const_cast<char**>(&rest), 10); };
  if (take("task:")) {
    result.kind = Injection::kTask;
  } else if (take("hang:")) {
    result.kind = Injection::kHang;
  }
  while (isalnum(*rest)) result.symbol += *rest++;
  if (take("=")) result.code = static_cast<int>(number());
  bool counted = take("@");
  if (counted) result.only_call = number();
  REQUIRE(!*rest && !result.symbol.empty() && (!counted || result.only_call > 0) &&
              (result.code == 0) == (result.kind == Injection::kHang),
          kParameter, "CANN_DOUBLE_INJECT has '%s', not [task:]Symbol=code[@n] or hang:Symbol[@n]",
          entry.c_str());
  return result;
}

void inject(Thread& thread) {
  int code = 0;
  thread.task_fault = 0;
  thread.task_hangs = false;
  for (auto& injection : process().injections) {
    if (injection.symbol != thread.symbol) continue;
    if (++injection.calls != injection.only_call && injection.only_call) continue;
    if (injection.kind == Injection::kReturn) code = injection.code;
    if (injection.kind == Injection::kTask) thread.task_fault = injection.code;
    if (injection.kind == Injection::kHang) thread.task_hangs = true;
  }
  if (!code) return;
  note(format("injected=%d", code));
  fail(code, "injected error %d", code);
}

// HCCL and aclnn report misuse of the runtime in their own numbering.
int code_in_family(const char* symbol, int code) {
  if (code / 1000 != 100 && code / 1000 != 107) return code;
  bool argument = code == kParameter || code == kUnaligned;
  if (strncmp(symbol, "Hccl", 4) == 0) return argument ? kHcclParameter : kHcclRuntime;
  if (strncmp(symbol, "aclnn", 5) == 0) return argument ? kBadArgument : kOperatorRuntime;
  return code;
}

[[gnu::destructor]] void check_leaks_at_exit() {
  std::lock_guard lock(big_lock());
  try {
    if (!process().forked_after_init) check_leaks();
  } catch (const Error& error) {
    report_refusal("exit", error);
  }
}

}  // namespace

#define FORMAT_INTO(text)                           \
  char text[4800];                                  \
  va_list arguments;                                \
  va_start(arguments, pattern);                     \
  vsnprintf(text, sizeof text, pattern, arguments); \
  va_end(arguments)

std::string format(const char* pattern, ...) {
  FORMAT_INTO(text);
  return text;
}

void refuse(int code, const char* pattern, ...) {
  FORMAT_INTO(text);
  throw Error{code, text, true};
}

void fail(int code, const char* pattern, ...) {
  FORMAT_INTO(text);
  throw Error{code, text, false};
}

int serve(const char* symbol, Borrowed<void> body) {
  std::lock_guard lock(big_lock());
  Thread& thread = self();
  thread.symbol = symbol;
  try {
    if (!process().initialised) read_injections();
    REQUIRE(!process().forked_after_init, kNotInitialised, "the process was forked after aclInit");
    REQUIRE(!thread.in_callback, kParameter, "called from a stream callback");
    inject(thread);
    body();
    return 0;
  } catch (Error& error) {
    if (error.refusal) {
      error.code = code_in_family(symbol, error.code);
      report_refusal(symbol, error);
    }
    thread.last_text = format("%s: %s", symbol, error.text.c_str());
    return thread.last_code = error.code;
  }
}

void report_refusal(const char* symbol, const Error& error) {
  auto line = format("cann double refused: %s: %s (%d)", symbol, error.text.c_str(), error.code);
  write_line(STDERR_FILENO, line);
  log_line(line);
}

bool is_logging() {
  return !process().log_prefix.empty();
}

void note(const std::string& details) {
  log_line(self().symbol + (details.empty() ? "" : " " + details));
}

Thread& self() {
  thread_local Thread thread;
  return thread;
}

bool initialised() {
  return process().initialised;
}

void set_initialised(bool value) {
  process().initialised = value;
}

void require_initialised() {
  REQUIRE(initialised(), kNotInitialised, "aclInit has not been called");
}

void read_injections() {
  process().log_prefix = setting("CANN_DOUBLE_LOG", "");
  auto text = setting("CANN_DOUBLE_INJECT", "");
  if (text == process().injection_text) return;
  std::vector<Injection> injections;
  std::string entry;
  for (char letter : text + ';') {
    if (letter != ';') {
      if (!isspace(letter)) entry += letter;
    } else if (!entry.empty()) {
      injections.push_back(parse_injection(entry));
      entry.clear();
    }
  }
  process().injections = injections;
  process().injection_text = text;
}

std::string setting(const char* name, const std::string& otherwise) {
  const char* value = getenv(name);
  return value && *value ? value : otherwise;
}

double number_setting(const char* name, double otherwise) {
  auto text = setting(name, "");
  if (text.empty()) return otherwise;
  char* end;
  double value = strtod(text.c_str(), &end);
  REQUIRE(!*end && value >= 0, kParameter, "%s is '%s', not a number", name, text.c_str());
  return value;
}

Deadline after(double seconds) {
  if (seconds <= 0 || seconds > 1e9) return Deadline::max();
  return Clock::now() + std::chrono::nanoseconds(static_cast<i64>(seconds * 1e9));
}

std::mutex& big_lock() {
  return process().mutex;
}

bool wait(Borrowed<bool> ready, Deadline deadline) {
  while (!ready()) {
    if (Clock::now() >= deadline) return false;
    std::unique_lock lock(big_lock(), std::adopt_lock);
    process().changed.wait_until(lock, deadline);
    lock.release();
  }
  return true;
}

void announce() {
  process().changed.notify_all();
}

Handle publish(std::shared_ptr<Object> object) {
  object->handle = reinterpret_cast<Handle>(process().last_handle += 16);
  process().objects[object->handle] = object;
  return object->handle;
}

void retire(Handle handle) {
  process().objects.erase(handle);
}

std::shared_ptr<Object> lookup(Handle handle) {
  auto found = process().objects.find(handle);
  return found == process().objects.end() ? nullptr : found->second;
}

void check_leaks() {
  size_t leaked = std::erase_if(process().objects, [](const auto& entry) {
    auto* object = dynamic_cast<MustBeDestroyed*>(entry.second.get());
    return object && !object->excused;
  });
  REQUIRE(!leaked, kParameter, "%zu aclnn objects were leaked", leaked);
}

}  // namespace fake
