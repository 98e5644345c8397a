#include "distributed/bootstrap/store_frames.h"

#include <c10/util/Backtrace.h>
#include <c10/util/Logging.h>
#include <torch/csrc/utils/cpp_stacktraces.h>

namespace npu::hccl {
namespace {

thread_local int frameless_depth = 0;

c10::Backtrace fetch_frames() {
  if (frameless_depth == 0) return c10::get_lazy_backtrace(/*frames_to_skip=*/1);  // The default.
  return std::make_shared<c10::PrecomputedLazyValue<std::string>>(
      "(TORCH_SHOW_CPP_STACKTRACES=1 shows the frames)");
}

}  // namespace

WithoutFrames::WithoutFrames() {
  ++frameless_depth;
}

WithoutFrames::~WithoutFrames() {
  --frameless_depth;
}

void install_frame_filter() {
  // With that setting the user wants frames, and PyTorch has installed a hook of its own.
  if (!torch::get_cpp_stacktraces_enabled())
    c10::SetStackTraceFetcher(std::function<c10::Backtrace()>(fetch_frames));
}

}  // namespace npu::hccl
