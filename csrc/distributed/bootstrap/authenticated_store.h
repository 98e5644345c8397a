// A store whose values cannot be forged without a secret, in one that anybody may write to.
//
// Each value is signed together with its full key, the wrapped store's prefixes included, and one
// with a bad signature counts as absent. A stranger can still read a value, delete it, or put back
// one that the same key has held before. So a counter can fall, but never exceeds what was added.
//
// As safe between threads as the wrapped store. Only get() and wait() wait for another process,
// and only they take the GIL, to answer signals.
#pragma once

#include <c10/util/FunctionRef.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace npu::hccl {

class AuthenticatedStore final : public c10d::Store {
 public:
  using Bytes = std::vector<uint8_t>;
  using Value = std::optional<std::string>;

  // With an empty secret anybody can sign.
  AuthenticatedStore(c10::intrusive_ptr<c10d::Store> store, std::string secret);

  // The keys under a prefix.
  c10::intrusive_ptr<AuthenticatedStore> part(const std::string& prefix) const;
  const c10::intrusive_ptr<c10d::Store>& wrapped() const { return store_; }

  // Whether all hold something, signed or not.
  bool has(const std::vector<std::string>& keys) const;
  // It never waits for a key, not even for one that is deleted meanwhile. On a TCPStore, looking up
  // an absent key wakes whoever waits for it, so ask has() if somebody may.
  Value look_up(const std::string& key) const;
  // Whether the key holds something that was not signed with this secret.
  bool is_foreign(const std::string& key) const;
  // Atomically replaces the key's value with what `change` returns, unless that is nothing.
  // `change` may be called several times. Returns the value afterwards.
  Value update(const std::string& key, c10::function_ref<Value(const Value&)> change);

  std::string signature(const std::string& key, std::string_view text) const;
  // In constant time.
  bool is_signature(std::string_view claimed, const std::string& key, std::string_view text) const;

  using Store::compareSet;
  using Store::set;
  c10::intrusive_ptr<Store> clone() override;
  void set(const std::string& key, const Bytes& value) override;
  Bytes compareSet(const std::string& key, const Bytes& expected, const Bytes& desired) override;
  Bytes get(const std::string& key) override;
  int64_t add(const std::string& key, int64_t amount) override;
  void append(const std::string& key, const Bytes& value) override;
  bool deleteKey(const std::string& key) override;
  bool check(const std::vector<std::string>& keys) override;
  void wait(const std::vector<std::string>& keys) override;
  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& timeout) override;
  // These two include a stranger's keys.
  int64_t getNumKeys() override { return store_->getNumKeys(); }
  std::vector<std::string> listKeys() override { return store_->listKeys(); }
  const std::chrono::milliseconds& getTimeout() const noexcept override {
    return store_->getTimeout();
  }
  void setTimeout(const std::chrono::milliseconds& timeout) override {
    store_->setTimeout(timeout);
  }

 private:
  std::string read_raw(const std::string& key) const;
  std::string seal(const std::string& key, const std::string& value) const;
  Value unseal(const std::string& key, std::string_view raw) const;
  std::vector<std::string> await(const std::vector<std::string>& keys,
                                 std::chrono::milliseconds timeout) const;

  const c10::intrusive_ptr<c10d::Store> store_;
  const std::string secret_;
  const std::string prefix_;
};

// The store beneath all prefixes and signatures.
c10::intrusive_ptr<c10d::Store> root_store(c10::intrusive_ptr<c10d::Store> store);

// What the prefixes around a store put before each key.
std::string full_prefix(c10::intrusive_ptr<c10d::Store> store);

// 16 hexadecimal digits that nobody can guess.
std::string random_token();

}  // namespace npu::hccl
