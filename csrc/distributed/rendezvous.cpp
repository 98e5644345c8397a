#include "distributed/rendezvous.h"

#include <numeric>
#include <random>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "core/errors.h"
#include "core/wait.h"
#include "distributed/look_up.h"
#include "distributed/running_clock.h"

namespace npu::hccl {
namespace {

std::string random_token() {
  std::random_device random;
  return concat(std::hex, random(), random());
}

std::string greeting_key(int rank) {
  return concat("greeting/", rank);
}

}  // namespace

Rendezvous::Rendezvous(c10::intrusive_ptr<c10d::Store> store, std::string group_name, int rank,
                       std::vector<int> global_ranks, std::chrono::milliseconds timeout)
    : store_(c10::make_intrusive<c10d::PrefixStore>("hccl", std::move(store))),
      group_name_(std::move(group_name)),
      rank_(rank),
      global_ranks_(std::move(global_ranks)),
      timeout_(timeout) {}

std::vector<std::string> Rendezvous::all_gather(const std::string& mine) {
  token_ = random_token();
  if (size() == 1) return {mine};
  waited_ = 0;
  store_->set(greeting_key(rank_), token_);
  return rank_ == 0 ? gather(mine) : take_part(mine);
}

std::vector<std::string> Rendezvous::gather(const std::string& mine) {
  std::vector<std::string> texts(size()), greetings(size());
  std::vector<int> missing(size() - 1);
  std::iota(missing.begin(), missing.end(), 1);
  std::vector<std::string> used_keys{greeting_key(0)};
  const auto has_answered = [&](int rank) {
    const std::string key = concat(token_, "/", rank);
    if (auto text = look_up(*store_, key)) {
      texts[rank] = std::move(*text);
      used_keys.insert(used_keys.end(), {key, greeting_key(rank)});
      return true;
    }
    // A greeting that changes was a leftover.
    if (auto greeting = look_up(*store_, greeting_key(rank));
        greeting && *greeting != greetings[rank]) {
      greetings[rank] = std::move(*greeting);
      store_->set(used_keys.emplace_back("reply/" + greetings[rank]), token_);
    }
    return false;
  };
  const auto all_answered = [&] {
    std::erase_if(missing, has_answered);
    return missing.empty();
  };
  await(all_answered, [&] { return missing; });

  texts[0] = mine;
  std::string all;
  for (const std::string& text : texts) all += concat(text.size(), " ", text);
  // Before anybody can go on and greet again for the next group of this name.
  for (const std::string& key : used_keys) store_->deleteKey(key);
  store_->set(token_ + "/all", all);
  // Rank 0 may host the store, so it stays until the others are done with it.
  await([&] { return store_->add(token_ + "/read", 0) == size() - 1; },
        [] { return std::vector<int>(); });
  store_->deleteKey(token_ + "/all");
  store_->deleteKey(token_ + "/read");
  return texts;
}

std::vector<std::string> Rendezvous::take_part(const std::string& mine) {
  const auto await_key = [&](const std::string& key) {
    std::optional<std::string> value;
    await([&] { return (value = look_up(*store_, key)).has_value(); },
          [&] { return ranks_without_greeting(); });
    return *value;
  };
  token_ = await_key("reply/" + token_);
  store_->set(concat(token_, "/", rank_), mine);
  std::istringstream all(await_key(token_ + "/all"));
  store_->add(token_ + "/read", 1);

  std::vector<std::string> texts(size());
  for (std::string& text : texts) {
    size_t length = 0;
    if (all >> length && length <= all.view().size()) text.resize(length);
    if (!all.ignore().read(text.data(), static_cast<std::streamsize>(text.size()))) {
      raise(dist_error(Code::kValue, "The ranks of group '", group_name_, "' disagree about its ",
                       "size. Every rank must create it with the same list of ranks."));
    }
  }
  return texts;
}

c10::intrusive_ptr<c10d::Store> Rendezvous::fresh_store() const {
  return c10::make_intrusive<c10d::PrefixStore>(token_, store_);
}

std::vector<int> Rendezvous::ranks_without_greeting() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size(); ++rank) {
    if (!store_->check({greeting_key(rank)})) ranks.push_back(rank);
  }
  return ranks;
}

void Rendezvous::await(c10::function_ref<bool()> done,
                       c10::function_ref<std::vector<int>()> missing) {
  const auto attendance = [&] {
    Attendance found{missing(), ""};
    int first = 0;
    while (std::ranges::binary_search(found.missing, first)) ++first;
    found.token = look_up(*store_, greeting_key(first)).value_or("");
    // It goes into a file name.
    if (!std::ranges::all_of(found.token, [](uint8_t c) { return std::isxdigit(c); }))
      found.token = "";
    return found;
  };
  RunningClock clock;
  bool is_done = false;
  poll_until([&] {
    if ((is_done = done())) return true;
    waited_ += clock.advance();
    const bool has_expired = waited_ >= std::chrono::duration<double>(timeout_).count();
    if (observer_) observer_({waited_, has_expired, attendance});
    return has_expired;
  });
  if (is_done) return;
  std::vector<int> ranks = missing();
  for (int& rank : ranks) rank = global_ranks_[rank];
  raise(dist_error(Code::kTimeout, "Creating group '", group_name_, "' timed out after ",
                   std::chrono::duration<double>(timeout_).count(), " s, waiting for ",
                   ranks.empty() ? "a rank that stopped halfway" : name_ranks(ranks),
                   ". Every rank must call init_process_group and new_group, in the same order."));
}

}  // namespace npu::hccl
