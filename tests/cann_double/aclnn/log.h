// The arguments of a launch, as CANN_DOUBLE_LOG gives them.
#pragma once

#include <initializer_list>
#include <string>
#include <type_traits>

#include "core/call.h"
#include "core/numbers.h"

namespace fake {

struct Logged {
  template <class Value>
  Logged(const char* name, Value value) : name(name) {
    if constexpr (std::is_class_v<Value>) {
      kind = kObject, object = value.handle;
    } else if constexpr (std::is_pointer_v<Value>) {
      kind = kText, text = value;
    } else if constexpr (std::is_same_v<Value, Type>) {
      kind = kText, text = name_of(value);
    } else if constexpr (std::is_floating_point_v<Value>) {
      kind = kReal, real = value;
    } else {
      kind = std::is_same_v<Value, bool> ? kTruth : kInteger, integer = value;
    }
  }

  const char* name;
  enum { kObject, kText, kReal, kTruth, kInteger } kind;
  union {
    Handle object;
    const char* text;
    double real;
    i64 integer;
  };
};

// `name=value ...`, where each value is JSON without spaces.
std::string describe(std::initializer_list<Logged> arguments);

}  // namespace fake
