#include "distributed/watchdog/store_link.h"

#include <pthread.h>

#include <thread>

#include "distributed/diagnosis/diagnose.h"
#include "distributed/look_up.h"
#include "distributed/running_clock.h"

namespace npu::watchdog {
namespace {

using diagnosis::Incident;
using diagnosis::RankState;

constexpr auto kRound = std::chrono::milliseconds(100);
constexpr int kNodesPerRound = 256;  // Larger jobs ask less often, to spare the store.
// A judge renews its inquiry, and another node takes over one that has not been renewed.
constexpr double kRenewAfter = 0.2;
constexpr double kAbandonedAfter = 1.5;
constexpr double kAbandonedIfUrgent = 0.7;
constexpr size_t kLargestValue = 4 << 20;  // Half of what a TCPStore takes.

struct NodePost {
  int inquiry = 0;
  int serial = 0;
  std::vector<RankState> ranks;
  NPU_FIELDS(inquiry, serial, ranks)
};

void append(std::vector<Incident>& to, std::vector<Incident>&& from) {
  std::ranges::move(from, std::back_inserter(to));
}

}  // namespace

std::shared_ptr<StoreLink> StoreLink::start(c10::intrusive_ptr<c10d::Store> store, int node,
                                            int nodes, bool is_speaker) {
  std::shared_ptr<StoreLink> link(new StoreLink(node, nodes));
  // Now, while the store is known to be there: connecting to a dead one looks like silence.
  try {
    if (is_speaker) link->store_ = store->clone();
  } catch (const std::exception&) {
    // The thread tries again, and reports the store as lost.
  }
  std::thread([link, store = std::move(store)]() mutable { link->run(std::move(store)); }).detach();
  return link;
}

void StoreLink::post(Outbox outbox) {
  std::lock_guard lock(mutex_);
  append(outbox_.incidents, std::move(outbox.incidents));
  outbox.incidents = std::move(outbox_.incidents);
  outbox_ = std::move(outbox);
  if (!outbox_.incidents.empty()) changed_.notify_all();
}

StoreLink::Inbox StoreLink::collect() {
  std::lock_guard lock(mutex_);
  std::vector<Incident> incidents = std::exchange(inbox_.incidents, {});
  Inbox inbox = inbox_;
  inbox.incidents = std::move(incidents);
  return inbox;
}

void StoreLink::stop(std::vector<RankState> ranks, bool store_closes) {
  std::unique_lock lock(mutex_);
  outbox_.ranks = std::move(ranks);
  outbox_.has_concern = false;
  is_stopping_ = true;
  store_closes_ = store_closes;
  changed_.notify_all();
  changed_.wait_for(lock, 5 * kRound, [&] { return has_stopped_; });
}

void StoreLink::run(c10::intrusive_ptr<c10d::Store> shared) {
  pthread_setname_np(pthread_self(), "hccl-store");
  const auto period = kRound * (1 + node_count_ / kNodesPerRound);
  RunningClock clock;
  Inbox inbox;
  std::unique_lock lock(mutex_);
  for (bool is_last = false; !is_last && !inbox.is_lost;) {
    changed_.wait_for(lock, period, [&] { return is_stopping_ || !outbox_.incidents.empty(); });
    is_last = is_stopping_;
    const Outbox outbox = outbox_;
    outbox_.incidents.clear();
    outbox_.ranks.reset();
    const double elapsed = clock.advance();
    lock.unlock();
    try {
      // A connection of its own, so that no call here holds up the script's.
      if (!store_ && (outbox.is_speaker || is_last || !outbox.incidents.empty()))
        store_ = shared->clone();
      for (const Incident& incident : outbox.incidents) send(incident);
      if (outbox.is_speaker || is_judge_) take_turn(outbox, elapsed, inbox);
      if (is_last && !inbox.is_lost) post_ranks(*outbox.ranks);
      if (is_last && store_closes_ && !inbox.is_lost) {
        store_->set("closing", "1");
        store_->add("news", 1);
        std::this_thread::sleep_for(2 * kRound);
      }
    } catch (const std::exception&) {
      inbox.is_lost = true;
    }
    ++inbox.rounds;
    lock.lock();
    std::vector<Incident> unread = std::move(inbox_.incidents);
    append(unread, std::exchange(inbox.incidents, {}));
    inbox_ = inbox;
    inbox_.incidents = std::move(unread);
  }
  lock.unlock();
  store_.reset();
  shared.reset();
  lock.lock();
  has_stopped_ = true;
  changed_.notify_all();
}

void StoreLink::take_turn(const Outbox& outbox, double elapsed, Inbox& inbox) {
  inquiry_age_ += elapsed;
  if (const int64_t news = store_->add("news", 0); news != std::exchange(news_, news))
    read_news(inbox);
  if (inbox.is_lost) return;

  const bool wants_to_judge = outbox.is_speaker && outbox.has_concern;
  const bool is_open = inquiry_.judge >= 0;
  if (is_judge_ && !wants_to_judge) {
    replace_inquiry({inquiry_.id, -1, 0, {}});
    is_judge_ = false;
  } else if (is_judge_ &&
             (inquiry_age_ >= kRenewAfter || outbox.stacks_wanted != inquiry_.stacks_wanted)) {
    is_judge_ = replace_inquiry({inquiry_.id, node_, inquiry_.serial + 1, outbox.stacks_wanted});
  } else if (!is_judge_ && wants_to_judge &&
             (!is_open ||
              inquiry_age_ >= (outbox.is_urgent ? kAbandonedIfUrgent : kAbandonedAfter))) {
    is_judge_ = replace_inquiry({inquiry_.id % INT32_MAX + 1, node_, 0, {}});
    nodes_.assign(node_count_, {});
    node_texts_.assign(node_count_, "");
  }

  inbox.is_judge = is_judge_;
  inbox.is_asked = inquiry_.judge >= 0 && inquiry_age_ < kAbandonedAfter && !is_judge_;
  inbox.stacks_wanted = inbox.is_asked ? inquiry_.stacks_wanted : std::vector<int>();
  if (inbox.is_asked && outbox.ranks) post_ranks(*outbox.ranks);
  if (is_judge_) fetch_nodes(elapsed);
  inbox.nodes = is_judge_ ? std::make_shared<std::vector<NodeView>>(nodes_) : nullptr;
}

void StoreLink::send(const Incident& incident) {
  std::string text = serialize(incident);
  if (text.size() > kLargestValue) text = serialize(without_evidence(incident));
  // The first fatal verdict is the job's. It comes back as news, to its sender too.
  incident.fatal ? (void)store_->compareSet("verdict", std::string(), text)
                 : store_->set("warning", text);
  if (!incident.fatal) warning_text_ = text;
  store_->add("news", 1);
}

void StoreLink::read_news(Inbox& inbox) {
  const auto receive = [&](const std::string& text, bool fatal) {
    auto incident = try_parse<Incident>(text);
    if (incident && incident->fatal == fatal && diagnosis::is_known_kind(incident->kind)) {
      inbox.incidents.push_back(std::move(*incident));
    }
  };
  if (const std::string text = look_up("warning"); text != warning_text_)
    receive(warning_text_ = text, false);
  receive(look_up("verdict"), true);
  if (const std::string text = look_up("inquiry"); text != inquiry_text_) {
    inquiry_ = try_parse<Inquiry>(inquiry_text_ = text).value_or(Inquiry());
    inquiry_age_ = 0;
    is_judge_ = false;
  }
  inbox.is_lost = store_->check({"closing"});
}

bool StoreLink::replace_inquiry(const Inquiry& next) {
  const std::string text = serialize(next);
  inquiry_text_ = store_->compareSet("inquiry", inquiry_text_, text);
  inquiry_ = try_parse<Inquiry>(inquiry_text_).value_or(Inquiry());
  inquiry_age_ = 0;
  if (inquiry_text_ != text) return false;
  // Nothing else has happened if the counter has moved only by this.
  if (store_->add("news", 1) == news_ + 1) ++news_;
  return true;
}

void StoreLink::post_ranks(const std::vector<RankState>& ranks) {
  store_->set(concat("node/", node_), serialize(NodePost{inquiry_.id, ++posts_, ranks}));
}

void StoreLink::fetch_nodes(double elapsed) {
  for (int node = 0; node < node_count_; ++node) {
    if (node == node_) continue;
    NodeView& view = nodes_[node];
    view.silent += elapsed;
    std::string text = look_up(concat("node/", node));
    if (text == node_texts_[node]) continue;
    auto post = try_parse<NodePost>(node_texts_[node] = std::move(text));
    if (!post) continue;
    view.ranks = std::move(post->ranks);
    view.has_answered = post->inquiry == inquiry_.id;
    if (view.has_answered) view.silent = 0;
  }
}

std::string StoreLink::look_up(const std::string& key) {
  return hccl::look_up(*store_, key).value_or("");
}

}  // namespace npu::watchdog
