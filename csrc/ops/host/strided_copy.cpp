// A plain loop, since it runs on a stream's worker, where ATen could start threads or want the GIL.
#include <cstring>

#include "core/runtime/stream.h"
#include "driver/host/runtime/stream.h"
#include "ops/common/stream_copy.h"

namespace npu::ops {
namespace {

class StridedCopy final : public host::Task {
 public:
  StridedCopy(const at::Tensor& destination, const at::Tensor& source)
      : to_(static_cast<std::byte*>(destination.mutable_data_ptr())),
        from_(static_cast<const std::byte*>(source.const_data_ptr())),
        run_(source.element_size()) {
    for (int64_t dim = source.dim() - 1; dim >= 0; --dim) {
      const Dimension next{source.size(dim), destination.stride(dim) * source.element_size(),
                           source.stride(dim) * source.element_size()};
      if (dimensions_.empty() && next.to_step == run_ && next.from_step == run_) {
        run_ *= next.size;
      } else if (next.size != 1) {
        dimensions_.push_back(next);
      }
    }
  }

  bool advance(host::Deadline) noexcept override {
    copy(to_, from_, dimensions_.size());
    return true;
  }

 private:
  struct Dimension {
    int64_t size, to_step, from_step;
  };

  void copy(std::byte* to, const std::byte* from, size_t depth) const {
    if (depth == 0) return void(std::memcpy(to, from, run_));
    const auto [size, to_step, from_step] = dimensions_[depth - 1];
    for (int64_t i = 0; i < size; ++i) copy(to + i * to_step, from + i * from_step, depth - 1);
  }

  std::byte* const to_;
  const std::byte* const from_;
  int64_t run_;                        // Bytes that lie together on both sides.
  std::vector<Dimension> dimensions_;  // The others, innermost first.
};

}  // namespace

void enqueue_host_copy(c10::Stream stream, const at::Tensor& destination,
                       const at::Tensor& source) {
  static_cast<host::Stream&>(driver_stream(stream))
      .enqueue(std::make_unique<StridedCopy>(destination, source));
}

}  // namespace npu::ops
