#include "driver/host/collectives/cross_node.h"

#include <algorithm>
#include <cstring>

#include "driver/host/collectives/copy.h"
#include "driver/host/collectives/frame_channel.h"
#include "driver/host/collectives/network.h"

namespace npu::host {
namespace {

using driver::Kind;
using driver::Operation;
using driver::Reduction;

// A smaller one costs less as a part of a frame than as a message of its own.
constexpr size_t kLeastDirectBytes = kFrameBytes;

bool has_pieces_for_one_rank(Kind kind) {
  return kind == Kind::kAllToAll || kind == Kind::kGather || kind == Kind::kScatter;
}

// One piece of the sequence from one node to another.
struct Route {
  int source;
  int destination;
  bool to_whole_node;  // Then `destination` is only its first rank.
  uint64_t count;
};

class CrossNodeCollective {
 public:
  CrossNodeCollective(Group& group, const Operation& operation, const Descriptors& descriptors)
      : group_(group),
        topology_(group.topology()),
        operation_(operation),
        descriptors_(descriptors),
        element_(operation.dtype.size) {}

  void lead();
  void follow();
  void exchange_large_pieces();

 private:
  bool goes_directly(uint64_t count) const;
  std::vector<Route> routes(int from, int to) const;
  void unpack(const Delivery& delivery) const;

  void move_data();
  void reduce_data();
  void share_result(uint64_t done, uint64_t frame_count, uint64_t share);

  std::byte* exchange(int to, size_t bytes, int from, bool expects, bool first) {
    return channel_.exchange(to, bytes, from, expects, first, open_delivery().frame);
  }

  Delivery& open_delivery();
  void deliver(int node, const std::byte* data, uint64_t begin, uint64_t count);
  void publish(bool is_last);

  int ahead(int step) const { return (topology_.node + step) % topology_.node_count(); }
  int behind(int step) const { return ahead(topology_.node_count() - step); }

  Group& group_;
  const Topology& topology_;
  const Operation& operation_;
  const Descriptors& descriptors_;
  const size_t element_;
  FrameChannel channel_{group_, descriptors_};
  uint64_t deliveries_ = 0;
  bool has_unpublished_ = false;
};

uint64_t total_count(const std::vector<Route>& routes) {
  uint64_t total = 0;
  for (const Route& route : routes) total += route.count;
  return total;
}

// How much of [begin, begin + most) lies below `total`.
uint64_t part_of(uint64_t total, uint64_t begin, uint64_t most) {
  return begin < total ? std::min(most, total - begin) : 0;
}

// Calls visit(route, start in the route, start in the window, count) for each route that has
// elements in the window [begin, begin + count) of the sequence.
template <typename Visit>
void for_window(const std::vector<Route>& routes, uint64_t begin, uint64_t count, Visit visit) {
  uint64_t position = 0;
  for (const Route& route : routes) {
    const uint64_t first = std::max(begin, position);
    const uint64_t end = std::min(begin + count, position + route.count);
    if (first < end) visit(route, first - position, first - begin, end - first);
    position += route.count;
  }
}

bool CrossNodeCollective::goes_directly(uint64_t count) const {
  return has_pieces_for_one_rank(operation_.kind) && count * element_ >= kLeastDirectBytes;
}

// One of the two nodes is this one, and its descriptors give the counts.
std::vector<Route> CrossNodeCollective::routes(int from, int to) const {
  const Kind kind = operation_.kind;
  const bool shared =
      kind == Kind::kAllGather || kind == Kind::kBroadcast || kind == Kind::kAllReduce;
  std::vector<Route> found;
  for (int source : topology_.members[from]) {
    for (int destination : topology_.members[to]) {
      if (!descriptors_.signature().flows(source, destination)) continue;
      const uint64_t count = from == topology_.node ? descriptors_.offered(source, destination)
                                                    : descriptors_.expected(destination, source);
      if (!goes_directly(count)) found.push_back({source, destination, shared, count});
      if (shared) break;
    }
    if (operation_.reduction != Reduction::kNone) break;  // The node speaks as one.
  }
  return found;
}

void CrossNodeCollective::unpack(const Delivery& delivery) const {
  if (delivery.count == 0) return;
  for_window(routes(delivery.node, topology_.node), delivery.begin, delivery.count,
             [&](const Route& route, uint64_t in_route, uint64_t in_frame, uint64_t count) {
               if (!route.to_whole_node && route.destination != topology_.rank) return;
               auto* output =
                   static_cast<std::byte*>(span_for(operation_.outputs, route.source).data);
               copy_part(output + in_route * element_,
                         delivery.frame + delivery.offset + in_frame * element_, count * element_,
                         descriptors_.footprint());
             });
}

void CrossNodeCollective::follow() {
  for (bool is_last = false; !is_last; ++deliveries_) {
    group_.arrive();
    group_.await_barrier(kUntilEnded);
    const Delivery& delivery = group_.control().header().deliveries[deliveries_ % 2];
    is_last = delivery.is_last;
    unpack(delivery);
  }
}

void CrossNodeCollective::lead() {
  operation_.reduction == Reduction::kNone ? move_data() : reduce_data();
  if (!has_unpublished_) open_delivery().count = 0;
  publish(/*is_last=*/true);
}

// The leaders have compared the counts by now, so both ends of a piece take the same way.
void CrossNodeCollective::exchange_large_pieces() {
  const auto pieces = [&](int node, bool sends) {
    Messages found;
    for (const int peer : topology_.members[node]) {
      const int source = sends ? topology_.rank : peer, destination = sends ? peer : topology_.rank;
      if (!descriptors_.signature().flows(source, destination)) continue;
      const auto [data, count] = span_for(sends ? operation_.inputs : operation_.outputs, peer);
      if (!goes_directly(count)) continue;
      std::ranges::copy(cut_into_messages(peer, kPieceChannel, data, count * element_),
                        std::back_inserter(found));
    }
    return found;
  };
  for (int step = 1; step < topology_.node_count(); ++step) {
    const Messages sends = pieces(ahead(step), true), receives = pieces(behind(step), false);
    if (!sends.empty() || !receives.empty())
      exchange_or_throw(group_, operation_.kind, sends, receives);
  }
}

void CrossNodeCollective::move_data() {
  const uint64_t frame_count = kFrameBytes / element_;
  for (int step = 1; step < topology_.node_count(); ++step) {
    const int to = ahead(step), from = behind(step);
    const std::vector<Route> outgoing = routes(topology_.node, to);
    const uint64_t to_send = total_count(outgoing);
    const uint64_t to_receive = total_count(routes(from, topology_.node));
    for (uint64_t done = 0; done == 0 || done < std::max(to_send, to_receive);
         done += frame_count) {
      const uint64_t sending = part_of(to_send, done, frame_count);
      const uint64_t receiving = part_of(to_receive, done, frame_count);
      std::byte* frame = channel_.outgoing_data(to, done == 0);
      for_window(outgoing, done, sending,
                 [&](const Route& route, uint64_t in_route, uint64_t in_frame, uint64_t count) {
                   const std::byte* input = descriptors_.input(route.source, route.destination);
                   std::memcpy(frame + in_frame * element_, input + in_route * element_,
                               count * element_);
                 });
      deliver(from, exchange(to, sending * element_, from, receiving > 0, done == 0), done,
              receiving);
    }
  }
}

// Each node finishes the part of the result that its ranks need. In an all-reduce all need all:
// two nodes both finish it, and more than two finish a share each and pass it on.
void CrossNodeCollective::reduce_data() {
  const int nodes = topology_.node_count();
  const size_t wide = wide_size(operation_.dtype);
  const uint64_t frame_count = kFrameBytes / wide;
  const bool in_shares = operation_.kind == Kind::kAllReduce && nodes > 2;
  const uint64_t share = in_shares ? (operation_.inputs.front().count + nodes - 1) / nodes : 0;

  std::vector<std::vector<Route>> sequences;
  std::vector<uint64_t> parts;
  for (int node = 0; node < nodes; ++node) {
    sequences.push_back(routes(topology_.node, node));
    const uint64_t total = total_count(sequences.back());
    parts.push_back(in_shares ? part_of(total, node * share, share) : total);
  }
  const auto reduce_for = [&](int node, uint64_t done, std::byte* partial) {
    const uint64_t count = part_of(parts[node], done, frame_count);
    for_window(sequences[node], node * share + done, count,
               [&](const Route& route, uint64_t in_route, uint64_t in_frame, uint64_t length) {
                 descriptors_.reduce(route.destination, in_route, length, partial + in_frame * wide,
                                     /*partial=*/true);
               });
    return count;
  };

  group_.collectives.partial_result.resize(kFrameBytes);
  std::byte* partial = group_.collectives.partial_result.data();
  for (uint64_t done = 0; done == 0 || done < std::ranges::max(parts); done += frame_count) {
    const uint64_t count = reduce_for(topology_.node, done, partial);
    for (int step = 1; step < nodes; ++step) {
      const int to = ahead(step), from = behind(step);
      const uint64_t sending = reduce_for(to, done, channel_.outgoing_data(to, done == 0));
      std::byte* received = exchange(to, sending * wide, from, count > 0, done == 0);
      // In the order of the nodes, so that two nodes that both finish a result get the same bits.
      const void* sources[] = {partial, received};
      if (from < topology_.node) std::swap(sources[0], sources[1]);
      ReduceJob job = descriptors_.last_reduction(count);
      job.sources = sources;
      job.source_count = 2;
      job.wide_sources = true;
      job.wide_destination = step < nodes - 1;
      if (job.wide_destination) job.divisor = 1;
      job.destination = partial;
      reduce(job);
    }
    std::byte* frame = open_delivery().frame;
    std::memcpy(frame, partial, count * element_);
    deliver(topology_.node, frame, topology_.node * share + done, count);
    if (in_shares) share_result(done, frame_count, share);
  }
}

void CrossNodeCollective::share_result(uint64_t done, uint64_t frame_count, uint64_t share) {
  const auto count_of = [&](int node) {
    return part_of(part_of(operation_.inputs.front().count, node * share, share), done,
                   frame_count);
  };
  const size_t bytes = count_of(topology_.node) * element_;
  std::memcpy(channel_.outgoing_data(ahead(1), /*first=*/false),
              group_.collectives.partial_result.data(), bytes);
  for (int step = 1; step < topology_.node_count(); ++step) {
    const int from = behind(step);
    const std::byte* received = exchange(ahead(step), bytes, from, count_of(from) > 0, false);
    deliver(from, received, from * share + done, count_of(from));
  }
}

// A filled delivery is held back until the next is needed, which tells whether it is the last.
Delivery& CrossNodeCollective::open_delivery() {
  if (has_unpublished_) publish(/*is_last=*/false);
  return group_.control().header().deliveries[deliveries_ % 2];
}

void CrossNodeCollective::deliver(int node, const std::byte* data, uint64_t begin, uint64_t count) {
  if (count == 0) return;
  Delivery& delivery = open_delivery();
  delivery.node = node;
  delivery.begin = begin;
  delivery.count = count;
  delivery.offset = data - delivery.frame;
  has_unpublished_ = true;
}

void CrossNodeCollective::publish(bool is_last) {
  Delivery& delivery = group_.control().header().deliveries[deliveries_++ % 2];
  delivery.is_last = is_last;
  has_unpublished_ = false;
  group_.arrive();
  group_.await_barrier(kUntilEnded);
  unpack(delivery);
}

}  // namespace

void cross_nodes(Group& group, const Operation& operation, const Descriptors& descriptors) {
  CrossNodeCollective collective(group, operation, descriptors);
  group.topology().slot == 0 ? collective.lead() : collective.follow();
  if (has_pieces_for_one_rank(operation.kind)) collective.exchange_large_pieces();
}

}  // namespace npu::host
