// A test runner small enough to cross-compile and sanitize with no libraries of the target's.
#pragma once

#include <functional>
#include <source_location>
#include <vector>

#include "util/error.h"

namespace npu::test {

inline std::vector<std::pair<const char*, void (*)()>> all;

#define TEST(name)                                                            \
  void name();                                                                \
  const auto& registered_##name = ::npu::test::all.emplace_back(#name, name); \
  void name()

// Ends the process, because it may be called on any thread.
void check(bool holds, std::source_location where = std::source_location::current());

// The message of the npu::Error that the function throws; empty if there is none.
std::string error_of(const std::function<void()>& function);

inline bool contains(const std::string& text, const char* part) {
  return text.find(part) != text.npos;
}

}  // namespace npu::test
