#pragma once

#include "distributed/look_up.h"
#include "driver/communicator.h"

namespace npu::hccl {

// A driver's bulletin, in a part of the job's store that is the group's alone.
class StoreBulletin final : public driver::Bulletin {
 public:
  StoreBulletin(c10::intrusive_ptr<c10d::Store> store, std::string name)
      : store_(std::move(store)), name_(std::move(name)) {}

  std::string name() const override { return name_; }
  int64_t add(const std::string& key, int64_t amount) override { return store_->add(key, amount); }
  void post(const std::string& key, const std::string& text) override { store_->set(key, text); }
  std::string read(const std::string& key) override { return look_up(*store_, key).value_or(""); }

 private:
  const c10::intrusive_ptr<c10d::Store> store_;
  const std::string name_;
};

}  // namespace npu::hccl
