#pragma once

#include "core/device.h"
#include "hccl/mesh.h"

namespace fake {

// Messages on one lane between two ranks keep their order.
enum class Lane { kHello, kLink, kPeerLink, kCounts, kCollective, kSent, kReceiving };

struct Letter {
  u32 peer;
  Lane lane;
  std::string text = {};
};

// What communicators with one buffer name share.
struct NamedBuffer {
  Handle stream = nullptr;  // Of its first use.
};

struct Communicator : Object, std::enable_shared_from_this<Communicator> {
  static constexpr auto kName = "communicator";
  using Wait = std::function<void(Borrowed<bool> ready)>;

  u32 size() const { return members.size(); }
  bool suspended() const { return suspended_by_call || aborts != machine().devices[device].aborts; }

  // Posts `out`, and fills in the text of each of `in`.
  void exchange(std::vector<Letter> out, std::vector<Letter>& in, const Wait& wait_for);
  // The same on the caller's thread, up to the connect timeout.
  std::vector<Letter> meet(const std::vector<Letter>& out);
  // The same in a task, up to the execution timeout.
  void exchange_on(Stream& stream, std::vector<Letter> out, std::vector<Letter>& in);
  void enqueue(Stream& stream, Task task);
  // Holds the caller until the stream has run all its work and all ranks have come.
  void synchronize_ranks(Stream& stream);
  [[noreturn]] void disagree(u32 peer, const std::string& mine, const std::string& theirs);

  std::shared_ptr<Mesh> mesh;
  std::vector<u32> members;  // Ranks of the mesh.
  u32 rank = 0;
  int device = 0;
  u64 id = 0;
  u64 resumes = 0;
  u64 aborts = 0;  // The device's count when it was made or last resumed.
  std::string name;
  std::shared_ptr<NamedBuffer> named_buffer;
  bool deterministic = false;
  u64 reductions = 0;
  double execution_seconds = 0;
  double connect_seconds = 0;
  std::set<std::string> links;
  std::set<u64> unnamed_split_ids;
  std::weak_ptr<Communicator> parent;
  u64 split_id = 0;
  bool is_split = false;
  int queued = 0;
  int async_error = 0;
  bool running = false;
  bool connecting = false;
  bool synchronizing = false;  // A call is waiting for its stream.
  bool link_failed = false;
  bool suspended_by_call = false;
  bool destroyed = false;
};

// Refuses a second HCCL call on the thread's device while this one lasts.
class DeviceTurn {
 public:
  DeviceTurn();
  DeviceTurn(const DeviceTurn&) = delete;
  ~DeviceTurn() { device_.hccl_call = nullptr; }

 private:
  Device& device_;
};

std::shared_ptr<Communicator> find_communicator(Handle handle);
// Also refuses one that is suspended, broken or of another device.
std::shared_ptr<Communicator> usable_communicator(Handle handle);

}  // namespace fake
