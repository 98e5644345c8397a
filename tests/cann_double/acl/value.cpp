// Streams that write a word of device memory, or wait for one.
#include "core/device.h"

namespace fake {
namespace {

u64* word_at(void* address, const Stream& stream, Task& task) {
  REQUIRE(!machine().is_first_generation, kUnsupported, "this product has no operations on values");
  REQUIRE(reinterpret_cast<u64>(address) % 8 == 0, kUnaligned, "%p is not 8-aligned", address);
  return reinterpret_cast<u64*>(device_memory(address, 8, stream.context->device, task.uses));
}

}  // namespace

API aclrtValueWrite(void* address, u64 value, u32 flags, Handle handle) {
  return serve(__func__, [&] {
    auto stream = own_stream(handle);
    REQUIRE(flags == 0, kParameter, "the reserved flags are not 0");
    Task task;
    task.run = [=, word = word_at(address, *stream, task)](Stream&) { *word = value; };
    stream->enqueue(std::move(task));
  });
}

API aclrtValueWait(void* address, u64 value, u32 mode, Handle handle) {
  return serve(__func__, [&] {
    auto stream = own_stream(handle);
    REQUIRE(mode <= 3, kParameter, "there is no comparison %u", mode);
    Task task;
    task.run = [=, word = word_at(address, *stream, task)](Stream& running) {
      running.block([&] {
        bool holds[] = {i64(*word - value) >= 0, *word == value, (*word & value) != 0,
                        ~(*word | value) != 0};
        return holds[mode];
      });
    };
    stream->enqueue(std::move(task));
  });
}

}  // namespace fake
