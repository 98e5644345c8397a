#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <thread>

#include "checks/check.h"

namespace {

auto& tests() {
  static std::vector<std::pair<const char*, void (*)()>> all;
  return all;
}

}  // namespace

bool add_test(const char* name, void (*body)()) {
  tests().emplace_back(name, body);
  return true;
}

void check(bool holds, Where where) {
  if (holds) return;
  const char* text = call<const char*>("aclGetRecentErrMsg");
  fprintf(stderr, "%s:%u: check failed. %s\n", where.file_name(), where.line(), text ? text : "");
  _exit(1);
}

void refused(int status, int code, const char* reason, Where where) {
  const char* text = call<const char*>("aclGetRecentErrMsg");
  bool as_expected = status == code && text && strstr(text, reason);
  if (!as_expected) fprintf(stderr, "got %d: %s\n", status, text ? text : "no text");
  check(as_expected, where);
  expect_refusals(1);
}

void expect_refusals(int count) {
  while (count--) fputs("expected a refusal\n", stderr);
}

void* symbol(const char* name) {
  void* address = dlsym(RTLD_DEFAULT, name);
  if (!address) fprintf(stderr, "no symbol %s\n", name), _exit(1);
  return address;
}

Handle start(int device) {
  int status = call("aclInit", nullptr);
  check(status == 0 || status == 100002);
  OK("aclrtSetDevice", device);
  return new_stream();
}

Handle new_stream() {
  Handle stream;
  OK("aclrtCreateStream", &stream);
  return stream;
}

Handle new_event(int flags) {
  Handle event;
  OK("aclrtCreateEventExWithFlag", &event, flags);
  return event;
}

char* allocate(size_t size) {
  char* data;
  OK("aclrtMalloc", &data, size, 0);
  return data;
}

char* upload(const std::vector<float>& values) {
  size_t size = values.size() * sizeof(float);
  char* data = allocate(size);
  OK("aclrtMemcpy", data, size, values.data(), size, 1);
  return data;
}

std::vector<float> download(const void* data, size_t count) {
  std::vector<float> values(count);
  OK("aclrtMemcpy", values.data(), count * sizeof(float), data, count * sizeof(float), 2);
  return values;
}

bool is_pending(Handle stream) {
  int status;
  OK("aclrtStreamQuery", stream, &status);
  return status == 1;
}

void in_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::thread> threads;
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
  for (auto& thread : threads) thread.join();
}

int in_child(const std::function<void()>& body) {
  pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(60);
    body();
    exit(0);
  }
  int status;
  check(waitpid(child, &status, 0) == child);
  return status;
}

Gate::Gate(Handle stream) {
  check(pipe(pipe_) == 0);
  auto wait = +[](void* fd) {
    char byte;
    check(read(static_cast<int>(reinterpret_cast<intptr_t>(fd)), &byte, 1) == 1);
  };
  OK("aclrtLaunchHostFunc", stream, wait, pipe_[0]);
}

void Gate::open() {
  check(write(pipe_[1], "", 1) == 1);
}

// A test passes if it exits with 0 and the double printed as many refusals as it expected.
int main(int count, char** arguments) {
  rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  int failures = 0;
  for (auto [name, body] : tests()) {
    if (count > 1 && !strstr(name, arguments[1])) continue;
    FILE* output = tmpfile();
    fflush(stdout);
    int status = in_child([&, body = body] {
      dup2(fileno(output), STDERR_FILENO);
      body();
    });
    rewind(output);
    std::string printed;
    int unexpected = 0;
    for (char line[5000]; fgets(line, sizeof line, output); printed += line) {
      unexpected +=
          !strncmp(line, "cann double refused:", 20) - !strcmp(line, "expected a refusal\n");
    }
    fclose(output);
    bool failed = status || unexpected;
    printf("%s %s\n%s", failed ? "FAILED" : "ok", name, failed ? printed.c_str() : "");
    failures += failed;
  }
  return failures != 0;
}
