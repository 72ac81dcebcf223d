// The input gradient, which is also the transposed convolution: a forward pass for each phase of the stride.
#include "core/conv.h"
#include "core/phases.h"
#include "core/simplify.h"
#include "core/unfolded.h"

namespace convolt {
namespace {

// Elements of the input gradient that stay in cache while all the phases of a stride write to them.
constexpr Index kBandElements = 128 << 10;

template <class T>
void run(const Conv<T>& conv, Algorithm algorithm) {
  kernels<T>().conv(conv, planner(conv, Packing::kEachCall).choose(algorithm), nullptr);
}

// Computes the part of the input gradient that `row` and `column` describe.
template <class T>
Conv<T> phase_conv(const Conv<T>& whole, const Phase& row, const Phase& column) {
  Conv<T> conv = whole.writing(phase_cells(whole.y, whole, row, column));
  static_cast<ConvShape&>(conv) = {conv.y.size[kN],   whole.groups, whole.out_channels,
                                   whole.in_channels, row.axis,     column.axis};
  conv.filters.first = phase_taps(whole.filters.first, row, column);
  return simplified(conv, true);
}

// Writes the empty sum, which belongs where no tap reaches, to all of `band.y`.
template <class T>
void fill(Conv<T> band) {
  if (band.epilogue == Epilogue<T>{})
    return kernels<T>().copy(by_channel(band.bias, band.y.size), band.y, false);
  band.images = band.y.size[kN];
  band.out_channels = std::exchange(band.in_channels, 0);
  band.rows.outputs = band.y.size[kH];
  band.columns.outputs = band.y.size[kW];
  run(simplified(band, false), Algorithm::kDirect);
}

// Does the cells beyond the last of some windows that tile an axis, so that its phases need no padding.
template <class T>
void fill_margins(Conv<T>& whole) {
  for (const auto& [axis, dim] : {std::pair{&whole.rows, kH}, {&whole.columns, kW}}) {
    const Index reached = axis->reach({0, axis->outputs}).end();
    if (axis->taps != axis->stride || reached <= 0 || reached >= axis->inputs) continue;
    fill(whole.writing(whole.y.slice(dim, {reached, axis->inputs - reached})));
    whole.y = whole.y.slice(dim, {0, axis->inputs = reached});
  }
}

template <class T>
void run_phases(const Conv<T>& band, const std::vector<Phase>& rows, const std::vector<Phase>& columns,
                Algorithm algorithm) {
  if (leaves_gaps(band.rows, rows) || leaves_gaps(band.columns, columns)) fill(band);
  for (const Phase& row : rows) {
    for (const Phase& column : columns) run(phase_conv(band, row, column), algorithm);
  }
}

// The problem of some images, groups and rows of the input gradient, with just the part of `grad_y` it reads.
template <class T>
Conv<T> band_of(const Conv<T>& whole, Range images, Range groups, Range cells) {
  const Axis& axis = whole.rows;
  const Index span = (axis.taps - 1) * axis.dilation;
  const Range outputs =
      inside(axis.source(0) + span - cells.first, axis.stride, axis.outputs, cells.count + span);
  Conv<T> band =
      whole.writing(whole.y.slice(kN, images).slice(kC, groups.times(whole.in_channels)).slice(kH, cells));
  band.x = whole.x.slice(kN, images).slice(kC, groups.times(whole.out_channels)).slice(kH, outputs);
  band.rows.inputs = cells.count, band.rows.outputs = outputs.count;
  band.rows.pad += cells.first - outputs.first * axis.stride;
  band.groups = groups.count;
  band.filters.first = whole.filters.group(groups.first);
  if (band.bias) band.bias += groups.first * whole.in_channels;
  return band;
}

// Whether it is above all `grad_y`, which each phase reads again, that a band should keep in cache.
template <class T>
bool rereads(const Conv<T>& whole) {
  return !planar(whole.x) && whole.x.count() > whole.y.count();
}

// The phases of a stride interleave, so a task takes a band through all of them while it is in cache. That is
// for few weights: with many, it is the weights that are dear, and each phase is a job for all threads.
template <class T>
void run_bands(const Conv<T>& whole, const std::vector<Phase>& rows, const std::vector<Phase>& columns,
               Algorithm algorithm) {
  const View<T>& all = whole.y;
  const Index stride = whole.rows.stride, channels = whole.in_channels, lanes = kernels<T>().machine.lanes;
  // Planes are turned channels-last once for all phases: both arrays if their rows would be short or widely
  // spaced, and `grad_y` if each phase has next to nothing to do with each of its many planes.
  const bool ragged =
      all.size[kW] < lanes || (whole.columns.stride > 2 && !leaves_gaps(whole.columns, columns));
  const bool turns_y =
      planar(all) && all.size[kC] >= lanes && ragged && !whole.epilogue.add && !whole.epilogue.gate;
  const bool turns_x =
      planar(whole.x) && whole.x.size[kC] >= lanes &&
      (turns_y || (whole.out_channels >= 128 * channels && rows.size() * columns.size() > 1));
  // Bands of narrow groups' planes keep their rows long. The blocks' rows count sets of groups.
  const bool by_planes = planar(all) && channels < lanes / 2 && !turns_y;
  const Index groups = by_planes && !turns_x ? 1 : whole.groups;
  const Index row = rereads(whole) || turns_x ? whole.out_channels * whole.columns.outputs / stride : 0;
  const Index band_rows =
      std::max(kBandElements / (groups * std::max(row, channels * all.size[kW])), 2 * whole.rows.taps);
  const Blocks bands(whole.images, {whole.groups, groups}, {all.size[kH], stride}, band_rows / stride, 1, 2);
  // Results that go past the caches must be whole cache lines, as those of a depthwise method are.
  const bool whole_lines = !planar(all) && channels == 1 && whole.out_channels == 1 &&
                           whole.groups % lanes == 0 && !leaves_gaps(whole.rows, rows) &&
                           !leaves_gaps(whole.columns, columns);
  const bool streams_copy = whole.past_caches && !whole_lines && kernels<T>().machine.has_line_vectors();
  // Too few bands for the threads leave them to the phases.
  const int threads = threads_for(double(all.count() + whole.x.count()));
  parallel_for(bands.count(), bands.count() < threads ? 1 : threads, [&](Index i) {
    Conv<T> band = band_of(whole, bands[i].images, bands[i].rows, bands[i].columns);
    if (!band.rows.outputs) return fill(band);
    const bool turned = turns_x && band.x.count() <= 4 * kBandElements;
    const Scratch<T> pixels(turned ? band.x.count() : 0);
    if (turned) {
      const View<T> copy = pixel_major(pixels.data(), band.x.size, band.x.size[kC]);
      kernels<T>().copy(band.x, copy, false);
      band.x = copy;
    }
    const View<T> target = band.y;
    const bool staged = (turns_y || streams_copy) && target.count() <= 4 * kBandElements;
    const Scratch<T> buffer(staged ? target.count() : 0);
    if (staged)
      band.y = by_planes ? c_ordered(buffer.data(), target.size)
                         : pixel_major(buffer.data(), target.size, target.size[kC]);
    band.past_caches &= whole_lines;
    run_phases(band, phases(band.rows), columns, algorithm);
    if (staged) kernels<T>().copy(band.y, target, whole.past_caches);
  });
}

}  // namespace

template <class T>
void Convolution<T>::input_grad(View<const T> grad_y, View<const T> weight, const T* bias, View<T> grad_x,
                                Epilogue<T> epilogue) const {
  // The sizes are those of the forward pass; the arrays have swapped roles.
  Conv<T> whole{shape(grad_x.size, grad_y.size),
                grad_y,
                Filters<const T>::of(weight, groups),
                bias,
                grad_x,
                epilogue,
                past_caches(grad_y, grad_x, epilogue)};
  if (!grad_x.count()) return;
  const bool strided = whole.rows.stride * whole.columns.stride > 1;
  // The phases of a stride move the weights more often, so unfolding pays for longer.
  const Index few_pixels = strided && whole.taps() > 1 ? std::min<Index>(whole.out_channels / 4, 36)
                                                       : std::min<Index>(whole.out_channels / 16 - 1, 12);
  if (algorithm != Algorithm::kWinograd && epilogue == Epilogue<T>{} &&
      Unfolded<T>::suits(whole, weight, few_pixels)) {
    fill(whole);
    return Unfolded<T>(whole, grad_y).add_input_grad(weight, grad_x);
  }
  const Algorithm allowed = permitted(algorithm, whole);
  fill_margins(whole);
  weight = drop_dead_taps(whole, weight);
  if (!bias) fold_window(whole, whole.y, weight);
  whole.filters = Filters<const T>::of(weight, groups);

  const std::vector<Phase> rows = phases(whole.rows), columns = phases(whole.columns);

  // Each phase of a stride takes a few taps of every filter, which is quick only along adjacent channels.
  const bool reorders = strided && !rows.empty() && !columns.empty() && whole.taps() > 1 &&
                        whole.in_channels >= kernels<T>().machine.lanes && planar(weight);
  const Scratch<T> reordered(reorders ? weight.count() : 0);
  if (reorders) {
    const View<T> target = pixel_major(reordered.data(), weight.size, whole.in_channels);
    kernels<T>().copy(weight, target, false);
    whole.filters = Filters<const T>::of(weight = target, groups);
  }

  if (strided && whole.weights() * (rereads(whole) || whole.past_caches ? 2 : 8) < kBandElements) {
    run_bands(whole, rows, columns, allowed);
  } else {
    run_phases(whole, rows, columns, allowed);
  }

  // The zeros around `grad_y` are no part of the problem, and must not turn an infinite weight into NaN. Such
  // a weight shows wherever its tap reads `grad_y`, so the first image tells whether to look for one.
  const View<const T> probe = grad_x.slice(kN, {0, 1});
  if (probe.count() < weight.count() && !epilogue.gate && kernels<T>().all_finite(probe)) return;
  if (kernels<T>().all_finite(weight)) return;
  for (const Phase& row : without_padding(rows, whole.rows.stride)) {
    for (const Phase& column : without_padding(columns, whole.columns.stride)) {
      run(phase_conv(whole, row, column), Algorithm::kDirect);
    }
  }
}

template void Convolution<float>::input_grad(View<const float>, View<const float>, const float*, View<float>,
                                             Epilogue<float>) const;
template void Convolution<double>::input_grad(View<const double>, View<const double>, const double*,
                                              View<double>, Epilogue<double>) const;

}  // namespace convolt
