// Vectors. This is the only file with intrinsics.
//
// Every file in this folder is compiled once for each instruction set and element type `T`, each time in a
// namespace of its own.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "core/machine.h"

// A register tile stays in registers only if the loops over it are unrolled.
#define CONVOLT_UNROLL _Pragma("GCC unroll 32")
#define CONVOLT_INLINE __attribute__((always_inline))

namespace convolt::CONVOLT_TARGET {

#if CONVOLT_BITS == 32
using T = float;
using Int = std::int32_t;
#define CONVOLT_TYPED(intrinsic) intrinsic##_ps
#else
using T = double;
using Int = std::int64_t;
#define CONVOLT_TYPED(intrinsic) intrinsic##_pd
#endif

// The register tile of the micro-kernel is kTileRows by kTileVectors, or kNarrowTileRows by fewer vectors.
#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32, kTileRows = 6, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16, kTileRows = 6, kTileVectors = 2;
#elif defined(__ARM_NEON) && !defined(CONVOLT_GENERIC)
constexpr int kVectorBytes = 16, kRegisters = 32, kTileRows = 8, kTileVectors = 2;
#else
constexpr int kVectorBytes = 16, kRegisters = 16, kTileRows = 5, kTileVectors = 2;
#endif
constexpr int kNarrowTileRows = 8;

constexpr Index kLanes = kVectorBytes / sizeof(T);
constexpr Index kPanel = kTileVectors * kLanes;  // columns of a register tile
constexpr Index kLine = kCacheLine / sizeof(T);
constexpr Machine kMachine{sizeof(T), kLanes, kPanel, kRegisters};

typedef T Vec __attribute__((vector_size(kVectorBytes)));
typedef Int IntVec __attribute__((vector_size(kVectorBytes)));

// Weights that are mapped from a file may lie at any address.
typedef T Unaligned __attribute__((aligned(1)));
typedef T UnalignedVec __attribute__((vector_size(kVectorBytes), aligned(1)));
inline T element(const T* p) { return *reinterpret_cast<const Unaligned*>(p); }

inline Vec splat(T x) { return x - Vec{}; }
inline Vec load(const T* p) { return *reinterpret_cast<const UnalignedVec*>(p); }
inline void store(T* p, Vec v) { *reinterpret_cast<UnalignedVec*>(p) = v; }

// Two adjacent elements, again and again.
inline Vec splat_pair(const T* p) {
#if defined(__AVX512F__) && CONVOLT_BITS == 32
  return Vec(_mm512_maskz_broadcastq_epi64(-1, _mm_loadu_si64(p)));
#elif defined(__AVX512F__)
  return Vec(_mm512_maskz_broadcast_i32x4(-1, _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(p))));
#else
  Vec v;
  for (int i = 0; i < kLanes; i++) v[i] = element(p + i % 2);
  return v;
#endif
}

// As many elements as fill a vector of doubles.
constexpr Index kDoubleLanes = kVectorBytes / sizeof(double);
typedef double Doubles __attribute__((vector_size(kVectorBytes)));
inline Doubles load_doubles(const T* p) {
  typedef T Narrow __attribute__((vector_size(kDoubleLanes * sizeof(T)), aligned(1)));
  const Narrow narrow = *reinterpret_cast<const Narrow*>(p);
#if defined(__AVX512F__) && CONVOLT_BITS == 32
  return _mm512_maskz_cvtps_pd(-1, narrow);
#else
  return __builtin_convertvector(narrow, Doubles);
#endif
}

// Lane i of the result is lane Pick(i) of `a` and `b` laid end to end.
template <auto Pick>
CONVOLT_INLINE inline Vec shuffle(Vec a, Vec b) {
  return [&]<int... i>(std::integer_sequence<int, i...>) CONVOLT_INLINE {
    return __builtin_shufflevector(a, b, Pick(i)...);
  }(std::make_integer_sequence<int, kLanes>());
}

// The same with lanes that are known only at run time, taken modulo their range.
inline Vec pick(Vec a, Vec b, IntVec lanes) {
#if defined(__AVX512F__)
  return CONVOLT_TYPED(_mm512_permutex2var)(a, __m512i(lanes), b);
#elif defined(__clang__)
  Vec picked;
  for (int i = 0; i < kLanes; i++) picked[i] = (lanes[i] & kLanes ? b : a)[lanes[i] & (kLanes - 1)];
  return picked;
#else
  return __builtin_shuffle(a, b, lanes);
#endif
}

inline Vec pick(Vec a, IntVec lanes) {
#if defined(__clang__)
  return pick(a, a, lanes);
#else
  return __builtin_shuffle(a, lanes);
#endif
}

inline IntVec lane_numbers() {
  IntVec numbers{};
  CONVOLT_UNROLL
  for (int i = 0; i < kLanes; i++) numbers[i] = i;
  return numbers;
}

// Loads and stores of the first `n` lanes, 0 <= n <= kLanes, which touch no other memory. Other lanes read 0.
// With AVX-512 a mask costs less than the branch that would avoid it.
CONVOLT_INLINE inline bool whole(Index n) {
  return (kVectorBytes < 64 || __builtin_constant_p(n)) && n == kLanes;
}

CONVOLT_INLINE inline Vec load(const T* p, Index n) {
  if (whole(n)) return load(p);
#if defined(__AVX512F__)
  return CONVOLT_TYPED(_mm512_maskz_loadu)((1u << n) - 1, p);
#elif defined(__AVX2__)
  return CONVOLT_TYPED(_mm256_maskload)(p, __m256i(lane_numbers() < Int(n)));
#else
  Vec v{};
  CONVOLT_UNROLL
  for (int i = 0; i < kLanes - 1; i++) v[i] = i < n ? element(p + i) : 0;
  return v;
#endif
}

// The same for n < 2 * Part, by halves. That takes an AMD Zen 3 a third of the time of a masked store.
template <int Part = kLanes / 2>
CONVOLT_INLINE inline void store_parts(T* p, Vec v, Index n) {
  typedef T Piece __attribute__((vector_size(Part * sizeof(T)), aligned(1)));
  if (n & Part) {
    Piece piece;
    std::memcpy(&piece, &v, sizeof piece);
    *reinterpret_cast<Piece*>(p) = piece;
    p += Part, v = shuffle<[](int i) { return i ^ Part; }>(v, v);
  }
  if constexpr (Part > 1) store_parts<Part / 2>(p, v, n);
}

CONVOLT_INLINE inline void store(T* p, Vec v, Index n) {
  if (whole(n)) return store(p, v);
#if defined(__AVX512F__)
  CONVOLT_TYPED(_mm512_mask_storeu)(p, (1u << n) - 1, v);
#else
  store_parts(p, v, n);
#endif
}

// Any run of a vector's lanes, for loads that touch no other memory. Stores take runs from lane 0 that are
// not whole().
struct Lanes {
#if defined(__AVX512F__)
  std::uint16_t mask;

  CONVOLT_INLINE static Lanes of(Range run) { return {std::uint16_t((1u << run.end()) - (1u << run.first))}; }
  CONVOLT_INLINE Vec load(const T* p) const { return CONVOLT_TYPED(_mm512_maskz_loadu)(mask, p); }
  CONVOLT_INLINE void store(T* p, Vec v) const { CONVOLT_TYPED(_mm512_mask_storeu)(p, mask, v); }

  // Keeps the compiler from moving the mask into its register again for each use.
  CONVOLT_INLINE Lanes held() const {
    Lanes same = *this;
    asm("" : "+Yk"(same.mask));
    return same;
  }
#elif defined(__AVX2__)
  IntVec mask;

  CONVOLT_INLINE static Lanes of(Range run) {
    return {(lane_numbers() >= Int(run.first)) & (lane_numbers() < Int(run.end()))};
  }
  CONVOLT_INLINE Vec load(const T* p) const { return CONVOLT_TYPED(_mm256_maskload)(p, __m256i(mask)); }
  CONVOLT_INLINE void store(T* p, Vec v) const {
    store_parts(p, v, std::bit_width(unsigned(CONVOLT_TYPED(_mm256_movemask)(Vec(mask)))));
  }
  CONVOLT_INLINE Lanes held() const { return *this; }
#else
  int first, end;

  CONVOLT_INLINE static Lanes of(Range run) { return {int(run.first), int(run.end())}; }
  CONVOLT_INLINE Vec load(const T* p) const {
    if (end - first == kLanes) return CONVOLT_TARGET::load(p);
    Vec v{};
    for (int i = first; i < end; i++) v[i] = p[i];
    return v;
  }
  CONVOLT_INLINE void store(T* p, Vec v) const { store_parts(p, v, end); }
  CONVOLT_INLINE Lanes held() const { return *this; }
#endif
};

inline bool is_aligned(const T* p) { return reinterpret_cast<std::uintptr_t>(p) % kVectorBytes == 0; }

// An aligned store past the caches, which spares reading what is about to be overwritten. Other threads may
// not see it before finish_streaming(). It is for whole cache lines, whose vectors follow at once.
inline void stream(T* p, Vec v) {
#if defined(__AVX512F__)
  CONVOLT_TYPED(_mm512_stream)(p, v);
#elif defined(__AVX2__)
  CONVOLT_TYPED(_mm256_stream)(p, v);
#else
  store(p, v);
#endif
}

inline void finish_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

// GCC drops the calls of a function that does nothing but this, unless it is inlined by force.
template <int CacheLevel = 2>
CONVOLT_INLINE inline void prefetch(const void* address) {
  __builtin_prefetch(address, 0, 4 - CacheLevel);
}

// The same for 1 <= n <= kLanes elements that lie two apart.
inline Vec load_alternate(const T* p, Index n) {
  const Index cells = 2 * n - 1, low = std::min(cells, kLanes);
  return shuffle<[](int i) { return 2 * i; }>(load(p, low), load(p + low, cells - low));
}

// The same for elements that lie `Step` apart, which takes as many loads.
template <int Step>
CONVOLT_INLINE inline Vec load_spaced(const T* p, Index n) {
  const auto part = [&](int i) CONVOLT_INLINE {
    return i < Step ? load(p + i * kLanes, std::clamp<Index>((n - 1) * Step + 1 - i * kLanes, 0, kLanes))
                    : Vec{};
  };
  Vec v{};
  CONVOLT_UNROLL
  for (int i = 0; i < Step; i += 2) {
    const IntVec places = lane_numbers() * Step - Int(i * kLanes);
    v = places >= 0 ? pick(part(i), part(i + 1), places) : v;
  }
  return v;
}

inline void store_alternate(T* p, Vec v, Index n) {
#if defined(__AVX512F__)
  const unsigned mask = 0x55555555u >> (32 - 2 * n);
  CONVOLT_TYPED(_mm512_mask_storeu)(p, mask, shuffle<[](int i) { return i / 2; }>(v, v));
  CONVOLT_TYPED(_mm512_mask_storeu)(p + kLanes, mask >> kLanes,
                                    shuffle<[](int i) { return (kLanes + i) / 2; }>(v, v));
#else
  CONVOLT_UNROLL
  for (int i = 0; i < kLanes; i++) {
    if (i == n) break;
    p[2 * i] = v[i];
  }
#endif
}

inline Vec sqrt(Vec v) {
#if defined(__AVX512F__)
  return CONVOLT_TYPED(_mm512_maskz_sqrt)(-1, v);
#elif defined(__AVX2__)
  return CONVOLT_TYPED(_mm256_sqrt)(v);
#else
  for (int i = 0; i < kLanes; i++) v[i] = __builtin_sqrt(v[i]);
  return v;
#endif
}

// Stops the compiler from loading a value again for each of its uses.
inline Vec in_register(Vec v) {
#if defined(__x86_64__)
  asm("" : "+v"(v));
#endif
  return v;
}

// Stops it from putting off the work for a value, and keeping its operands instead.
inline Vec computed(Vec v) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(v));
#endif
  return v;
}

// Stops it from keeping all that follows from a pointer or a number, for which there are too few registers.
template <class Scalar>
inline Scalar in_register(Scalar value) {
  asm("" : "+r"(value));
  return value;
}

inline Vec first_if_greater(Vec a, Vec b) {
#if defined(__AVX512F__)
  return CONVOLT_TYPED(_mm512_maskz_max)(-1, a, b);
#elif defined(__AVX2__)
  return CONVOLT_TYPED(_mm256_max)(a, b);
#else
  return a > b ? a : b;
#endif
}

// Both keep NaN.
inline Vec relu(Vec v) { return first_if_greater(Vec{}, v); }
inline Vec max(Vec a, Vec b) { return b == b ? first_if_greater(b, a) : b; }

template <int Half = kLanes / 2>
CONVOLT_INLINE inline T sum_lanes(Vec v) {
  v += shuffle<[](int i) { return i ^ Half; }>(v, v);
  if constexpr (Half > 1) return sum_lanes<Half / 2>(v);
  return v[0];
}

// One step of a transposition: swaps blocks of `Half` lanes across the diagonal.
template <int Half>
CONVOLT_INLINE inline void swap_blocks(Vec& upper, Vec& lower) {
  const Vec a = upper, b = lower;
  upper = shuffle<[](int i) { return i & Half ? kLanes + i - Half : i; }>(a, b);
  lower = shuffle<[](int i) { return i & Half ? kLanes + i : i + Half; }>(a, b);
}

template <int Half = kLanes / 2>
CONVOLT_INLINE inline void transpose(Vec (&rows)[kLanes]) {
  CONVOLT_UNROLL
  for (int row = 0; row < kLanes; row++) {
    if (!(row & Half)) swap_blocks<Half>(rows[row], rows[row + Half]);
  }
  if constexpr (Half > 1) transpose<Half / 2>(rows);
}

// Lane i of the result is the sum of the lanes of row i. Spoils the rows.
template <int Half = kLanes / 2>
CONVOLT_INLINE inline Vec sum_each(Vec (&rows)[kLanes]) {
  CONVOLT_UNROLL
  for (int row = 0; row < Half; row++) {
    swap_blocks<Half>(rows[row], rows[row + Half]);
    rows[row] += rows[row + Half];
  }
  if constexpr (Half > 1) return sum_each<Half / 2>(rows);
  return rows[0];
}

template <int Rows, int Columns, class Body>
CONVOLT_INLINE inline void for_tile(Body body) {
  CONVOLT_UNROLL
  for (int i = 0; i < Rows; i++) {
    CONVOLT_UNROLL
    for (int j = 0; j < Columns; j++) body(i, j);
  }
}

// Calls `body(i, lanes)` for each vector of `count` elements.
template <class Body>
CONVOLT_INLINE inline void for_each_vector(Index count, Body body) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, count - i);
}

}  // namespace convolt::CONVOLT_TARGET
