// The least that PyTorch's CPU build needs in order to have tensors on "cuda:0".
#include <ATen/EmptyTensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

extern "C" int emulator_allocate(void **pointer, size_t bytes, int gpu);

namespace {
struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void *data;
    emulator_allocate(&data, bytes + 8, 0);
    return {data, data, [](void *) {}, c10::Device(c10::kCUDA, 0)};
  }
  void copy_data(void *to, const void *from, size_t bytes) const override { memcpy(to, from, bytes); }
} allocator;

at::Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  const c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_strided_generic(shape, strides, &allocator, keys, c10::dtype_or_default(dtype));
}

using Guard = c10::impl::NoOpDeviceGuardImpl<c10::kCUDA>;
C10_REGISTER_GUARD_IMPL(CUDA, Guard)
TORCH_LIBRARY_IMPL(aten, CUDA, library) { library.impl("empty_strided", empty_strided); }
}  // namespace
