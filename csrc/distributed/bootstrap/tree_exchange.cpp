#include "distributed/bootstrap/tree_exchange.h"

#include <charconv>
#include <ranges>

#include "distributed/bootstrap/exchange_keys.h"

namespace npu::hccl {
namespace {

namespace keys = exchange_keys;

// The more ranks wait, the more seldom each asks, so that the store's load has a bound.
double repair_period(int size) {
  return 0.25 + size / 1000.0;
}

// The first character of an answer.
constexpr char kWithCommon = '+', kWithoutCommon = '-';

}  // namespace

std::string pack_texts(std::span<const std::string> texts) {
  std::string packed;
  for (const std::string& text : texts) packed.append(std::to_string(text.size()) + ' ') += text;
  return packed;
}

std::vector<std::string> unpack_texts(std::string_view packed) {
  std::vector<std::string> texts;
  const char* const end = packed.data() + packed.size();
  for (const char* at = packed.data(); at != end;) {
    size_t length = 0;
    const auto [space, error] = std::from_chars(at, end, length);
    if (error != std::errc() || length >= static_cast<size_t>(end - space)) break;
    texts.emplace_back(space + 1, length);
    at = space + 1 + length;
  }
  return texts;
}

TreeExchange::TreeExchange(c10::intrusive_ptr<AuthenticatedStore> store, int rank, int size,
                           std::string mine, Decide decide)
    : store_(std::move(store)),
      rank_(rank),
      tree_{size},
      levels_(tree_.levels(rank)),
      decide_(std::move(decide)),
      waiter_(store_, size),
      texts_{std::move(mine)} {}

bool TreeExchange::advance(double waited, KeyWaiter::Seconds slice) {
  if (stage_ == Stage::kEnded) return true;
  if (waited - repaired_at_ >= repair_period(tree_.size)) {
    repaired_at_ = waited;
    repair();
  } else if (stage_ != Stage::kNew && !waiter_.await(slice)) {
    return false;
  }
  if (!read_awaited(waiter_.has_seen_keys())) return false;
  do {
    end_stage(std::exchange(values_, {}));
    if (stage_ == Stage::kEnded) return true;
  } while (stage_ != Stage::kAnswer &&
           read_awaited(/*are_there=*/false));  // No answer is so quick.
  waiter_.expect({keys_.begin() + std::ssize(values_), keys_.end()});
  return false;
}

void TreeExchange::begin(Stage stage) {
  level_ = stage == stage_ ? level_ + 1 : 0;
  stage_ = stage;
  keys_ = awaited_keys();
}

std::vector<std::string> TreeExchange::awaited_keys() const {
  if (stage_ == Stage::kParent) return {keys::greeting(RankTree::parent(rank_))};
  if (stage_ == Stage::kAnswer) return {keys::answer(nonce_)};
  if (stage_ == Stage::kCommon) return {keys::common(result_.token)};
  if (stage_ == Stage::kEnded || level_ == levels_.size()) return {};
  std::vector<std::string> awaited;
  for (const int child : levels_[level_]) {
    awaited.push_back(stage_ == Stage::kDone ? keys::done(nonces_.at(child))
                                             : keys::report(nonce_, child));
  }
  return awaited;
}

bool TreeExchange::read_awaited(bool are_there) {
  if (!keys_.empty() && !are_there && !store_->has(keys_)) return false;
  while (values_.size() < keys_.size()) {
    std::string value = store_->look_up(keys_[values_.size()]).value_or("");
    if (value.empty()) return false;
    values_.push_back(std::move(value));
  }
  return true;
}

void TreeExchange::end_stage(const std::vector<std::string>& values) {
  switch (stage_) {
    case Stage::kNew:
      post(keys::greeting(rank_), nonce_);
      return begin(Stage::kReports);
    case Stage::kReports:
      if (level_ < levels_.size()) return take_reports(values);
      return rank_ == 0 ? decide() : begin(Stage::kParent);
    case Stage::kParent:
      report_to(values.front());
      return begin(Stage::kAnswer);
    case Stage::kAnswer:
      return pass_on(unpack_texts(values.front()));
    case Stage::kCommon:
      result_.common = values.front().substr(1);
      return begin(Stage::kDone);
    case Stage::kDone:
      // Rank 0 may host the store, so it stays until the others are done with it.
      if (level_ == levels_.size()) return leave();
      for (const int child : levels_[level_]) {
        withdraw(keys::answer(nonces_[child]));
        store_->deleteKey(keys::done(nonces_[child]));
      }
      return begin(Stage::kDone);
    case Stage::kEnded:
      return;
  }
}

void TreeExchange::take_reports(const std::vector<std::string>& reports) {
  for (size_t i = 0; i < reports.size(); ++i) {
    const int child = levels_[level_][i];
    std::vector<std::string> fields = unpack_texts(reports[i]);
    const size_t count = 2 + tree_.span(child);
    agrees_on_size_ &= fields.size() == count && fields[1] == concat(tree_.size);
    fields.resize(count);
    nonces_[child] = fields[0];
    std::move(fields.begin() + 2, fields.end(), std::back_inserter(texts_));
  }
  begin(Stage::kReports);
}

void TreeExchange::report_to(const std::string& parent_nonce) {
  withdraw(keys::report(parent_nonce_, rank_));
  parent_nonce_ = parent_nonce;
  const std::string head[] = {nonce_, agrees_on_size_ ? concat(tree_.size) : ""};
  post(keys::report(parent_nonce_, rank_), pack_texts(head) + pack_texts(texts_));
}

void TreeExchange::decide() {
  Decision decision = decide_ && agrees_on_size_ ? decide_(texts_) : Decision();
  decision.answers.resize(tree_.size);
  if (std::ranges::any_of(decision.answers | std::views::drop(1), &Answer::reads_common))
    post(keys::common(nonce_), kWithCommon + decision.common);
  std::vector<std::string> answers{agrees_on_size_ ? nonce_ : ""};
  if (std::exchange(decision.answers[0].reads_common, false)) result_.common = decision.common;
  for (const auto& [text, reads_common] : decision.answers)
    answers.push_back((reads_common ? kWithCommon : kWithoutCommon) + text);
  pass_on(answers);
}

// `answers` begins with the token.
void TreeExchange::pass_on(const std::vector<std::string>& answers) {
  const bool is_whole = std::ssize(answers) == 1 + tree_.span(rank_) && !answers[1].empty();
  // It goes into paths, and a job may have no secret.
  if (is_whole && answers[0].find_first_not_of("0123456789abcdef") == std::string::npos)
    result_.token = answers[0];
  // Before any child can come back for another exchange, and take it for that one's.
  withdraw(keys::greeting(rank_));
  // Those first that have the longest way to go.
  for (const auto& [child, nonce] : nonces_ | std::views::reverse) {
    std::string packed = pack_texts({&result_.token, 1});
    if (is_whole) packed += pack_texts({&answers[1 + child - rank_], size_t(tree_.span(child))});
    post(keys::answer(nonce), packed);
  }
  withdraw(keys::report(parent_nonce_, rank_));
  if (is_whole) result_.answer = answers[1].substr(1);
  begin(is_whole && answers[1][0] == kWithCommon ? Stage::kCommon : Stage::kDone);
}

void TreeExchange::leave() {
  if (rank_ != 0) {
    store_->set(keys::done(nonce_), std::string("done"));
  } else if (tree_.size > 1) {
    withdraw(keys::common(nonce_));
    store_->deleteKey(keys::kRoll);
  }
  begin(Stage::kEnded);
}

void TreeExchange::repair() {
  for (const auto& [key, text] : posted_) {
    if (store_->look_up(key) != text) store_->set(key, text);
  }
  if (stage_ != Stage::kAnswer) return;
  // A greeting that changes was a leftover.
  const std::string nonce = keys::read(*store_, keys::greeting(RankTree::parent(rank_)));
  if (!nonce.empty() && nonce != parent_nonce_) report_to(nonce);
}

void TreeExchange::post(const std::string& key, const std::string& text) {
  if (tree_.size > 1) store_->set(key, posted_[key] = text);
}

void TreeExchange::withdraw(const std::string& key) {
  if (posted_.erase(key) != 0) store_->deleteKey(key);
}

}  // namespace npu::hccl
