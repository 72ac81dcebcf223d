// Many long sums, each added up in an order that only the shape decides. A `Sum` has
//
//   kValues                     how many totals an output has
//   locate(output)              what the next two need to know of an output
//   add(place, term, totals)
//   store(place, totals)
#pragma once

#include "cuda/indexing.cuh"
#include "cuda/launch.cuh"

namespace convolt::cuda {

// A team of threads deals out the terms of one output, then adds its totals as a tree.
struct Teams {
  static constexpr int kBlockBits = 8;
  static constexpr Index kMostTerms = 256;  // that a thread adds up accurately

  Index outputs, terms;
  bool along_terms;  // neighbouring threads take neighbouring terms, not neighbouring outputs
  int bits = 0;      // of a team's size
  Index splits = 1;  // teams for one output, in different blocks

  // `fewest_terms` are worth the start of a thread.
  Teams(Index outputs, Index terms, bool along_terms, Index fewest_terms = 8)
      : outputs(outputs), terms(terms), along_terms(along_terms) {
    const auto wants_more = [&](bool regardless) {
      const Index threads = splits << bits, each = terms / threads;
      return each > kMostTerms ||
             (each >= 2 * fewest_terms && (regardless || outputs * threads < 4 * kBusyThreads));
    };
    const int warp_of_outputs =
        along_terms ? 0 : std::bit_width(std::uint64_t(std::clamp<Index>(outputs, 1, 32) - 1));
    while (bits < kBlockBits - warp_of_outputs && wants_more(along_terms && bits < 5)) bits++;
    while (wants_more(false)) splits *= 2;
  }

  Index blocks() const { return ceil_div(outputs, 1 << (kBlockBits - bits)); }
};

template <class Sum>
struct Reduce {
  static constexpr int kThreads = 1 << Teams::kBlockBits, kValues = Sum::kValues,
                       kResident = kValues > 16 ? 1 : 2;
  using Shared = float[kValues][kThreads];

  Sum sum;
  Teams teams;
  Divisor blocks;   // of one split
  Index share;      // terms of one split
  float* partials;  // [split][value][output], or null where there is one split

  __device__ void operator()(Index block, Shared& shared) const {
    const int thread = threadIdx.x, size = 1 << teams.bits, team_bits = Teams::kBlockBits - teams.bits;
    const int member = teams.along_terms ? thread & (size - 1) : thread >> team_bits;
    const int team = teams.along_terms ? thread >> teams.bits : thread & ((1 << team_bits) - 1);
    const Index output = (blocks.split(block) << team_bits) + team, split = block;
    const bool real = output < teams.outputs;
    const auto place = sum.locate(real ? output : 0);
    const Index end = real ? min(teams.terms, (split + 1) * share) : 0;

    float totals[kValues] = {};
#pragma unroll(kValues <= 4 ? 4 : 1)
    for (Index term = split * share + member; term < end; term += size) sum.add(place, term, totals);

    // In each round the upper half of those that are left hands its totals to the lower.
    for (int half = size / 2; half > 0; half /= 2) {
      const int partner = thread + (teams.along_terms ? half : half << team_bits);
      if (half <= member && member < 2 * half) {
#pragma unroll
        for (int v = 0; v < kValues; v++) shared[v][thread] = totals[v];
      }
      __syncthreads();
      if (member < half) {
#pragma unroll
        for (int v = 0; v < kValues; v++) totals[v] += shared[v][partner];
      }
    }

    if (!real || member) return;
    if (!partials) return sum.store(place, totals);
#pragma unroll
    for (int v = 0; v < kValues; v++) partials[(split * kValues + v) * teams.outputs + output] = totals[v];
  }
};

// The sum of the splits' totals, stored as `Sum` would store it.
template <class Sum>
struct Partials {
  static constexpr int kValues = Sum::kValues;

  Sum sum;
  const float* partials;
  Index outputs;

  __device__ Index locate(Index output) const { return output; }
  __device__ void add(Index output, Index split, float (&totals)[kValues]) const {
#pragma unroll
    for (int v = 0; v < kValues; v++) totals[v] += __ldg(partials + (split * kValues + v) * outputs + output);
  }
  __device__ void store(Index output, const float (&totals)[kValues]) const {
    sum.store(sum.locate(output), totals);
  }
};

template <class Sum>
void add_partials(const Queue& queue, const Sum& sum, const float* partials, Index outputs, Index splits) {
  const Teams teams(outputs, splits, false);
  launch(queue, teams.blocks(),
         Reduce<Partials<Sum>>{{sum, partials, outputs}, teams, teams.blocks(), splits, nullptr});
}

template <class Sum>
void reduce(const Queue& queue, const Sum& sum, const Teams& teams) {
  if (!teams.outputs) return;
  const auto partials =
      queue.scratch<float>(teams.splits > 1 ? teams.splits * Sum::kValues * teams.outputs : 0);
  launch(queue, teams.blocks() * teams.splits,
         Reduce<Sum>{sum, teams, teams.blocks(), ceil_div(teams.terms, teams.splits), partials.get()});
  if (teams.splits > 1) add_partials(queue, sum, partials.get(), teams.outputs, teams.splits);
}

// out[i] = the sum over j of Term(data[outputs[i] + terms[j]]). One load gets kValues outputs, or kTerms
// terms.
template <class Term, int kOutputs, int kTerms>
struct RowSums {
  static constexpr int kValues = kOutputs, kWidth = kOutputs * kTerms;
  struct Place {
    Index output, offset;
  };

  const float* data;
  Dimension outputs, terms;
  float* out;
  bool aligned = vector_aligned(data);

  __device__ Place locate(Index i) const { return {i * kValues, outputs[i * kValues].offset}; }
  __device__ void add(const Place& place, Index term, float (&totals)[kValues]) const {
    float values[kWidth];
    fetch(data + (place.offset + terms[term * kTerms].offset), aligned, values);
#pragma unroll
    for (int n = 0; n < kWidth; n++) totals[n % kValues] += Term::of(values[n]);
  }
  __device__ void store(const Place& place, const float (&totals)[kValues]) const {
#pragma unroll
    for (int n = 0; n < kValues; n++) out[place.output + n] = totals[n];
  }

  void run(const Queue& queue) const {
    reduce(queue, *this, {outputs.count / kValues, terms.count / kTerms, terms.denser_than(outputs), 4});
  }
};

template <class Term>
void sum_rows(const Queue& queue, const float* data, const Dimension& outputs, const Dimension& terms,
              float* out) {
  if (outputs.in_fours() && terms.aligned()) return RowSums<Term, 4, 1>{data, outputs, terms, out}.run(queue);
  if (terms.in_fours() && outputs.aligned()) return RowSums<Term, 1, 4>{data, outputs, terms, out}.run(queue);
  RowSums<Term, 1, 1>{data, outputs, terms, out}.run(queue);
}

}  // namespace convolt::cuda
