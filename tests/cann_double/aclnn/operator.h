// How an operator is declared: its phase-one parameters, and an expression that checks them and
// gives the kernel.
#pragma once

#include "aclnn/log.h"
#include "aclnn/view.h"

// The kernel of a row that has no meaning. generate.py writes the entry points that call it, so the
// double links only if these parameters are the row's.
#define OPERATOR(name, parameters, ...) \
  Kernel by_hand_##name parameters {    \
    return __VA_ARGS__;                 \
  }

namespace fake {

// Runs on the stream's thread, without the lock.
using Kernel = std::function<void()>;

int plan(const char* symbol, u64* bytes, Handle* executor, std::initializer_list<Logged> arguments,
         Borrowed<Kernel> check);
int launch(const char* symbol, void* workspace, u64 bytes, Handle executor, Handle stream);

// Parameters. Each is passed like the pointer in it, and refuses null unless it is optional.
#define FAKE_PARAMETER(name, Value) \
  struct name {                     \
    operator Value() const;         \
    Handle handle;                  \
  }
FAKE_PARAMETER(T, View);  // A tensor.
FAKE_PARAMETER(S, View);  // A scalar.
FAKE_PARAMETER(Out, View);
FAKE_PARAMETER(OptionalT, View);
FAKE_PARAMETER(OptionalS, View);
FAKE_PARAMETER(OptionalOut, View);
FAKE_PARAMETER(List, Views);
FAKE_PARAMETER(OutList, Views);
FAKE_PARAMETER(OptionalList, Views);  // It may also be empty.
FAKE_PARAMETER(OptionalOutList, Views);
FAKE_PARAMETER(Scalars, Views);

#define FAKE_ARRAY(name)       \
  struct name {                \
    operator Shape() const;    \
    operator Integers() const; \
    Handle handle;             \
  }
FAKE_ARRAY(Ints);
FAKE_ARRAY(Bools);
FAKE_PARAMETER(OptionalInts, Integers);

// Elementwise operators. The formula gets one element of each operand, as v[0], v[1] and so on.
struct Formula {
  template <class Lambda>
  Formula(Lambda lambda) : real(lambda) {
    if constexpr (std::is_invocable_v<Lambda, const i64*>) integer = lambda;
  }
  double (*real)(const double*);
  i64 (*integer)(const i64*) = nullptr;
};
// Computed in integers if all operands are integers.
#define EXACT(...) [](const auto* v) -> std::decay_t<decltype(*v)> { return __VA_ARGS__; }
// Integers are promoted to fp32.
#define REAL(...) [](const double* v) -> double { return __VA_ARGS__; }

enum Rule {
  kPlain,
  kSameType,       // The tensors that go in have one type.
  kNarrowScalars,  // Scalars are rounded to fp16 or bf16 with the tensors, not kept in fp32.
  kCompares,       // The same, and the result is a truth value.
};
// Broadcasts and promotes as PyTorch does. Tensors must have one of the `allowed` types.
Kernel map(const View& out, Types allowed, std::initializer_list<View> operands, Formula formula,
           Rule rule = kPlain);
// An operand that takes no part in promotion: a scalar factor, or a mask of bool or uint8.
View aside(View operand);

}  // namespace fake
