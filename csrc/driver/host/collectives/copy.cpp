#include "driver/host/collectives/copy.h"

#include <cstdint>
#include <cstring>
#include <fstream>

#include "util/round_up.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace npu::host {

#if defined(__x86_64__)
namespace {

constexpr size_t kLine = 64, kPrefetchBytes = 2048;
constexpr size_t kShortestStream = 64 << 10;

[[gnu::target("avx2")]] void stream_lines(std::byte* to, const std::byte* from, size_t bytes) {
  for (size_t done = 0; done < bytes; done += kLine) {
    const auto* in = reinterpret_cast<const __m256i*>(from + done);
    auto* out = reinterpret_cast<__m256i*>(to + done);
    // The processor's own prefetcher stops at the end of each page.
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(in) + kPrefetchBytes));
    const __m256i low = _mm256_loadu_si256(in), high = _mm256_loadu_si256(in + 1);
    _mm256_stream_si256(out, low);
    _mm256_stream_si256(out + 1, high);
  }
  _mm_sfence();  // Atomics do not order these stores.
}

// The cache that one core can use. sysconf gives that of the whole socket.
size_t last_cache_bytes() {
  size_t kibibytes = 0;
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index3/size") >> kibibytes;
  return kibibytes << 10;
}

bool overflows_cache(size_t footprint) {
  static const size_t cache = __builtin_cpu_supports("avx2") ? last_cache_bytes() : 0;
  return cache > 0 && footprint > cache / 2;  // Other programs want some of it too.
}

}  // namespace
#endif

void copy_part(void* destination, const void* source, size_t bytes,
               [[maybe_unused]] size_t footprint) {
  auto* to = static_cast<std::byte*>(destination);
  const auto* from = static_cast<const std::byte*>(source);
  size_t done = 0;
#if defined(__x86_64__)
  if (bytes >= kShortestStream && overflows_cache(footprint)) {
    const auto address = reinterpret_cast<uintptr_t>(to);
    const size_t head = round_up(address, kLine) - address, body = (bytes - head) / kLine * kLine;
    std::memcpy(to, from, head);
    stream_lines(to + head, from + head, body);
    done = head + body;
  }
#endif
  if (done < bytes) std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace npu::host
