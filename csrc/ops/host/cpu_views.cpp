#include "ops/host/cpu_views.h"

#include "core/memory/allocator.h"
#include "core/memory/storage.h"
#include "core/runtime/errors.h"
#include "ops/host/sparse.h"

namespace npu::ops {
namespace {

using c10::StorageImpl;
using c10::TensorImpl;

void copy_layout(const TensorImpl& from, TensorImpl& to) {
  to.set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
  if (from.is_conj() != to.is_conj()) to._set_conj(from.is_conj());
  if (from.is_neg() != to.is_neg()) to._set_neg(from.is_neg());
}

bool has_same_layout(const TensorImpl& a, const TensorImpl& b) {
  return a.sizes() == b.sizes() && a.strides() == b.strides() &&
         a.storage_offset() == b.storage_offset() && a.is_conj() == b.is_conj() &&
         a.is_neg() == b.is_neg();
}

at::Tensor alias_of(const TensorImpl& model, c10::Storage storage, c10::DispatchKey key) {
  auto alias = at::detail::make_tensor<TensorImpl>(std::move(storage), c10::DispatchKeySet(key),
                                                   model.dtype());
  copy_layout(model, *alias.unsafeGetTensorImpl());
  return alias;
}

}  // namespace

template <typename Pair>
Pair* CpuViews::PairIndex<Pair>::find(const void* address) {
  if (index_) {
    const auto found = index_->find(address);
    return found == index_->end() ? nullptr : &pairs[found->second];
  }
  for (Pair& pair : pairs) {
    if (pair.device.get() == address || pair.cpu.get() == address) return &pair;
  }
  return nullptr;
}

template <typename Pair>
Pair& CpuViews::PairIndex<Pair>::add(Pair pair) {
  pairs.push_back(std::move(pair));
  if (pairs.size() > kMostScanned) {
    const size_t first = index_ ? pairs.size() - 1 : 0;
    if (!index_) index_.emplace();
    for (size_t i = first; i < pairs.size(); ++i) {
      index_->emplace(pairs[i].device.get(), i);
      index_->emplace(pairs[i].cpu.get(), i);
    }
  }
  return pairs.back();
}

at::Tensor CpuViews::view(const at::Tensor& original, bool is_written) {
  TensorImpl& impl = *original.unsafeGetTensorImpl();
  TensorPair* pair = tensors_.find(&impl);
  if (is_sparse(impl)) {
    // Made even if there is one, since that marks the members as written.
    at::Tensor cpu = sparse_alias(
        impl, c10::kCPU, [&](const at::Tensor& member) { return view(member, is_written); });
    if (pair == nullptr)
      pair = &tensors_.add({original.getIntrusivePtr(), cpu.unsafeReleaseIntrusivePtr(), false});
  } else if (pair == nullptr) {
    check_has_memory(impl);
    at::Tensor cpu = alias_of(impl, view(impl.storage()), c10::DispatchKey::CPU);
    if (impl.is_wrapped_number()) cpu.unsafeGetTensorImpl()->set_wrapped_number(true);
    pair = &tensors_.add({original.getIntrusivePtr(), cpu.unsafeReleaseIntrusivePtr(), false});
  }
  pair->is_written |= is_written;
  return at::Tensor(pair->cpu);
}

c10::Storage CpuViews::view(const c10::Storage& original) {
  StorageImpl* device = original.unsafeGetStorageImpl();
  if (const StoragePair* pair = storages_.find(device)) return pair->cpu;
  // With the kernel allocator, growing an `out=` argument takes device memory.
  auto cpu =
      c10::make_intrusive<StorageImpl>(StorageImpl::use_byte_size_t(), device->sym_nbytes(),
                                       c10::DataPtr(const_cast<void*>(device->data()), c10::kCPU),
                                       &kernel_allocator(), device->resizable());
  return storages_.add({c10::intrusive_ptr<StorageImpl>::reclaim_copy(device), std::move(cpu)}).cpu;
}

void CpuViews::write_back() {
  for (const auto& [device, cpu] : storages_.pairs) {
    // A view owns no memory, unless the kernel has resized it.
    if (cpu->data_ptr().get_context() == nullptr) continue;
    device->set_data_ptr_noswap(take_memory(*cpu, /*is_shared=*/false));
    device->set_nbytes(cpu->nbytes());
  }
  for (const auto& [device, cpu, is_written] : tensors_.pairs) {
    if (!is_written) continue;
    if (is_sparse(*cpu)) {
      mirror_sparse(*cpu, *device, [&](const at::Tensor& member) { return adopt(member); });
      continue;
    }
    c10::Storage storage = adopt(cpu->storage());
    if (!storage.is_alias_of(device->storage())) device->set_storage_keep_dtype(std::move(storage));
    if (!has_same_layout(*cpu, *device)) copy_layout(*cpu, *device);
  }
}

at::Tensor CpuViews::adopt(at::Tensor result) {
  if (!result.defined()) return result;
  TensorImpl& impl = *result.unsafeGetTensorImpl();
  if (const TensorPair* pair = tensors_.find(&impl)) return at::Tensor(pair->device);
  if (!result.is_cpu()) return result;
  if (is_sparse(impl)) {
    return sparse_alias(impl, stream_.device(),
                        [&](const at::Tensor& member) { return adopt(member); });
  }
  if (result.layout() != at::kStrided || result.is_quantized() || result.is_nested()) {
    raise(ops_error(Code::kNotSupported, "The NPU has no quantized or strided nested tensors, and ",
                    "this operator gives a ", result.toString(), ". Move its input to the CPU."));
  }
  if (result.use_count() > 1 || impl.storage().use_count() > 1) {
    return alias_of(impl, adopt(impl.storage()), c10::DispatchKey::PrivateUse1);
  }
  // Nobody else can see the result, so it can change sides as it is.
  StorageImpl& storage = *impl.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(take_memory(storage, /*is_shared=*/false));
  storage.set_allocator(&allocator());
  storage.set_resizable(true);
  impl.set_storage_keep_dtype(impl.storage());
  impl._change_backend_component_keys(stream_.device());
  return result;
}

c10::Storage CpuViews::adopt(const c10::Storage& result) {
  StorageImpl* cpu = result.unsafeGetStorageImpl();
  if (const StoragePair* pair = storages_.find(cpu)) return pair->device;
  auto device =
      c10::make_intrusive<StorageImpl>(StorageImpl::use_byte_size_t(), cpu->sym_nbytes(),
                                       take_memory(*cpu, /*is_shared=*/true), &allocator(), true);
  return storages_.add({std::move(device), c10::intrusive_ptr<StorageImpl>::reclaim_copy(cpu)})
      .device;
}

// Copies only what a kernel may still be keeping, or has allocated in some other way.
c10::DataPtr CpuViews::take_memory(StorageImpl& cpu, bool is_shared) {
  c10::DataPtr& memory = cpu.mutable_data_ptr();
  if (!is_shared && memory.get_deleter() == kernel_allocator().raw_deleter()) {
    if (c10::DataPtr adopted = allocator().adopt(memory.get(), stream_.device_index())) {
      memory.release_context();
      return adopted;
    }
  }
  c10::DataPtr copy = allocator().allocate(cpu.nbytes(), stream_);
  if (copy) {
    wait_until_idle(stream_);
    std::memcpy(copy.get(), memory.get(), cpu.nbytes());
  }
  return copy;
}

}  // namespace npu::ops
