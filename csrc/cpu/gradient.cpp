#include "cpu/gradient.h"

#include <cmath>

#include "core/threads.h"
#include "cpu/copy.h"

namespace convolt::CONVOLT_TARGET {
namespace {

constexpr Index kSumRun = 1024;  // elements that are added up in `T` before their sum moves to a double

// The sum of `term(i)` for i below `count`, on four accumulators.
template <class Term>
CONVOLT_INLINE inline Vec sum_vectors(Index count, Term term) {
  Vec sums[4] = {};
  Index i = 0;
  for (; i + 4 <= count; i += 4) {
    CONVOLT_UNROLL
    for (int j = 0; j < 4; j++) sums[j] += term(i + j);
  }
  for (; i < count; i++) sums[0] += term(i);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

CONVOLT_INLINE inline Vec sum_run(const T* data, Index count) {
  const Index whole = count / kLanes;
  return sum_vectors(whole, [&](Index i) { return load(data + i * kLanes); }) +
         load(data + whole * kLanes, count % kLanes);
}

void add_channel_sums(const View<const T>& x, double* sums) {
  const Loops pixels = merged_loops({x.size[kN], 1, x.size[kH], x.size[kW]}, x.stride, x.stride);
  const Loop inner = pixels[0];
  const bool along_channels = x.channels_adjacent() && inner.from != 1;
  const Index step = along_channels ? kLanes : 1;
  for (Index c = 0; c < x.size[kC]; c += step) {
    const Index lanes = std::min(step, x.size[kC] - c);
    Vec sum{};
    Index pending = 0;
    const auto flush = [&] {
      for (Index i = 0; i < lanes; i++) sums[c + i] += along_channels ? sum[i] : sum_lanes(sum);
      sum = Vec{};
      pending = 0;
    };
    for_each_run(pixels, [&](Index offset, Index) {
      for (Index first = 0; first < inner.count; first += kSumRun) {
        const T* run = x.at(0, c) + offset + first * inner.from;
        const Index count = std::min(kSumRun, inner.count - first);
        sum += inner.from == 1
                   ? sum_run(run, count)
                   : sum_vectors(count, [&](Index i) { return load(run + i * inner.from, lanes); });
        if ((pending += count) >= kSumRun) flush();
      }
    });
    flush();
  }
}

}  // namespace

bool is_finite(const View<const T>& array) {
  const Loops loops = merged_loops(array.size, array.stride, array.stride);
  const Loop inner = loops[0];
  const Index whole = inner.from == 1 ? inner.count / kLanes : 0;
  Vec vectors{};
  T rest = 0;
  for_each_run(loops, [&](Index i, Index) CONVOLT_INLINE {
    const T* run = array.data + i;
    vectors += sum_vectors(whole, [&](Index k) { return load(run + k * kLanes) * 0; });
    for (Index k = whole * kLanes; k < inner.count; k++) rest += element(run + k * inner.from) * 0;
  });
  return sum_lanes(vectors) + rest == 0;
}

double sum_of_squares(const View<const T>& array) {
  const Loops loops = merged_loops(array.size, array.stride, array.stride);
  const Loop inner = loops[0];
  constexpr int kSums = 8;
  Doubles sums[kSums] = {};
  double total = 0;
  for_each_run(loops, [&](Index i, Index) CONVOLT_INLINE {
    const T* run = array.data + i;
    Index k = 0;
    const auto add_squares = [&]<int Count>() CONVOLT_INLINE {
      for (; inner.from == 1 && k + Count * kDoubleLanes <= inner.count; k += Count * kDoubleLanes) {
        CONVOLT_UNROLL
        for (int j = 0; j < Count; j++)
          sums[j] += load_doubles(run + k + j * kDoubleLanes) * load_doubles(run + k + j * kDoubleLanes);
      }
    };
    add_squares.template operator()<kSums>();
    add_squares.template operator()<1>();
    for (; k < inner.count; k++)
      total += double(element(run + k * inner.from)) * element(run + k * inner.from);
  });
  CONVOLT_UNROLL
  for (int j = 1; j < kSums; j++) sums[0] += sums[j];
  for (int i = 0; i < kDoubleLanes; i++) total += sums[0][i];
  return total;
}

void channel_sum(const View<const T>& x, T* sums) {
  const Index channels = x.size[kC],
              step = x.channels_adjacent() || x.count() < kSumRun * channels ? kPanel : 1;
  parallel_for(ceil_div(channels, step), threads_for(x.count() / 4.), [&](Index task) {
    const Range range = piece(channels, step, task);
    double wide[kPanel] = {};
    if (x.count()) add_channel_sums(x.slice(kC, range), wide);
    std::copy_n(wide, range.count, sums + range.first);
  });
}

GradientSum::GradientSum(const WeightGrad<T>& problem, const Plan& plan)
    : problem(problem),
      plan(plan),
      out_channels_(problem.grad_weight.size[kN]),
      buffered_(plan.parts > 1 || plan.round < plan.blocks.count()),
      partials_(buffered_ ? plan.parts * round_up(problem.weights(), kLine) : 0),
      biases_(plan.parts * round_up(out_channels_, kLine)) {
  std::fill_n(biases_.data(), plan.parts * round_up(out_channels_, kLine), 0.0);
}

View<T> GradientSum::partial(Index part) const {
  return tap_major(partials_ + part * round_up(problem.weights(), kLine), problem.grad_weight.size,
                   out_channels_);
}

void GradientSum::write(const View<const T>& filters, Index first_out, Index first_in) {
  if (plan.method == Method::kWinograd) {
    energy_ += sum_of_squares(filters);
  } else if (!is_finite(filters)) {
    energy_ = INFINITY;
  }
  copy(filters,
       problem.grad_weight.slice(kN, {first_out, filters.size[kN]}).slice(kC, {first_in, filters.size[kC]}));
}

void GradientSum::Round::add_filters(const View<const T>& filters, Index first_out, Index first_in) const {
  if (!sum.buffered_) return sum.write(filters, first_out, first_in);
  const Index count = filters.size[kN];
  const View<T> to = sum.partial(part).slice(kN, {first_out, count}).slice(kC, {first_in, filters.size[kC]});
  if (first) return copy(filters, to);
  Loops loops = merged_loops({1, to.size[kC], to.size[kH], to.size[kW]}, filters.stride, to.stride);
  std::rotate(loops.begin(), loops.end() - 1, loops.end());
  for_each_run(loops, [&](Index i, Index j) { add(filters.data + i, to.data + j, count); });
}

void GradientSum::Round::add_bias(const View<const T>& grad_y, Index first_out) const {
  if (!sum.problem.grad_bias || channels.in.first) return;
  add_channel_sums(grad_y, sum.biases_ + part * round_up(sum.out_channels_, kLine) + first_out);
}

double GradientSum::run(void (*round)(const Round&)) {
  const Index channel_tasks = plan.channel_tasks();
  parallel_for(plan.parts * channel_tasks, plan.threads, [&](Index task) {
    const Index part = task / channel_tasks;
    const Range blocks = share(plan.blocks.count(), plan.parts, part);
    for (Index i = 0; i * plan.round < blocks.count; i++) {
      const Range some = piece(blocks.count, plan.round, i);
      round({*this,
             part,
             i == 0,
             {blocks.first + some.first, some.count},
             plan.channels(task % channel_tasks)});
    }
  });

  const Index in_channels = problem.in_channels,
              step = round_up(ceil_div(8192, out_channels_ * problem.taps()), kLanes);
  parallel_for(buffered_ ? ceil_div(in_channels, step) : 0,
               threads_for(problem.weights() * (plan.parts + 2) / 4.), [&](Index task) {
                 const Range range = piece(in_channels, step, task);
                 const View<T> total = partial(0).slice(kC, range);
                 const Loops loops = merged_loops(total.size, total.stride, total.stride);
                 for (Index part = 1; part < plan.parts; part++) {
                   const T* other = partial(part).at(0, range.first);
                   for_each_run(loops,
                                [&](Index i, Index) { add(other + i, total.data + i, loops[0].count); });
                 }
                 write(total, 0, range.first);
               });

  for (Index k = 0; problem.grad_bias && k < out_channels_; k++) {
    double total = 0;
    for (Index part = 0; part < plan.parts; part++)
      total += biases_[part * round_up(out_channels_, kLine) + k];
    problem.grad_bias[k] = T(total);
  }
  return energy_;
}

}  // namespace convolt::CONVOLT_TARGET
