// A stand-in for CUDA, so that an ordinary compiler builds csrc/cuda and its kernels run on the CPU.
// It has only what the kernels use. runtime.cpp says how it runs them.
#pragma once

#include <math.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <functional>
#include <map>

#define __host__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __syncthreads() standin::barrier(__FILE_NAME__, __LINE__)

using std::max;
using std::min;

struct alignas(16) float4 {
  float x, y, z, w;
};

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

extern dim3 blockIdx, threadIdx;

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
inline void atomicMax(int* address, int value) { *address = max(*address, value); }

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidResourceHandle,
  cudaErrorLaunchFailure
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaDeviceAttr { cudaDevAttrMaxGridDimX };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
};

struct cudaDeviceProp {
  char name[256];
  int major, minor;
};

namespace standin {
inline thread_local std::map<void*, std::size_t> more_shared_memory;  // by kernel
void barrier(const char* file, int line);
cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
}  // namespace standin

const char* cudaGetErrorName(cudaError_t error);
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return standin::more_shared_memory[reinterpret_cast<void*>(kernel)] = bytes, cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  if (config->dynamicSmemBytes > 48 * 1024 &&
      config->dynamicSmemBytes > standin::more_shared_memory[reinterpret_cast<void*>(kernel)])
    return cudaErrorInvalidConfiguration;
  return standin::launch(*config, [&] { kernel(arguments...); });
}
