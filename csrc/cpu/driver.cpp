// Runs a plan: packs the filters that its tasks share, and hands the tasks to its method.
#include <cmath>

#include "core/noise.h"
#include "core/threads.h"
#include "cpu/methods.h"
#include "cpu/operations.h"

namespace convolt::CONVOLT_TARGET {
namespace {

bool transforms_ahead(const Plan& plan) { return plan.method == Method::kWinograd && plan.shared; }

Index packed_size(const ConvShape& shape, const Plan& plan) {
  if (plan.method == Method::kScatter) return 0;
  if (plan.method == Method::kPlanar || plan.method == Method::kDots) return shape.weights();
  if (plan.method == Method::kRowPairs) return shape.groups * row_filter_size(shape, kMachine);
  if (plan.depthwise()) return shape.taps() * shape.in_channels * depthwise_pitch(shape);
  const FilterChunk end{shape.groups, {0, 0}, {0, 0}};
  return transforms_ahead(plan) ? transformed_offset(shape, plan, end)
                                : packed_offset(shape, end, shape.taps());
}

void pack_into(const ConvShape& shape, const Filters<const T>& filters, const Plan& plan, T* to) {
  if (plan.method == Method::kScatter) return;
  if (plan.method == Method::kRowPairs) return pack_row_pairs(shape, filters, to);
  if (plan.depthwise()) return pack_depthwise(shape, filters, to);
  const int threads = threads_for(packed_size(shape, plan) / 4.);
  if (plan.method == Method::kPlanar) {
    const Index size = shape.weights() / shape.groups;
    if (shape.in_channels * shape.out_channels == 1) {
      return copy(filters.across_groups(shape.groups, 0, 0),
                  c_ordered(to, {shape.groups, 1, shape.rows.taps, shape.columns.taps}));
    }
    return parallel_for(shape.groups, threads, [&](Index group) {
      copy(filters.group(group), c_ordered(to + group * size, shape.filter_shape()));
    });
  }
  if (plan.method == Method::kDots) {
    const Index size = shape.taps() * shape.in_channels, pieces = ceil_div(shape.out_channels, kLanes);
    return parallel_for(shape.groups * pieces, threads, [&](Index task) {
      const Index group = task / pieces;
      const Range out = piece(shape.out_channels, kLanes, task % pieces);
      const View<const T> from = filters.group(group).slice(kN, out);
      copy(from,
           pixel_major(to + (group * shape.out_channels + out.first) * size, from.size, shape.in_channels));
    });
  }
  const Index panels = ceil_div(shape.out_channels, kPanel), chunks = ceil_div(shape.in_channels, plan.chunk);
  parallel_for(shape.groups * panels * chunks, threads, [&](Index task) {
    const FilterChunk chunk{task / chunks / panels, piece(shape.out_channels, kPanel, task / chunks % panels),
                            piece(shape.in_channels, plan.chunk, task % chunks)};
    transforms_ahead(plan)
        ? transform_chunk(plan, filters, chunk, to + transformed_offset(shape, plan, chunk))
        : pack_chunk(filters, chunk, to + packed_offset(shape, chunk, shape.taps()));
  });
}

template <auto Body, class Work>
void each_group(const Work& work) {
  for (Index group = work.channels.groups.first; group < work.channels.groups.end(); group++)
    Body(work, group);
}

}  // namespace

Memory pack(const ConvShape& shape, const Filters<const T>& filters, const Plan& plan) {
  Memory memory = allocate(packed_size(shape, plan) * sizeof(T));
  pack_into(shape, filters, plan, static_cast<T*>(memory.get()));
  return memory;
}

void conv(const Conv<T>& problem, const Plan& plan, const T* packed) {
  constexpr void (*kTasks[])(const ConvTask&) = {each_group<direct_group>,
                                                 planar_task,
                                                 depthwise_task,
                                                 depthwise_planar_task,
                                                 each_group<winograd_group>,
                                                 each_group<scatter_group>,
                                                 each_group<dots_group>,
                                                 each_group<row_pairs_group>};
  if (!packed && plan.method == Method::kPlanar && problem.filters.c_ordered(problem.groups))
    packed = problem.filters.first.data;
  const bool pack_now = plan.shared && !packed;
  const Scratch<T> filters(pack_now ? packed_size(problem, plan) : 0);
  if (pack_now) {
    pack_into(problem, problem.filters, plan, filters);
    packed = filters;
  }
  // Neighbouring tasks share a block, unless it is the filters that are worth keeping in one thread's cache.
  const Index blocks = plan.blocks.count(), others = plan.channel_tasks();
  const bool by_channels = problem.weights() > problem.x.count() || plan.method == Method::kPlanar;
  parallel_for(blocks * others, plan.threads, [&](Index task) {
    const Index block = by_channels ? task % blocks : task / others,
                other = by_channels ? task / blocks : task % others;
    kTasks[int(plan.method)]({problem, plan, packed, plan.blocks[block], plan.channels(other), block});
  });
}

Verdict weight_grad(const WeightGrad<T>& problem, const Plan& plan) {
  constexpr void (*kRounds[])(const GradientRound&) = {each_group<direct_round>, planar_round,
                                                       depthwise_round, depthwise_planar_round,
                                                       each_group<winograd_round>};
  GradientSum sum(problem, plan);
  const double energy = sum.run(kRounds[int(plan.method)]);
  if (!std::isfinite(energy)) return Verdict::kNotFinite;
  return sum.expected_energy <= kCancellationLimit * energy ? Verdict::kSound : Verdict::kNoisy;
}

bool all_finite(const View<const T>& array) {
  const auto step = [&](Dim dim) { return array.size[dim] > 1 ? std::abs(array.stride[dim]) : -1; };
  const Dim outer = std::ranges::max(std::array{kN, kC, kH, kW}, {}, step);
  const int threads = threads_for(double(array.count()) / 4);
  const Index parts = std::min<Index>(array.size[outer], threads);
  std::atomic<bool> finite = true;
  parallel_for(parts, threads, [&](Index i) {
    if (!is_finite(array.slice(outer, share(array.size[outer], parts, i)))) finite = false;
  });
  return finite;
}

void parallel_copy(const View<const T>& from, const View<T>& to, bool past_caches) {
  const int threads = threads_for(to.count() / 2.);
  const Blocks blocks(
      to.size[kN], {to.size[kH]}, {to.size[kW]},
      std::max<Index>(32768 / to.size[kC], to.channels_adjacent() || from.channels_adjacent() ? 256 : 16384),
      1, threads);
  parallel_for(blocks.count(), threads, [&](Index i) {
    copy(blocks[i].of(from, {0, to.size[kC]}), blocks[i].of(to, {0, to.size[kC]}), past_caches);
  });
}

}  // namespace convolt::CONVOLT_TARGET
