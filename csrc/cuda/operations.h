// The primitives on the GPU. Arrays lie in device memory, and any of them may be empty.
#pragma once

#include "core/problem.h"
#include "cuda/queue.h"

namespace convolt::cuda {

// Of an image with its padding. Kernels keep rows and columns in 32 bits, and offsets in 64.
constexpr Index kLongestSide = Index(1) << 29;

enum class Choice { kAuto, kDirect, kWinograd };

struct Convolution : ConvShape {
  Choice choice;

  // `bias` has the sizes (1, K, 1, 1), or no data.
  void forward(const Queue& queue, View<const float> x, View<const float> weight, View<const float> bias,
               View<float> y) const;
  void input_grad(const Queue& queue, View<const float> grad_y, View<const float> weight,
                  View<const float> bias, View<float> grad_x) const;
  void weight_grad(const Queue& queue, View<const float> x, View<const float> grad_y, View<float> grad_weight,
                   float* grad_bias) const;

  // The algorithm and the variant of `forward`.
  std::pair<const char*, const char*> describe() const;
};

void channel_sum(const Queue& queue, View<const float> x, float* out);
void gemm(const Queue& queue, const Gemm<float>& problem);

void max_pool(const Queue& queue, const MaxPool<float>& pool);
void max_pool_grad(const Queue& queue, View<const float> grad_y, View<const std::int64_t> indices,
                   View<float> grad_x);

// The spans lie in host memory.
void avg_pool(const Queue& queue, const AvgPool<float>& pool);
void avg_pool_grad(const Queue& queue, const AvgPool<float>& pool);

}  // namespace convolt::cuda
