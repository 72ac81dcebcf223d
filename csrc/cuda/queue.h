// Where a call's work goes: the caller's stream, and scratch from the caller's allocator.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <memory>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/view.h"

namespace convolt::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error ") + cudaGetErrorName(status) + ": " +
                           cudaGetErrorString(status));
}

// Memory is reused in the order of the stream, so scratch may go while its kernels still wait.
template <class T>
using DeviceMemory = std::shared_ptr<T[]>;

// A call's scratch is one allocation, used as a stack. A dry run, at no address, finds its size.
class Arena {
 public:
  explicit Arena(std::uintptr_t address = 0) : address_(address) {}

  std::shared_ptr<void> take(Index bytes) {
    constexpr Index kAlignment = 256;
    const Index start = *ends_.rbegin(), end = start + round_up(bytes, kAlignment);
    ends_.insert(end);
    peak = std::max(peak, start + bytes);
    return {reinterpret_cast<void*>(address_ + start), [this, end](void*) { ends_.erase(end); }};
  }

  Index peak = 0;

 private:
  std::uintptr_t address_;
  std::set<Index> ends_{0};
};

struct Queue {
  Arena* arena;
  bool dry = true;  // touch no device: only the scratch is of interest
  cudaStream_t stream = nullptr;
  const bool* only_if = nullptr;  // on the device: kernels do nothing unless an earlier one has set this

  template <class T>
  DeviceMemory<T> scratch(Index count) const {
    return count ? std::static_pointer_cast<T[]>(arena->take(count * sizeof(T))) : nullptr;
  }

  // A copy from pageable memory has read its source by the time it returns.
  template <class T>
  DeviceMemory<T> upload(const std::vector<T>& values) const {
    DeviceMemory<T> copy = scratch<T>(values.size());
    if (dry) return copy;
    check(cudaMemcpyAsync(copy.get(), values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice,
                          stream));
    return copy;
  }

  // Waits for the stream.
  template <class T>
  T download(const T* value) const {
    T copy{};
    if (dry) return copy;
    check(cudaMemcpyAsync(&copy, value, sizeof(T), cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
    return copy;
  }
};

}  // namespace convolt::cuda
