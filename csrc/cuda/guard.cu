#include "cuda/guard.cuh"

#include "core/noise.h"
#include "cuda/reduce.cuh"

namespace convolt::cuda {
namespace {

struct Energy {
  __device__ static float of(float x) { return x == 0 ? 0 : x * x + kLeastEnergy<float>; }
};

// All the elements of an array, in the order of its memory.
struct Elements {
  const float* data;
  Dimension cells;
  bool vectors = cells.in_fours(), aligned = vector_aligned(data);

  explicit Elements(const View<const float>& array)
      : data(array.data),
        cells(channels_last(array) ? axes(array, {kC, kW, kH, kN}) : axes(array, {kW, kH, kC, kN})) {}

  Index terms() const { return vectors ? cells.count / 4 : cells.count; }

  __device__ float energy(Index term) const {
    const Index first = vectors ? 4 * term : term;
    if (first >= cells.count) return 0;
    const float* cell = data + cells[first].offset;
    if (!vectors) return Energy::of(__ldg(cell));
    float four[4];
    fetch(cell, aligned, four);
    return Energy::of(four[0]) + Energy::of(four[1]) + Energy::of(four[2]) + Energy::of(four[3]);
  }
};

// One output: the energies of x, of the gradient of y and of the weight's gradient.
struct Cancellation {
  static constexpr int kValues = 3;

  Elements arrays[kValues];
  double taps_per_pixel;
  bool* spoiled;

  __device__ Index locate(Index output) const { return output; }

  __device__ void add(Index, Index term, float (&energies)[kValues]) const {
#pragma unroll
    for (int v = 0; v < kValues; v++) energies[v] += arrays[v].energy(term);
  }

  __device__ void store(Index, const float (&energies)[kValues]) const {
    const double expected = taps_per_pixel * energies[0] * energies[1];  // of unrelated data
    *spoiled = !(isfinite(energies[2]) && expected <= kCancellationLimit * energies[2]);
  }
};

}  // namespace

DeviceMemory<TileVerdict> judge_tiles(const Queue& queue, const Conv<float>& conv, const Tiling& tiling) {
  // The energy of each pixel, with the groups for channels.
  View<const float> groups = conv.x;
  groups.size[kC] = conv.groups, groups.stride[kC] *= conv.in_channels;
  const auto memory = queue.scratch<float>(groups.count());
  sum_rows<Energy>(queue, groups.data, axes(groups, {kW, kH, kC, kN}), {conv.in_channels, conv.x.stride[kC]},
                   memory.get());
  const View<const float> energy = c_ordered(memory.get(), groups.size);

  const auto verdicts = queue.scratch<TileVerdict>(tiling.count * conv.groups);
  TileVerdict* to = verdicts.get();
  const Divisor group_count = conv.groups;
  const int top = conv.rows.pad, left = conv.columns.pad;
  for_each(queue, tiling.count * conv.groups, [=] __device__(Index number) {
    Index tile = number;
    const Index group = group_count.split(tile);
    Square<kPoints> energies;
    Square<kOutputs> noise;
    const Position corner = tiling.corner(tile, group);
    load(energy, {corner.n, group, corner.h - top, corner.w - left}, tiling.spacing, energies);
    from_points<&Scheme::spread>(energies, noise);
    TileVerdict verdict{};
    for_each_cell<kOutputs>([&](int i, int j) {
      float window = 0;
      for_each_cell<kTaps>([&](int down, int across) { window += energies[i + down][j + across]; });
      verdict.zeros |= (window == 0) << (i * kOutputs + j);
      verdict.doubtful |= (window != 0 && !tolerable(noise[i][j], window)) << (i * kOutputs + j);
    });
    to[number] = verdict;
  });
  return verdicts;
}

DeviceMemory<bool> judge_weight_grad(const Queue& queue, const WeightGrad<float>& grad) {
  const auto spoiled = queue.scratch<bool>(1);
  const double taps_per_pixel = double(grad.taps()) * grad.in_channels / grad.x.count();
  const Cancellation sum{
      {Elements(grad.x), Elements(grad.grad_y), Elements(grad.grad_weight)}, taps_per_pixel, spoiled.get()};
  reduce(queue, sum,
         {1, std::max({sum.arrays[0].terms(), sum.arrays[1].terms(), sum.arrays[2].terms()}), true, 4});
  return spoiled;
}

}  // namespace convolt::cuda
