#include "distributed/bootstrap/authenticated_store.h"

#include <c10/util/hash.h>
#include <sys/random.h>

#include <charconv>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "core/runtime/wait.h"
#include "distributed/bootstrap/store_frames.h"
#include "util/error.h"
#include "util/text.h"

namespace npu::hccl {
namespace {

// A stored value is its signature, a random token and the text. The token makes every write
// unique, so that a compare-and-set can tell its own success from another writer's.
constexpr size_t kSignatureSize = 40;
constexpr size_t kTokenSize = 16;
constexpr const char* kNoValue = "(absent)";
constexpr int kMostLossesToStrangers = 8;

std::string sha1_bytes(const std::string& text) {
  const std::string digits = c10::sha1(text).str();
  std::string bytes;
  for (size_t i = 0; i < digits.size(); i += 2)
    bytes += static_cast<char>(std::stoi(digits.substr(i, 2), nullptr, 16));
  return bytes;
}

// RFC 2104, in hexadecimal. It does not rest on SHA-1's resistance to collisions.
std::string hmac_sha1(std::string key, const std::string& message) {
  constexpr size_t kBlockSize = 64;
  if (key.size() > kBlockSize) key = sha1_bytes(key);
  key.resize(kBlockSize);
  const auto padded = [&](char pad) {
    std::string block = key;
    for (char& byte : block) byte ^= pad;
    return block;
  };
  return c10::sha1(padded(0x5c) + sha1_bytes(padded(0x36) + message)).str();
}

template <typename To, typename From>
To converted(const From& bytes) {
  return To(bytes.begin(), bytes.end());
}

// Not std::random_device, whose constructor asks the processor what it is, which traps in a VM.
uint64_t random_number() {
  uint64_t number = 0;
  if (getentropy(&number, sizeof(number)) != 0) throw system_error("get a random number");
  return number;
}

bool has_passed(std::chrono::milliseconds timeout, std::chrono::steady_clock::time_point start) {
  using Seconds = std::chrono::duration<double>;
  return timeout != c10d::Store::kNoTimeout &&
         Seconds(std::chrono::steady_clock::now() - start) >= Seconds(timeout);
}

}  // namespace

std::string full_prefix(c10::intrusive_ptr<c10d::Store> store) {
  // PyTorch shows a prefix only to subclasses.
  struct Subclass : c10d::PrefixStore {
    static auto prefix() { return &Subclass::prefix_; }
  };
  std::string prefix;
  while (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get())) {
    prefix = concat(prefixed->*Subclass::prefix(), "/", prefix);
    store = prefixed->getUnderlyingStore();
  }
  return prefix;
}

std::string random_token() {
  return concat(std::hex, std::setfill('0'), std::setw(kTokenSize), random_number());
}

c10::intrusive_ptr<c10d::Store> root_store(c10::intrusive_ptr<c10d::Store> store) {
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get()))
    return root_store(prefixed->getUnderlyingStore());
  if (auto* authenticated = dynamic_cast<AuthenticatedStore*>(store.get()))
    return root_store(authenticated->wrapped());
  return store;
}

AuthenticatedStore::AuthenticatedStore(c10::intrusive_ptr<c10d::Store> store, std::string secret)
    : store_(std::move(store)), secret_(std::move(secret)), prefix_(full_prefix(store_)) {}

c10::intrusive_ptr<AuthenticatedStore> AuthenticatedStore::part(const std::string& prefix) const {
  return c10::make_intrusive<AuthenticatedStore>(
      c10::make_intrusive<c10d::PrefixStore>(prefix, store_), secret_);
}

c10::intrusive_ptr<c10d::Store> AuthenticatedStore::clone() {
  const WithoutFrames quiet;
  return c10::make_intrusive<AuthenticatedStore>(store_->clone(), secret_);
}

std::string AuthenticatedStore::signature(const std::string& key, std::string_view text) const {
  return hmac_sha1(secret_, concat(prefix_.size() + key.size(), ":", prefix_, key, text));
}

bool AuthenticatedStore::is_signature(std::string_view claimed, const std::string& key,
                                      std::string_view text) const {
  if (claimed.size() != kSignatureSize) return false;
  const std::string right = signature(key, text);
  volatile int difference = 0;  // Or the compiler may stop at the first one.
  for (size_t i = 0; i < kSignatureSize; ++i) difference = difference | (claimed[i] ^ right[i]);
  return difference == 0;
}

std::string AuthenticatedStore::seal(const std::string& key, const std::string& value) const {
  const std::string text = random_token() + value;
  return signature(key, text) + text;
}

AuthenticatedStore::Value AuthenticatedStore::unseal(const std::string& key,
                                                     std::string_view raw) const {
  if (raw.size() < kSignatureSize + kTokenSize ||
      !is_signature(raw.substr(0, kSignatureSize), key, raw.substr(kSignatureSize))) {
    return std::nullopt;
  }
  return std::string(raw.substr(kSignatureSize + kTokenSize));
}

// For an absent key, a compare-and-set returns what was expected. Store::get would wait.
std::string AuthenticatedStore::read_raw(const std::string& key) const {
  const WithoutFrames quiet;
  std::string raw = store_->compareSet(key, std::string(kNoValue), std::string(kNoValue));
  return raw == kNoValue ? "" : raw;
}

bool AuthenticatedStore::has(const std::vector<std::string>& keys) const {
  const WithoutFrames quiet;
  return store_->check(keys);
}

AuthenticatedStore::Value AuthenticatedStore::look_up(const std::string& key) const {
  return unseal(key, read_raw(key));
}

bool AuthenticatedStore::is_foreign(const std::string& key) const {
  const std::string raw = has({key}) ? read_raw(key) : "";
  return !raw.empty() && !unseal(key, raw);
}

AuthenticatedStore::Value AuthenticatedStore::update(
    const std::string& key, c10::function_ref<Value(const Value&)> change) {
  const WithoutFrames quiet;
  const auto start = std::chrono::steady_clock::now();
  int losses_to_strangers = 0;
  for (int64_t pause = 100;; pause = std::min<int64_t>(2 * pause, 200'000)) {
    const std::string raw = read_raw(key);
    const Value old = unseal(key, raw), next = change(old);
    if (!next) return old;
    const std::string sealed = seal(key, *next);
    const std::string found = store_->compareSet(key, raw, sealed);
    if (found == sealed) return next;
    if (!unseal(key, found) && ++losses_to_strangers == kMostLossesToStrangers) {
      store_->set(key, sealed);
      return next;
    }
    TORCH_CHECK_WITH(DistStoreError, !has_passed(getTimeout(), start), "Timed out changing '", key,
                     "', which others keep changing.");
    std::this_thread::sleep_for(std::chrono::microseconds(random_number() % pause));
  }
}

void AuthenticatedStore::set(const std::string& key, const Bytes& value) {
  const WithoutFrames quiet;
  store_->set(key, seal(key, converted<std::string>(value)));
}

AuthenticatedStore::Bytes AuthenticatedStore::compareSet(const std::string& key,
                                                         const Bytes& expected,
                                                         const Bytes& desired) {
  const Value value = update(key, [&](const Value& old) {
    const bool matches = converted<Bytes>(old.value_or("")) == expected;
    return matches ? Value(converted<std::string>(desired)) : std::nullopt;
  });
  return value ? converted<Bytes>(*value) : expected;
}

// Not the wrapped store's add, whose server drops the caller if the key holds no number.
int64_t AuthenticatedStore::add(const std::string& key, int64_t amount) {
  int64_t sum = 0;
  update(key, [&](const Value& old) {
    const std::string text = old.value_or("0");
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), sum);
    TORCH_CHECK_WITH(
        DistStoreError,
        error == std::errc() && *end == '\0' && !__builtin_add_overflow(sum, amount, &sum),
        "Cannot add to '", key, "', which holds no number or too large a one.");
    return old == concat(sum) ? std::nullopt : Value(concat(sum));
  });
  return sum;
}

void AuthenticatedStore::append(const std::string& key, const Bytes& value) {
  update(key,
         [&](const Value& old) { return Value(old.value_or("") + converted<std::string>(value)); });
}

bool AuthenticatedStore::deleteKey(const std::string& key) {
  const WithoutFrames quiet;
  return store_->deleteKey(key);
}

bool AuthenticatedStore::check(const std::vector<std::string>& keys) {
  return std::ranges::all_of(keys, [&](const auto& key) { return look_up(key).has_value(); });
}

std::vector<std::string> AuthenticatedStore::await(const std::vector<std::string>& keys,
                                                   std::chrono::milliseconds timeout) const {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::string> values;
  poll_until([&] {
    while (values.size() < keys.size()) {
      Value value = look_up(keys[values.size()]);
      if (!value) return has_passed(timeout, start);
      values.push_back(std::move(*value));
    }
    return true;
  });
  if (values.size() == keys.size()) return values;
  const std::string& key = keys[values.size()];
  C10_THROW_ERROR(DistStoreError,
                  concat("Timed out after ", std::chrono::duration<double>(timeout).count(),
                         " s waiting for '", key, "' in the store.",
                         is_foreign(key) ? " What it holds was not signed with this process's "
                                           "TORCH_NPU_JOB_SECRET."
                                         : ""));
}

AuthenticatedStore::Bytes AuthenticatedStore::get(const std::string& key) {
  return converted<Bytes>(await({key}, getTimeout()).front());
}

void AuthenticatedStore::wait(const std::vector<std::string>& keys) {
  await(keys, getTimeout());
}

void AuthenticatedStore::wait(const std::vector<std::string>& keys,
                              const std::chrono::milliseconds& timeout) {
  await(keys, timeout);
}

}  // namespace npu::hccl
