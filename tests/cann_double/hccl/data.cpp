// Collectives and point to point. In a collective each rank sends each peer one message: what it
// thinks the operation is, a NUL, and the bytes for that peer.
#include <cstring>
#include <utility>

#include "core/numbers.h"
#include "hccl/communicator.h"

namespace fake {
namespace {

constexpr int kNoOp = -1;
enum { kSum, kProduct, kMax, kMin };

struct Piece {
  char* data = nullptr;
  u64 size = 0;
};

Type element_type(int code) {
  static constexpr Type kByCode[] = {kI8,  kI16, kI32, kF16, kF32, kI64,
                                     kU64, kU8,  kU16, kU32, kF64, kBF16};
  if (machine().is_950 && code >= 14 && code <= 17) return kE4M3;
  REQUIRE(code >= 0 && code <= 11 && !(code == 11 && machine().is_first_generation),
          kHcclUnsupported, "data type %d is not supported", code);
  return kByCode[code];
}

Piece piece_of(const void* buffer, u64 offset, u64 count, Type type, Uses& uses) {
  REQUIRE(count < 1ul << 35, kHcclParameter, "the count %zu is too large", count);
  if (count == 0) return {};
  REQUIRE(buffer, kHcclNull, "a buffer is null");
  u64 size = count * size_of(type);
  return {device_memory(static_cast<const char*>(buffer) + offset * size_of(type), size,
                        current_context()->device, uses),
          size};
}

std::string message(const std::string& signature, Piece piece) {
  std::string text = signature + '\0';
  if (piece.size) text.append(piece.data, piece.size);
  return text;
}

// Gives the bytes of the letter, if its sender agrees with this rank.
const char* open_letter(Communicator& communicator, const Letter& letter,
                        const std::string& signature) {
  if (signature != letter.text.c_str())
    communicator.disagree(letter.peer, signature, letter.text.c_str());
  return letter.text.data() + signature.size() + 1;
}

constexpr u64 kLargeAlgorithm = 64 << 10;

class Collective {
 public:
  Collective(Handle communicator, Handle stream, int type_code, int op = kNoOp)
      : communicator_(usable_communicator(communicator)),
        stream_(own_stream(stream)),
        type_(element_type(type_code)),
        op_(op) {
    REQUIRE(stream, kHcclNull, "the stream is null");
    to.resize(size());
    from.resize(size());
    agree_on("dtype", type_code);
  }

  u32 size() const { return communicator_->size(); }
  u32 rank() const { return communicator_->rank; }
  void agree_on(const char* name, u64 value) {
    arguments_ += format("%s%s=%zu", arguments_.empty() ? "" : " ", name, value);
  }

  void reduces(bool uneven = false) {
    REQUIRE(op_ >= kSum && op_ <= kMin, kHcclParameter, "there is no reduction %d", op_);
    bool wide = (type_ == kU64 || type_ == kF64) && machine().is_950 && !uneven;
    bool usual = type_ == kI8 || type_ == kI16 || type_ == kI32 || type_ == kF16 || type_ == kF32 ||
                 type_ == kBF16 ||
                 (type_ == kI64 && (!uneven || machine().is_950 || machine().is_a3));
    REQUIRE(usual || wide, kHcclUnsupported, "%s cannot be reduced here", name_of(type_));
    REQUIRE(op_ != kProduct || !(uneven || type_ == kI16 || type_ == kBF16), kHcclUnsupported,
            "there is no product of %s here", name_of(type_));
    agree_on("op", op_);
    agree_on("deterministic", communicator_->deterministic);
    if (communicator_->deterministic) algorithm_ += " deterministic";
  }

  bool is_root(u32 root) {
    REQUIRE(root < size(), kHcclParameter, "there is no root %u of %u", root, size());
    agree_on("root", root);
    return root == rank();
  }

  Piece piece(const void* buffer, u64 offset, u64 count) {
    REQUIRE(op_ == kNoOp || reinterpret_cast<u64>(buffer) % size_of(type_) == 0, kHcclParameter,
            "%p is not aligned to its elements", buffer);
    return piece_of(buffer, offset, count, type_, task_.uses);
  }
  // The same piece for each rank, consecutive pieces, and pieces by table.
  std::vector<Piece> same(const void* buffer, u64 count) {
    return {size(), piece(buffer, 0, count)};
  }
  std::vector<Piece> even(const void* buffer, u64 count) {
    std::vector<Piece> pieces;
    for (u32 i = 0; i < size(); ++i) pieces.push_back(piece(buffer, i * count, count));
    return pieces;
  }
  std::vector<Piece> uneven(const void* buffer, const u64* counts, const u64* offsets) {
    REQUIRE(counts && offsets, kHcclNull, "the counts or offsets are null");
    std::vector<Piece> pieces;
    for (u32 i = 0; i < size(); ++i) pieces.push_back(piece(buffer, offsets[i], counts[i]));
    return pieces;
  }

  void forbid_aliasing(const void* send, const void* receive) const {
    bool aliased = send && send == receive;
    for (Piece a : to) {
      for (Piece b : from)
        aliased |= a.size && b.size && a.data < b.data + b.size && b.data < a.data + a.size;
    }
    REQUIRE(!aliased, kHcclParameter, "the send and receive buffers overlap");
  }

  void launch(u64 count) {
    agree_on("count", count);
    if (count * size_of(type_) >= kLargeAlgorithm) algorithm_ += " large";
    if (count) return launch();
    note(arguments_);
  }

  void launch() {
    note(arguments_);
    REQUIRE(to[rank()].size == from[rank()].size, kHcclParameter,
            "this rank sends itself %zu bytes and expects %zu", to[rank()].size, from[rank()].size);
    std::vector<Letter> signatures;
    for (u32 peer = 0; peer < size(); ++peer) {
      auto [up, down] =
          peer > rank() ? std::pair(to[peer], from[peer]) : std::pair(from[peer], to[peer]);
      if (peer != rank())
        signatures.push_back(
            {peer, Lane::kLink,
             format("%s %s bytes=%zu/%zu", self().symbol, arguments_.c_str(), up.size, down.size)});
    }
    if (!communicator_->links.count(algorithm_)) link(signatures);
    if (is_staged) communicator_->synchronize_ranks(*stream_);
    bool reorders = op_ != kNoOp && !communicator_->deterministic &&
                    number_setting("CANN_DOUBLE_REORDER", 0) != 0;
    size_t first = reorders ? communicator_->reductions++ % size() : 0;
    // HCCL itself compares nothing after an algorithm's first use.
    if (number_setting("CANN_DOUBLE_UNCHECKED", 0) != 0) {
      for (auto& signature : signatures) signature.text.erase(0, signature.text.rfind(" bytes="));
    }
    task_.run = [=, communicator = communicator_, to = to, from = from, type = type_,
                 op = op_](Stream& stream) {
      std::vector<Letter> out, in;
      for (auto& signature : signatures) {
        out.push_back(
            {signature.peer, Lane::kCollective, message(signature.text, to[signature.peer])});
        in.push_back({signature.peer, Lane::kCollective});
      }
      auto own = message("", to[communicator->rank]);
      communicator->exchange_on(stream, std::move(out), in);
      std::vector<const char*> parts(to.size(), own.data() + 1);
      for (size_t i = 0; i < in.size(); ++i)
        parts[in[i].peer] = open_letter(*communicator, in[i], signatures[i].text);
      Unlocked unlocked;
      for (size_t step = 0; step < parts.size(); ++step) {
        size_t peer = (first + step) % parts.size();
        if (!from[peer].size) continue;
        if (op == kNoOp || step == 0) {
          memcpy(from[peer].data, parts[peer], from[peer].size);
        } else {
          std::string aligned(parts[peer], from[peer].size);
          reduce_into(from[peer].data, aligned.data(), from[peer].size / size_of(type), type, op);
        }
      }
    };
    communicator_->enqueue(*stream_, std::move(task_));
  }

  std::vector<Piece> to, from;  // By peer.
  bool is_staged = false;

 private:
  void link(const std::vector<Letter>& mine) {
    auto theirs = communicator_->meet(mine);
    for (size_t i = 0; i < mine.size(); ++i) {
      REQUIRE(mine[i].text == theirs[i].text, kHcclParameter,
              "rank %u has [%s] and rank %u has [%s]", rank(), mine[i].text.c_str(), mine[i].peer,
              theirs[i].text.c_str());
    }
    communicator_->links.insert(algorithm_);
  }

  std::shared_ptr<Communicator> communicator_;
  std::shared_ptr<Stream> stream_;
  DeviceTurn turn_;
  Type type_;
  int op_;
  std::string arguments_;
  std::string algorithm_ = self().symbol;
  Task task_;
};

struct Item {
  int receives;
  void* buffer;
  u64 count;
  int type;
  u32 peer;
};

struct Transfer {
  bool receives;
  u32 peer;
  Piece piece;
  std::string signature;
};

// The first transfer with a peer links to it, and is compared with the peer's if they are a pair.
void link_peers(Communicator& communicator, const std::vector<Transfer>& transfers) {
  std::vector<Letter> mine;
  std::set<std::string> fresh;
  for (auto& transfer : transfers) {
    auto link = std::to_string(transfer.peer);
    if (communicator.links.count(link) || !fresh.insert(link).second) continue;
    mine.push_back(
        {transfer.peer, Lane::kPeerLink, (transfer.receives ? "<" : ">") + transfer.signature});
  }
  auto theirs = communicator.meet(mine);
  for (size_t i = 0; i < mine.size(); ++i) {
    auto &a = mine[i].text, &b = theirs[i].text;
    REQUIRE(a[0] == b[0] || a.substr(1) == b.substr(1), kHcclParameter,
            "rank %u has [%s] and rank %u has [%s]", communicator.rank, &a[1], mine[i].peer, &b[1]);
    communicator.links.insert(std::to_string(mine[i].peer));
  }
}

void transfer(const std::vector<Item>& items, Handle handle, Handle stream_handle) {
  auto communicator = usable_communicator(handle);
  DeviceTurn turn;
  REQUIRE(stream_handle, kHcclNull, "the stream is null");
  auto stream = own_stream(stream_handle);
  Task task;
  std::vector<Transfer> transfers;
  for (const Item& item : items) {
    REQUIRE(item.receives == 0 || item.receives == 1, kHcclParameter, "there is no kind %d",
            item.receives);
    REQUIRE(item.peer < communicator->size() && item.peer != communicator->rank, kHcclParameter,
            "rank %u cannot have the peer %u", communicator->rank, item.peer);
    Piece piece = piece_of(item.buffer, 0, item.count, element_type(item.type), task.uses);
    if (item.count)
      transfers.push_back({item.receives == 1, item.peer, piece,
                           format("dtype=%d count=%zu", item.type, item.count)});
  }
  note(format("items=%zu", items.size()));
  if (transfers.empty()) return;
  link_peers(*communicator, transfers);
  task.run = [=](Stream& running) {
    std::vector<Letter> out, in;
    for (auto& [receives, peer, piece, signature] : transfers) {
      out.push_back({peer, receives ? Lane::kReceiving : Lane::kSent,
                     message(signature, receives ? Piece{} : piece)});
      in.push_back({peer, receives ? Lane::kSent : Lane::kReceiving});
    }
    communicator->exchange_on(running, std::move(out), in);
    for (size_t i = 0; i < in.size(); ++i) {
      const char* bytes = open_letter(*communicator, in[i], transfers[i].signature);
      if (transfers[i].receives) memcpy(transfers[i].piece.data, bytes, transfers[i].piece.size);
    }
  };
  communicator->enqueue(*stream, std::move(task));
}

thread_local int group_depth = 0;
thread_local std::map<std::pair<Handle, Handle>, std::vector<Item>> grouped;

void transfer_or_group(Item item, Handle communicator, Handle stream) {
  if (!group_depth) return transfer({item}, communicator, stream);
  note("grouped=1");
  grouped[{communicator, stream}].push_back(item);
}

}  // namespace

API HcclAllReduce(void* send, void* receive, u64 count, int type, int op, Handle communicator,
                  Handle stream) {
  return serve(__func__, [&] {
    Collective call(communicator, stream, type, op);
    call.reduces();
    call.to = call.same(send, count);
    call.from = call.same(receive, count);
    call.launch(count);
  });
}

API HcclReduce(void* send, void* receive, u64 count, int type, int op, u32 root,
               Handle communicator, Handle stream) {
  return serve(__func__, [&] {
    Collective call(communicator, stream, type, op);
    call.reduces();
    REQUIRE(receive || !count, kHcclNull, "the receive buffer is null");
    if (call.is_root(root)) call.from = call.same(receive, count);
    call.to[root] = call.piece(send, 0, count);
    call.launch(count);
  });
}

API HcclBroadcast(void* buffer, u64 count, int type, u32 root, Handle communicator, Handle stream) {
  return serve(__func__, [&] {
    Collective call(communicator, stream, type);
    if (call.is_root(root)) call.to = call.same(buffer, count);
    call.from[root] = call.piece(buffer, 0, count);
    call.launch(count);
  });
}

API HcclAllGather(void* send, void* receive, u64 count, int type, Handle communicator,
                  Handle stream) {
  return serve(__func__, [&] {
    Collective call(communicator, stream, type);
    call.to = call.same(send, count);
    call.from = call.even(receive, count);
    call.launch(count);
  });
}

API HcclAllGatherV(void* send, u64 count, void* receive, const u64* counts, const u64* offsets,
                   int type, Handle communicator, Handle stream) {
  return serve(__func__, [&] {
    Collective call(communicator, stream, type);
    call.to = call.same(send, count);
    call.from = call.uneven(receive, counts, offsets);
    call.forbid_aliasing(send, receive);
    call.launch();
  });
}

API HcclReduceScatter(void* send, void* receive, u64 count, int type, int op, Handle communicator,
                      Handle stream) {
  return serve(__func__, [&] {
    Collective call(communicator, stream, type, op);
    call.reduces();
    call.to = call.even(send, count);
    call.from = call.same(receive, count);
    call.launch(count);
  });
}

API HcclReduceScatterV(void* send, const u64* counts, const u64* offsets, void* receive, u64 count,
                       int type, int op, Handle communicator, Handle stream) {
  return serve(__func__, [&] {
    Collective call(communicator, stream, type, op);
    call.reduces(true);
    call.to = call.uneven(send, counts, offsets);
    call.from = call.same(receive, count);
    call.forbid_aliasing(send, receive);
    call.launch();
  });
}

API HcclScatter(void* send, void* receive, u64 count, int type, u32 root, Handle communicator,
                Handle stream) {
  return serve(__func__, [&] {
    Collective call(communicator, stream, type);
    if (call.is_root(root)) call.to = call.even(send, count);
    call.from[root] = call.piece(receive, 0, count);
    call.launch(count);
  });
}

API HcclAlltoAll(void* send, u64 count, int type, void* receive, u64 receive_count,
                 int receive_type, Handle communicator, Handle stream) {
  return serve(__func__, [&] {
    Collective call(communicator, stream, type);
    REQUIRE(count == receive_count && type == receive_type, kHcclParameter,
            "the two counts or data types differ");
    call.to = call.even(send, count);
    call.from = call.even(receive, count);
    if (count) call.forbid_aliasing(send, receive);
    call.launch(count);
  });
}

API HcclAlltoAllV(void* send, const u64* counts, const u64* offsets, int type, void* receive,
                  const u64* receive_counts, const u64* receive_offsets, int receive_type,
                  Handle communicator, Handle stream) {
  return serve(__func__, [&] {
    Collective call(communicator, stream, type);
    REQUIRE(type == receive_type, kHcclParameter, "the two data types differ");
    call.to = call.uneven(send, counts, offsets);
    call.from = call.uneven(receive, receive_counts, receive_offsets);
    call.is_staged = number_setting("CANN_DOUBLE_STAGED", 0) != 0;
    call.forbid_aliasing(send, receive);
    call.launch();
  });
}

API HcclAlltoAllVC(void* send, const u64* counts, int type, void* receive, int receive_type,
                   Handle communicator, Handle stream) {
  return serve(__func__, [&] {
    Collective call(communicator, stream, type);
    REQUIRE(counts && type == receive_type, kHcclParameter,
            "the counts are null, or the two data types differ");
    for (u64 peer = 0, sent = 0, received = 0; peer < call.size(); ++peer) {
      u64 out = counts[call.rank() * call.size() + peer],
          in = counts[peer * call.size() + call.rank()];
      call.to[peer] = call.piece(send, std::exchange(sent, sent + out), out);
      call.from[peer] = call.piece(receive, std::exchange(received, received + in), in);
    }
    call.forbid_aliasing(send, receive);
    call.launch();
  });
}

API HcclBarrier(Handle communicator, Handle stream) {
  return serve(__func__, [&] { Collective(communicator, stream, 0).launch(); });
}

API HcclSend(void* buffer, u64 count, int type, u32 peer, Handle communicator, Handle stream) {
  return serve(__func__,
               [&] { transfer_or_group({0, buffer, count, type, peer}, communicator, stream); });
}

API HcclRecv(void* buffer, u64 count, int type, u32 peer, Handle communicator, Handle stream) {
  return serve(__func__,
               [&] { transfer_or_group({1, buffer, count, type, peer}, communicator, stream); });
}

API HcclBatchSendRecv(const Item* items, u32 count, Handle communicator, Handle stream) {
  return serve(__func__, [&] {
    REQUIRE(items && count, kHcclParameter, "there are no items");
    transfer({items, items + count}, communicator, stream);
  });
}

API HcclGroupStart() {
  return serve(__func__, [&] {
    note();
    ++group_depth;
  });
}

API HcclGroupEnd() {
  return serve(__func__, [&] {
    REQUIRE(group_depth, kHcclParameter, "no group was started");
    note();
    if (--group_depth) return;
    for (auto& [where, items] : std::exchange(grouped, {}))
      transfer(items, where.first, where.second);
  });
}

}  // namespace fake
