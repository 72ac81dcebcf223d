// What planning needs to know of the processor.
#pragma once

#include "core/view.h"

namespace convolt {

// The size of one core's second-level cache, as the system reports it.
Index l2_cache_bytes();

// Whether an array of this size will have left the caches before anybody reads it.
inline bool outgrows_caches(Index bytes) { return bytes >= 16 << 20; }

// Whether items this many bytes apart fall into only a few sets of the first-level cache.
inline bool crowds_cache(Index bytes) { return bytes % 1024 == 0; }

// Whether stores this many bytes apart evict each other from it, which makes them up to four times as slow.
inline bool crowds_stores(Index count, Index bytes) { return count > 9 && bytes % 2048 == 0; }

// One instruction set with one element type. A panel is the width of the micro-kernel's register tile.
struct Machine {
  Index element_bytes, lanes, panel, registers;

  Index line() const { return kCacheLine / element_bytes; }

  // Whether a vector is a whole cache line. If not, only the pixelwise kernel writes past the caches.
  constexpr bool has_line_vectors() const { return lanes * element_bytes == kCacheLine; }

  // Whether there are registers enough for a tile of one vector to take two steps of its sums at a time.
  constexpr bool has_pairs() const { return panel >= 4 * lanes; }

  // Whether it does that. Short sums would not pay for adding up the pairs.
  bool takes_pairs(Index columns, Index depth) const {
    return has_pairs() && columns <= lanes && depth >= 12;
  }

  // A stride of at least `count` elements that spreads rows over all the sets of a cache.
  Index odd_lines(Index count) const { return (ceil_div(count, line()) | 1) * line(); }

  // From one pixel of the direct method's slab to the next.
  Index pitch(Index channels) const {
    if (channels < lanes) return channels;
    const Index whole = round_up(channels, lanes);
    return whole % (16 * line()) ? whole : whole + line();
  }

  // How many items of `elements` elements fit into `bytes`: one at least.
  Index fitting(Index bytes, Index elements) const {
    return std::max<Index>(bytes / element_bytes / elements, 1);
  }
};

}  // namespace convolt
