#include "hccl/communicator.h"

#include <unistd.h>

#include <cmath>

namespace fake {

void Communicator::exchange(std::vector<Letter> out, std::vector<Letter>& in,
                            const Wait& wait_for) {
  auto channel = [base = id + (resumes << 8)](const Letter& letter) {
    return base + static_cast<u64>(letter.lane);
  };
  auto wires = mesh;
  for (auto& letter : out)
    wires->post(members[letter.peer], channel(letter), std::move(letter.text));
  for (auto& letter : in) {
    auto& inbox = wires->inbox(members[letter.peer], channel(letter));
    wait_for([&] { return !inbox.empty() && wires->flushed(members[letter.peer]); });
    letter.text = std::move(inbox.front());
    inbox.pop_front();
  }
}

std::vector<Letter> Communicator::meet(const std::vector<Letter>& out) {
  auto in = out;
  Deadline deadline = after(connect_seconds);
  exchange(out, in, [&](const auto& ready) {
    connecting = true;
    link_failed = !wait([&] { return destroyed || ready(); }, deadline);
    connecting = false;
    if (destroyed) announce();
    if (destroyed) fail(kHcclUnavailable, "the communicator was destroyed while connecting");
    if (link_failed) fail(kHcclTimeout, "not all ranks came before the connect timeout");
  });
  return in;
}

void Communicator::exchange_on(Stream& stream, std::vector<Letter> out, std::vector<Letter>& in) {
  if (running) {
    async_error = kHcclRemote;
    refuse(kAiCpuFault, "two operations of one communicator run at once on different streams");
  }
  running = true;
  std::shared_ptr<void> reset(nullptr, [&](void*) { running = false; });
  double seconds = std::fmod(execution_seconds, 1 << 16);  // The kernel's field has 16 bits.
  Deadline deadline = after(seconds);
  exchange(std::move(out), in, [&](const auto& ready) {
    if (!stream.block(ready, deadline))
      fail(kCollectiveTimeout, "a peer did not come within %g s", seconds);
  });
}

void Communicator::enqueue(Stream& stream, Task task) {
  if (destroyed) fail(kHcclUnavailable, "the communicator was destroyed during the call");
  if (suspended()) fail(kHcclSuspended, "the communicator was suspended during the call");
  if (named_buffer) {
    if (!named_buffer->stream) named_buffer->stream = stream.handle;
    REQUIRE(named_buffer->stream == stream.handle, kHcclParameter,
            "the users of a named buffer must share one stream");
  }
  task.leave = [alive = shared_from_this()](int) { --alive->queued; };
  stream.enqueue(std::move(task));
  ++queued;
}

void Communicator::synchronize_ranks(Stream& stream) {
  enqueue(stream, {[self = shared_from_this()](Stream& running) {
            std::vector<Letter> letters;
            for (u32 peer = 0; peer < self->size(); ++peer) {
              if (peer != self->rank) letters.push_back({peer, Lane::kCounts});
            }
            self->exchange_on(running, letters, letters);
          }});
  synchronizing = true;
  std::shared_ptr<void> reset(nullptr, [&](void*) { synchronizing = false; });
  try {
    // On the host, a timeout of 0 has no special meaning.
    stream.synchronize(after(execution_seconds + number_setting("CANN_DOUBLE_HOST_GRACE", 5)));
  } catch (const Error& error) {
    fail(kHcclRuntime, "synchronizing the stream gave %d: %s", error.code, error.text.c_str());
  }
}

void Communicator::disagree(u32 peer, const std::string& mine, const std::string& theirs) {
  async_error = kHcclRemote;
  refuse(kAiCpuFault, "rank %u has [%s] and rank %u has [%s]", rank, mine.c_str(), peer,
         theirs.c_str());
}

DeviceTurn::DeviceTurn() : device_(device_at(current_context()->device)) {
  REQUIRE(!device_.hccl_call, kHcclUnavailable, "another thread is in %s on this device",
          device_.hccl_call);
  device_.hccl_call = self().symbol;
  // Without this gap the lock would put racing callers in order, and hide them.
  Unlocked unlocked;
  usleep(20);
}

std::shared_ptr<Communicator> find_communicator(Handle handle) {
  REQUIRE(handle, kHcclNull, "the communicator is null");
  return find<Communicator>(handle, kHcclParameter);
}

std::shared_ptr<Communicator> usable_communicator(Handle handle) {
  auto communicator = find_communicator(handle);
  REQUIRE(communicator->device == current_context()->device, kHcclParameter,
          "the communicator is of device %d, and this thread is not", communicator->device);
  REQUIRE(!communicator->suspended(), kHcclSuspended, "the communicator is suspended");
  if (communicator->link_failed) fail(kHcclTimeout, "an earlier call timed out while connecting");
  return communicator;
}

}  // namespace fake
