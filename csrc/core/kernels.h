// The operations of one instruction set, and the choice among those.
#pragma once

#include <string>
#include <vector>

#include "core/plan.h"
#include "core/scratch.h"

namespace convolt {

// Arguments are not empty, and results do not overlap inputs unless an operation is elementwise.
template <class T>
struct Kernels {
  Machine machine;

  Memory (*pack)(const ConvShape&, const Filters<const T>&, const Plan&);
  void (*conv)(const Conv<T>&, const Plan&, const T* packed);
  Verdict (*weight_grad)(const WeightGrad<T>&, const Plan&);
  bool (*all_finite)(const View<const T>&);
  void (*channel_sum)(const View<const T>& x, T* sums);
  void (*gemm)(const Gemm<T>&);
  void (*copy)(const View<const T>& from, const View<T>& to, bool past_caches);

  void (*max_pool)(const MaxPool<T>&);
  bool (*max_pool_grad)(const View<const T>& grad_y, const View<const std::int64_t>& indices,
                        const View<T>& grad_x);
  void (*avg_pool)(const AvgPool<T>&);
  void (*avg_pool_grad)(const AvgPool<T>&);

  void (*activate)(Activation, const T* x, const T* add, T* y, Index count);
  void (*activate_grad)(Activation, const T* grad_y, const T* y, T* grad_x, Index count);
  void (*moments)(const Batch&, const T* x, T* mean, T* variance);
  void (*normalize)(const Norm<T>&, const T* add, T* y);
  void (*normalize_sums)(const Norm<T>&, const T* grad_y, T* total, T* moment);
  void (*normalize_grad)(const Norm<T>&, const T* grad_y, const T* slope, const T* offset, T* grad_x);
  void (*sgd_step)(const Sgd&, T* data, const T* grad, T* velocity, Index count);
  void (*adam_step)(const Adam&, T* data, const T* grad, T* mean, T* square, Index count);
};

template <class T>
const Kernels<T>& kernels();

// The instruction sets that this processor runs, best first. The first is in use until another is set.
std::vector<std::string> available_isas();
std::string current_isa();
void set_isa(const std::string& name);

}  // namespace convolt
