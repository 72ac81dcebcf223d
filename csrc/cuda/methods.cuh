// The ways to convolve. Each has a forward pass, which serves the input gradient too, and a weight gradient.
#pragma once

#include "core/problem.h"
#include "cuda/queue.h"

namespace convolt::cuda {

void direct_conv(const Queue& queue, const Conv<float>& conv);
void direct_weight_grad(const Queue& queue, const WeightGrad<float>& grad);

bool depthwise_suits(const ConvShape& shape);
void depthwise_conv(const Queue& queue, const Conv<float>& conv);
bool depthwise_spreads(const ConvShape& forward);
void depthwise_spread(const Queue& queue,
                      const Conv<float>& conv);  // as if x had a zero between any two cells
void depthwise_weight_grad(const Queue& queue, const WeightGrad<float>& grad);  // and the bias's

bool winograd_applies(const ConvShape& shape);
bool winograd_pays(const ConvShape& shape);
void winograd_conv(const Queue& queue, const Conv<float>& conv);
void winograd_weight_grad(const Queue& queue, const WeightGrad<float>& grad);

}  // namespace convolt::cuda
