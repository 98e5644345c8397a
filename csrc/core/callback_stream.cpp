#include "core/callback_stream.h"

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <array>

#include "core/memory/allocator.h"
#include "core/runtime/event.h"
#include "core/runtime/runtime_options.h"

namespace npu {
namespace {

// Leased at their first use and for good. Until then 0, which is the default stream.
struct CallbackPool {
  std::array<std::atomic<c10::StreamId>, kStreamPoolSize> ids{};
  std::atomic<unsigned> turn{0};
};

std::array<CallbackPool, kMaxDevices> callback_pools;

bool is_callback_stream(c10::Stream stream) {
  return stream.id() > kStreamPoolSize && stream.device().has_index() &&
         std::ranges::any_of(callback_pools[stream.device_index()].ids,
                             [&](const auto& id) { return id == stream.id(); });
}

void record_on_callback_stream(const c10::IValue& operand) {
  if (operand.isList()) {
    for (const c10::IValue& each : operand.toListRef()) record_on_callback_stream(each);
  }
  if (!operand.isTensor() || !operand.toTensor().has_storage()) return;
  const c10::Storage& storage = operand.toTensor().storage();
  if (storage.device_type() != kNpu) return;
  const c10::Stream stream = current_stream(storage.device().index());
  if (is_callback_stream(stream)) allocator().recordStream(storage.data_ptr(), stream);
}

std::unique_ptr<at::ObserverContext> record_callback_operands(const at::RecordFunction& call) {
  for (const c10::IValue& operand : call.inputs()) record_on_callback_stream(operand);
  return nullptr;
}

}  // namespace

c10::Stream callback_stream(DeviceIndex device) {
  const c10::Stream caller = current_stream(device);
  CallbackPool& pool = callback_pools[caller.device_index()];
  std::atomic<c10::StreamId>& id = pool.ids[pool.turn++ % runtime_options().streams_per_device];
  if (c10::StreamId none = 0; id == none) {
    auto lease = std::make_unique<StreamLease>(caller.device_index());
    if (id.compare_exchange_strong(none, lease->get().id())) (void)lease.release();
  }
  const c10::Stream stream(c10::Stream::UNSAFE, caller.device(), id);
  Event(caller).block(stream);
  return stream;
}

void follow_callback_stream(c10::Stream current) {
  thread_local std::optional<at::CallbackHandle> observer;
  if (is_callback_stream(current) == observer.has_value()) return;
  if (observer) return at::removeCallback(*std::exchange(observer, std::nullopt));
  observer = at::addThreadLocalCallback(at::RecordFunctionCallback(record_callback_operands)
                                            .needsInputs(true)
                                            .scopes({at::RecordScope::FUNCTION}));
}

}  // namespace npu
