// libnnopbase: tensors, scalars, arrays, lists and executors.
#include "aclnn/objects.h"

#include <algorithm>
#include <cstring>

namespace fake {
namespace {

Handle create(const char* symbol, Borrowed<std::shared_ptr<Object>> make) {
  Handle handle = nullptr;
  serve(symbol, [&] { handle = publish(make()); });
  return handle;
}

// Destroying null is allowed.
int destroy(const char* symbol, Handle handle, Borrowed<void> check) {
  return serve(symbol, [&] {
    if (handle) check();
    retire(handle);
  });
}

Handle create_array(const char* symbol, Type type, const void* values, u64 count) {
  return create(symbol, [&] {
    REQUIRE(values || !count, kNullArgument, "the values are null");
    auto array = std::make_shared<Array>();
    array->type = type;
    array->values.resize(count);
    load(type, static_cast<const char*>(values), 1, count, array->values.data());
    return array;
  });
}

void require_member(Handle member, bool is_tensor) {
  is_tensor ? void(find<Tensor>(member, kBadArgument)) : void(find<Scalar>(member, kBadArgument));
}

Handle create_list(const char* symbol, bool of_tensors, const Handle* members, u64 count) {
  return create(symbol, [&] {
    REQUIRE(members || !count, kNullArgument, "the members are null");
    auto list = std::make_shared<ObjectList>();
    list->of_tensors = of_tensors;
    list->members.assign(members, members + count);
    for (Handle member : list->members) require_member(member, of_tensors);
    return list;
  });
}

int destroy_list(const char* symbol, bool of_tensors, Handle handle) {
  return destroy(symbol, handle, [&] {
    for (Handle member : find_list(handle, of_tensors)->members) {
      require_member(member, of_tensors);
      retire(member);
    }
  });
}

}  // namespace

extern "C" Handle aclCreateTensor(const i64* sizes, u64 rank, Type type, const i64* strides,
                                  i64 offset, Format layout, const i64* storage_sizes,
                                  u64 storage_rank, void* base) {
  return create(__func__, [&] {
    require_initialised();
    REQUIRE((!rank || (sizes && strides)) && (!storage_rank || storage_sizes), kNullArgument,
            "sizes or strides are null");
    EXPECT(size_of(type), "there is no data type %d", type);
    EXPECT(name_of(layout), "the format %d is not a plain one", layout);
    EXPECT(offset >= 0, "the offset is negative");
    auto tensor = std::make_shared<Tensor>();
    i64 last = offset, stored = 1;
    for (u64 i = 0; i < rank; ++i) {
      EXPECT(sizes[i] >= 0 && strides[i] >= 0, "a size or stride is negative");
      tensor->view.sizes.push(sizes[i]);
      tensor->view.strides.push(strides[i]);
      last += (sizes[i] - 1) * strides[i];
    }
    for (u64 i = 0; i < storage_rank; ++i) stored *= storage_sizes[i];
    EXPECT(last < stored || !tensor->view.count(),
           "the view reaches element %ld, beyond its storage of %ld", last, stored);
    EXPECT(reinterpret_cast<u64>(base) % 32 == 0, "%p is not aligned to 32 bytes", base);
    tensor->view.type = type;
    tensor->view.layout = layout;
    tensor->base = base;
    tensor->offset = offset * size_of(type);
    tensor->storage_bytes = stored * size_of(type);
    Uses uses;
    if (tensor->view.count()) storage_of(*tensor, uses);
    return tensor;
  });
}

extern "C" Handle aclCreateScalar(const void* value, Type type) {
  return create(__func__, [&] {
    REQUIRE(value, kNullArgument, "the value is null");
    auto scalar = std::make_shared<Scalar>();
    EXPECT(size_of(type), "there is no data type %d", type);
    scalar->view.type = type;
    scalar->view.is_scalar = true;
    memcpy(scalar->view.scalar, value, size_of(type));
    return scalar;
  });
}

extern "C" Handle aclCreateIntArray(const i64* values, u64 count) {
  return create_array(__func__, kI64, values, count);
}

extern "C" Handle aclCreateFloatArray(const float* values, u64 count) {
  return create_array(__func__, kF32, values, count);
}

extern "C" Handle aclCreateBoolArray(const bool* values, u64 count) {
  return create_array(__func__, kBool, values, count);
}

extern "C" Handle aclCreateTensorList(const Handle* tensors, u64 count) {
  return create_list(__func__, true, tensors, count);
}

extern "C" Handle aclCreateScalarList(const Handle* scalars, u64 count) {
  return create_list(__func__, false, scalars, count);
}

// The caller frees the sizes with delete[].
API aclGetViewShape(Handle tensor, i64** sizes, u64* rank) {
  return serve(__func__, [&] {
    REQUIRE(tensor && sizes && rank, kNullArgument, "an argument is null");
    const Shape& shape = find<Tensor>(tensor, kBadArgument)->view.sizes;
    *rank = shape.rank;
    *sizes = new i64[shape.rank];
    std::copy_n(shape.at, shape.rank, *sizes);
  });
}

API aclDestroyTensor(Handle tensor) {
  return destroy(__func__, tensor, [&] { require_member(tensor, true); });
}

API aclDestroyScalar(Handle scalar) {
  return destroy(__func__, scalar, [&] { require_member(scalar, false); });
}

API aclDestroyIntArray(Handle array) {
  return destroy(__func__, array, [&] { find_array(array, kI64); });
}

API aclDestroyFloatArray(Handle array) {
  return destroy(__func__, array, [&] { find_array(array, kF32); });
}

API aclDestroyBoolArray(Handle array) {
  return destroy(__func__, array, [&] { find_array(array, kBool); });
}

API aclDestroyTensorList(Handle list) {
  return destroy_list(__func__, true, list);
}

API aclDestroyScalarList(Handle list) {
  return destroy_list(__func__, false, list);
}

API aclSetAclOpExecutorRepeatable(Handle executor) {
  return serve(__func__, [&] { find<Executor>(executor, kBadArgument)->repeatable = true; });
}

API aclDestroyAclOpExecutor(Handle executor) {
  return destroy(__func__, executor, [&] { find<Executor>(executor, kBadArgument); });
}

}  // namespace fake
