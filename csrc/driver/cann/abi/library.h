// The vendor's libraries, loaded at run time, so that building needs no toolkit.
#pragma once

#include <atomic>
#include <filesystem>
#include <vector>

#include "util/error.h"

namespace npu::cann {

enum class Library { kRuntime, kCollectives, kOperators, kStressTests };

// Where CANN may be installed, the likeliest first.
std::vector<std::filesystem::path> homes();

// Null if the library has no such symbol. Throws if the library cannot be loaded, saying where it
// was looked for.
void* find_symbol(Library library, const char* name);

class Symbol {
 public:
  constexpr Symbol(Library library, const char* name) : library_(library), name_(name) {}

  const char* name() const { return name_; }
  // For the newer ones.
  bool exists() const {
    return address_.load() != nullptr || find_symbol(library_, name_) != nullptr;
  }
  // Throws if it is missing.
  void* address() const;

 private:
  const Library library_;
  const char* const name_;
  mutable std::atomic<void*> address_{nullptr};
};

// With the vendor's code and text, and the marker that recovery scripts search for.
Error vendor_error(Library library, const char* call, int code);

template <Library library, typename Signature>
class Function;

template <Library library, typename Result, typename... Parameters>
class Function<library, Result(Parameters...)> : public Symbol {
 public:
  constexpr explicit Function(const char* name) : Symbol(library, name) {}

  Result unchecked(Parameters... arguments) const {
    return reinterpret_cast<Result (*)(Parameters...)>(address())(arguments...);
  }
  // Throws unless the status is zero.
  void operator()(Parameters... arguments) const {
    if (const int code = unchecked(arguments...)) throw vendor_error(library, name(), code);
  }
};

#define NPU_CANN_FUNCTION(library, name, ...) \
  inline constinit const Function<Library::library, __VA_ARGS__> name(#name)

}  // namespace npu::cann
