// Calls the double by symbol name, as a driver does. Each test runs in a process of its own.
#pragma once

#include <cstdint>
#include <functional>
#include <source_location>
#include <string>
#include <type_traits>
#include <vector>

using Handle = void*;
using Where = std::source_location;

bool add_test(const char* name, void (*body)());
#define TEST(name)                                      \
  void name();                                          \
  const bool registered_##name = add_test(#name, name); \
  void name()

void check(bool holds, Where where = Where::current());
// The call just made must have given `code`, a text that holds `reason`, and one line on stderr.
void refused(int status, int code, const char* reason, Where where = Where::current());
// A task's refusal is printed by the stream, and the status comes later.
void expect_refusals(int count);
void* symbol(const char* name);

// Integers travel in 64 bits, whatever the callee reads of them.
template <class T>
using Passed = std::conditional_t<std::is_integral_v<T> || std::is_enum_v<T>, int64_t,
                                  std::conditional_t<std::is_floating_point_v<T>, T, const void*>>;

template <class Result = int, class... Arguments>
Result call(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Passed<Arguments>...)>(symbol(name))(
      (Passed<Arguments>)arguments...);
}
#define OK(...) check(call(__VA_ARGS__) == 0)

// Initialises, sets the device, and gives a new stream.
Handle start(int device = 0);
Handle new_stream();
Handle new_event(int flags = 1);
char* allocate(size_t size);
char* upload(const std::vector<float>& values);
std::vector<float> download(const void* data, size_t count);
bool is_pending(Handle stream);
void in_threads(int count, const std::function<void(int)>& body);
// Gives the wait status.
int in_child(const std::function<void()>& body);

// Holds a stream up until it is opened.
class Gate {
 public:
  explicit Gate(Handle stream);
  void open();

 private:
  int pipe_[2];
};
