// For bare_loop.py: collectives with nothing but barriers and reads of the peers' buffers. They
// check nothing, have no deadline, and never sleep.
#include <sched.h>

#include <atomic>
#include <bit>
#include <cstdint>
#include <cstring>

namespace {

enum Op { kAllReduce, kAllGather, kReduceScatter, kAllToAll, kBarrier };

struct Call {
  int64_t op, rank, ranks, yields, is_bfloat16;
  int64_t bytes;   // Of the larger buffer.
  int64_t stride;  // From a buffer of one rank to the same buffer of the next.
  std::atomic<int64_t>* arrivals;
  char* output;  // Rank 0's.
  char* source;
};

void barrier(const Call& call) {
  const int64_t all = (call.arrivals->fetch_add(1) / call.ranks + 1) * call.ranks;
  while (call.arrivals->load() < all) {
    if (call.yields) sched_yield();
  }
}

void convert(float& to, float from) {
  to = from;
}
void convert(float& to, uint16_t from) {
  to = std::bit_cast<float>(uint32_t{from} << 16);
}
void convert(uint16_t& to, float from) {
  const auto bits = std::bit_cast<uint32_t>(from);
  to = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <int kCount, typename T>
void sum_block(const Call& call, T* to, const char* from) {
  float total[kCount] = {};
  for (int rank = 0; rank < call.ranks; ++rank, from += call.stride) {
    for (int i = 0; i < kCount; ++i) {
      float value;
      convert(value, reinterpret_cast<const T*>(from)[i]);
      total[i] += value;
    }
  }
  for (int i = 0; i < kCount; ++i) convert(to[i], total[i]);
}

template <typename T>
void sum(const Call& call, T* to, const char* from, int64_t bytes) {
  const int64_t count = bytes / sizeof(T);
  int64_t i = 0;
  for (; i + 64 <= count; i += 64) sum_block<64>(call, to + i, from + i * sizeof(T));
  for (; i < count; ++i) sum_block<1>(call, to + i, from + i * sizeof(T));
}

}  // namespace

extern "C" void run(const Call& call) {
  const int64_t share = call.bytes / call.ranks, mine = call.rank * share;
  char* output = call.output + call.rank * call.stride;
  barrier(call);
  if (call.op == kAllReduce || call.op == kReduceScatter) {
    char* to = call.op == kAllReduce ? output + mine : output;
    call.is_bfloat16 ? sum(call, reinterpret_cast<uint16_t*>(to), call.source + mine, share)
                     : sum(call, reinterpret_cast<float*>(to), call.source + mine, share);
    barrier(call);
  }
  if (call.op == kReduceScatter || call.op == kBarrier) return;
  for (int turn = call.op == kAllReduce; turn < call.ranks; ++turn) {
    const int64_t peer = (call.rank + turn) % call.ranks;
    const int64_t offset = call.op == kAllReduce ? peer * share : call.op == kAllToAll ? mine : 0;
    std::memcpy(output + peer * share, call.source + peer * call.stride + offset, share);
  }
  barrier(call);
}
