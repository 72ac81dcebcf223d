// The one way in which kernels start. A kernel is a struct of arguments with
//
//   kThreads, kResident    threads in a block, and blocks that must fit a multiprocessor's registers
//   Shared                 the layout of its shared memory
//   operator()(block, shared)
#pragma once

#include "cuda/queue.h"

namespace convolt::cuda {

// The size of an H100, for which work is cut. No property of the card at hand cuts a sum, or changes a
// result.
constexpr Index kMultiprocessors = 132, kBusyThreads = kMultiprocessors * 512;

// Terms that float32 adds up one after another within the promised 1e-5, even if all are positive.
constexpr Index kLongestSum = 5120;

extern __shared__ float4 shared_memory[];

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResident)
    run(const __grid_constant__ Kernel kernel, Index first_block, const bool* only_if) {
  if (only_if && !*only_if) return;
  kernel(first_block + blockIdx.x, *reinterpret_cast<typename Kernel::Shared*>(shared_memory));
}

// Blocks are numbered in 64 bits, and take as many grids as they need.
template <class Kernel>
void launch(const Queue& queue, Index blocks, const Kernel& kernel) {
  if (queue.dry) return;
  constexpr int kShared = sizeof(typename Kernel::Shared);
  static_assert(kShared <= 99 * 1024, "the most that every card from Ampere on has");
  if (kShared > 48 * 1024)
    check(cudaFuncSetAttribute(run<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, kShared));
  int device, longest_grid;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&longest_grid, cudaDevAttrMaxGridDimX, device));
  for_each_piece({0, blocks}, longest_grid, [&](Range grid) {
    const cudaLaunchConfig_t config{dim3(grid.count), dim3(Kernel::kThreads), kShared, queue.stream};
    check(cudaLaunchKernelEx(&config, run<Kernel>, kernel, grid.first, queue.only_if));
  });
}

template <class Body, int kBlocks>
struct ForEach {
  static constexpr int kThreads = 128, kResident = kBlocks;
  struct Shared {};

  Index count;
  Body body;

  __device__ void operator()(Index block, Shared&) const {
    const Index i = block * kThreads + threadIdx.x;
    if (i < count) body(i);
  }
};

// Calls `body(i)` in a thread of its own for each `i` below `count`. A thread has 512 / kResident registers.
template <int kResident = 4, class Body>
void for_each(const Queue& queue, Index count, const Body& body) {
  using Kernel = ForEach<Body, kResident>;
  launch(queue, ceil_div(count, Kernel::kThreads), Kernel{count, body});
}

}  // namespace convolt::cuda
