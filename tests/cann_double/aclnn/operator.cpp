#include "aclnn/operator.h"

#include <cstring>
#include <utility>

#include "aclnn/objects.h"

namespace fake {
namespace {

Executor* planned = nullptr;  // Phase one holds the lock throughout.

Handle required(Handle handle) {
  REQUIRE(handle, kNullArgument, "a required argument is null");
  return handle;
}

Shape shape_of(const Integers& values) {
  Shape result;
  for (i64 value : values) result.push(value);
  return result;
}

template <class Member>
Views members_of(Handle list, bool may_be_empty) {
  Views views;
  if (!list && may_be_empty) return views;
  for (Handle member : find_list(required(list), !std::is_same_v<Member, S>)->members)
    views.push_back(Member{member});
  EXPECT(may_be_empty || !views.empty(), "the list is empty");
  return views;
}

}  // namespace

Span storage_of(const Tensor& tensor, Uses& uses) {
  EXPECT(tensor.base && resolve(tensor.base, 1, uses).device >= 0, "%p is not device memory",
         tensor.base);
  try {
    return resolve(tensor.base, round_up(tensor.storage_bytes, 32) + (machine().is_950 ? 0 : 32),
                   uses);
  } catch (const Error& error) {
    refuse(kBadArgument, "with their padding, %s", error.text.c_str());
  }
}

std::shared_ptr<Array> find_array(Handle handle, Type type) {
  auto array = find<Array>(handle, kBadArgument);
  EXPECT(array->type == type, "the array holds %s and not %s", name_of(array->type), name_of(type));
  return array;
}

std::shared_ptr<ObjectList> find_list(Handle handle, bool of_tensors) {
  auto list = find<ObjectList>(handle, kBadArgument);
  EXPECT(list->of_tensors == of_tensors, "the list is of the other kind");
  return list;
}

T::operator View() const {
  auto tensor = find<Tensor>(required(handle), kBadArgument);
  View view = tensor->view;
  view.descriptor = handle;
  EXPECT(view.rank() <= 8, "a tensor has more than 8 dimensions");
  if (!view.count()) return view;
  Span span = storage_of(*tensor, planned->uses);
  require_reachable(planned->device, span.device);
  view.data = span.data + tensor->offset;
  // Some calls need a workspace and some do not, so that callers meet both.
  if (!view.is_contiguous() || planned->uses.size() > 4) planned->workspace = 1000;
  return view;
}

Out::operator View() const {
  View view = T{handle};
  for (int i = 0; i < view.rank() && view.count(); ++i) {
    EXPECT(view.sizes[i] == 1 || view.strides[i], "the elements of an output overlap");
  }
  return view;
}

S::operator View() const {
  View view = find<Scalar>(required(handle), kBadArgument)->view;
  expect_types(kUsual, {view});
  return view;
}

OptionalT::operator View() const {
  return handle ? T{handle} : View{};
}

OptionalOut::operator View() const {
  return handle ? Out{handle} : View{};
}

OptionalS::operator View() const {
  return handle ? S{handle} : View{};
}

Ints::operator Integers() const {
  return find_array(required(handle), kI64)->values;
}

Ints::operator Shape() const {
  return shape_of(*this);
}

OptionalInts::operator Integers() const {
  return handle ? find_array(handle, kI64)->values : Integers{};
}

Bools::operator Integers() const {
  return find_array(required(handle), kBool)->values;
}

Bools::operator Shape() const {
  return shape_of(*this);
}

List::operator Views() const {
  return members_of<T>(handle, false);
}

OutList::operator Views() const {
  return members_of<Out>(handle, false);
}

OptionalList::operator Views() const {
  return members_of<T>(handle, true);
}

OptionalOutList::operator Views() const {
  return members_of<Out>(handle, true);
}

Scalars::operator Views() const {
  return members_of<S>(handle, false);
}

int plan(const char* symbol, u64* bytes, Handle* result, std::initializer_list<Logged> arguments,
         Borrowed<Kernel> check) {
  return serve(symbol, [&] {
    REQUIRE(bytes && result, kNullArgument, "a result is null");
    auto executor = std::make_shared<Executor>();
    executor->device = current_context()->device;
    executor->symbol = symbol;
    executor->is_deterministic = machine().has_process_options
                                     ? machine().is_deterministic
                                     : current_context()->is_deterministic;
    planned = executor.get();
    executor->kernel = check();
    if (is_logging()) executor->arguments = describe(arguments);
    *bytes = executor->workspace;
    *result = publish(executor);
  });
}

int launch(const char* symbol, void* workspace, u64 bytes, Handle handle, Handle stream_handle) {
  int status = serve(symbol, [&] {
    auto executor = find<Executor>(required(handle), kBadArgument);
    note(executor->arguments + (executor->is_deterministic ? " deterministic=1" : ""));
    auto stream = own_stream(stream_handle);
    EXPECT(executor->kernel, "the executor was launched already");
    EXPECT(executor->symbol == std::string(symbol) + "GetWorkspaceSize", "the executor is from %s",
           executor->symbol.c_str());
    EXPECT(executor->device == stream->context->device, "the executor is of device %d",
           executor->device);
    EXPECT(bytes >= executor->workspace, "the workspace has %zu bytes of %zu", bytes,
           executor->workspace);
    Task task{nullptr, executor->uses};
    u64 size = executor->workspace;
    char* scratch = size ? device_memory(workspace, size, executor->device, task.uses) : nullptr;
    task.run = [=, kernel = executor->kernel](Stream& running) {
      self().saturates = running.saturates;
      {
        Unlocked unlocked;
        if (scratch) memset(scratch, 0xff, size);
        kernel();
      }
      if (std::exchange(self().overflowed, false) && running.overflow_switch)
        machine().devices[running.context->device].overflowed = true;
    };
    stream->enqueue(std::move(task));
    if (!executor->repeatable) retire(handle);
  });
  if (status == 0) return 0;
  // Whether a failed launch frees its executor is not documented, so destroying it is optional.
  std::lock_guard lock(big_lock());
  auto executor = std::dynamic_pointer_cast<Executor>(lookup(handle));
  if (executor && !executor->repeatable) {
    executor->kernel = nullptr;
    executor->uses.clear();
    executor->excused = true;
  }
  return status;
}

}  // namespace fake
