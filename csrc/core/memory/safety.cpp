#include "core/memory/safety.h"

#include "core/memory/allocator.h"
#include "core/runtime/errors.h"
#include "core/runtime/stream_capture.h"

namespace npu {
namespace {

// The tensor's extent, if the access is to happen now.
std::optional<Extent> admit(const at::Tensor& tensor, Access access, std::string_view reader) {
  std::optional<Extent> extent = Extent::of(tensor);
  if (!extent) return std::nullopt;
  if (const auto capture = StreamCapture::of(current_stream(tensor.device().index()))) {
    capture->will_use(tensor, *extent, access);
    return std::nullopt;
  }
  check_access(*extent, access, reader);
  return extent;
}

}  // namespace

void refuse_unsafe(const at::Tensor& tensor, std::string_view reader) {
  admit(tensor, Access::kRead, reader);
}

void mark_safe(const at::Tensor& tensor) {
  if (const auto extent = admit(tensor, Access::kOverwrite, /*reader=*/"")) {
    allocator().mark_safe(*extent);
  }
}

void check_access(const Extent& extent, Access access, std::string_view reader) {
  const c10::IntArrayRef sizes = extent.sizes;
  if (StreamCapture::will_restore(extent)) {
    raise(graph_error(Code::kUnavailable, "Work outside a capture cannot use a tensor that the ",
                      "capture has written, here one of size ", sizes,
                      ": the host driver restores ",
                      "it only when the capture ends. Do this work afterwards, or make its stream ",
                      "wait for the captured one, so that it becomes part of the graph."));
  }
  if (access != Access::kRead || allocator().is_safe(extent)) return;
  raise(framework_error(Code::kValue, "There is unsafe data in an input of ", reader,
                        ": the tensor of size ", sizes, " is from before the device's recovery, ",
                        "in whole or in part. Overwrite it, as with copy_(), or vouch for it with ",
                        "torch_npu.npu._recovery.update_npu_tensor_to_safe()."));
}

bool is_safe(const at::Tensor& tensor) {
  const auto extent = Extent::of(tensor);
  return !extent || allocator().is_safe(*extent);
}

void mark_storage_safe(const at::Tensor& tensor) {
  if (!tensor.is_privateuseone() || !tensor.has_storage()) return;
  allocator().mark_safe(
      tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get());
}

}  // namespace npu
