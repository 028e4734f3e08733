// How a kernel's threads copy and reduce memory: 128 bits at a time, wherever the addresses allow.
#pragma once

#include "collectives/cuda/job.hpp"
#include "nvshmem/primitives.cuh"

namespace symmem::collectives::cuda {

#include "collectives/reduce_rules.inc"

struct alignas(16) Chunk {
  std::uint32_t words[4];
};

constexpr std::uint32_t kWarpThreads = 32;

/// Loads of this many units are in flight before the first is used, to hide the link's latency.
constexpr std::uint32_t kInFlight = 8;

inline std::size_t smaller(std::size_t one, std::size_t other) { return one < other ? one : other; }

/// Some bytes of an operand.
struct Range {
  std::size_t at;
  std::size_t size;

  /// The `index`-th of its parts of `width` bytes. The last may be short, and any later is empty.
  Range part(std::size_t index, std::size_t width) const {
    const std::size_t before = smaller(index * width, size);
    return {at + before, smaller(width, size - before)};
  }
};

/// One of `count` shares of `nbytes`. Each begins a whole number of lines after the first.
inline Range share_of(std::size_t nbytes, std::uint32_t index, std::uint32_t count) {
  return Range{0, nbytes}.part(index, row_width(nbytes, count));
}

/// A staged row is aligned as its original is, so that both copies of it can move whole Chunks.
inline std::byte* staged_row_in(std::byte* area, std::size_t width, std::uint32_t row,
                                const std::byte* original) {
  return area + (row * (width + nvshmem::kLineBytes)) +
         (reinterpret_cast<std::uintptr_t>(original) % nvshmem::kLineBytes);
}

/// The threads that share a task.
struct Workers {
  std::uint32_t index;
  std::uint32_t count;

  static Workers of_grid() {
    return {(blockIdx.x * blockDim.x) + threadIdx.x, gridDim.x * blockDim.x};
  }
};

/// Calls `visit(row, workers)`. Each row gets its own threads, so that all links are busy at once.
template <class Visit>
void for_each_row(std::uint32_t rows, const Visit& visit) {
  const Workers all = Workers::of_grid();
  const std::uint32_t teams = rows < all.count ? rows : all.count;
  std::uint32_t each = all.count / teams;
  if (each > kWarpThreads) each -= each % kWarpThreads;
  if (all.index / each >= teams) return;
#pragma unroll 1
  for (std::uint32_t row = all.index / each; row < rows; row += teams) {
    visit(row, Workers{all.index % each, each});
  }
}

/// Several addresses: those in `table`, or else `rows`. Each is moved on by `shift`.
struct AddressList {
  std::byte* const* table;
  Rows rows;
  std::uint32_t count;
  std::size_t shift;
  /// The address with this index, if there is one, is `replacement` instead.
  std::uint32_t replaced = ~0U;
  std::byte* replacement = nullptr;

  static AddressList only(std::byte* address) { return {nullptr, {address, 0}, 1, 0}; }

  static AddressList both(std::byte* first, std::byte* second) {
    return {nullptr, {first, 0}, 2, 0, 1, second};
  }

  std::byte* operator[](std::uint32_t index) const {
    if (index == replaced) return replacement;
    return (table ? table[index] : rows.first + (index * rows.pitch)) + shift;
  }

  /// The low bits in which any of them differs from `address`.
  std::uint32_t skew_from(const std::byte* address) const {
    std::uintptr_t differing = 0;
#pragma unroll 1
    for (std::uint32_t index = 0; index < count; ++index) {
      differing |= reinterpret_cast<std::uintptr_t>((*this)[index]) ^
                   reinterpret_cast<std::uintptr_t>(address);
    }
    return differing % sizeof(Chunk);
  }
};

/// A range as a head, a body of whole aligned units, and a tail. A unit of 0 leaves no body.
struct Split {
  Split(const std::byte* start, std::size_t nbytes, std::size_t unit)
      : head(nbytes), body(0), edges(nbytes) {
    if (unit == 0) return;
    head = smaller((0 - reinterpret_cast<std::uintptr_t>(start)) & (unit - 1), nbytes);
    body = (nbytes - head) & ~(unit - 1);
    edges = nbytes - body;
  }

  /// Where the `at`-th byte of the head and the tail together lies.
  std::size_t edge(std::size_t at) const { return at < head ? at : at + body; }

  std::size_t head;
  std::size_t body;
  std::size_t edges;
};

template <class Unit>
void copy_body(const AddressList& to, const std::byte* from, const Split& split, Workers workers) {
  const std::size_t stride = std::size_t{workers.count} * sizeof(Unit);
  const std::size_t end = split.head + split.body;
#pragma unroll 1
  for (std::size_t at = split.head + (workers.index * sizeof(Unit)); at < end;
       at += kInFlight * stride) {
    Unit units[kInFlight] = {};
#pragma unroll
    for (std::uint32_t step = 0; step < kInFlight; ++step) {
      if (at + (step * stride) < end)
        units[step] = *reinterpret_cast<const Unit*>(from + at + (step * stride));
    }
#pragma unroll 1
    for (std::uint32_t index = 0; index < to.count; ++index) {
      std::byte* const place = to[index];
      if (place == from) continue;
#pragma unroll
      for (std::uint32_t step = 0; step < kInFlight; ++step) {
        if (at + (step * stride) < end)
          *reinterpret_cast<Unit*>(place + at + (step * stride)) = units[step];
      }
    }
  }
}

/// Copies to each of `to` that is not `from` itself.
__noinline__ inline void copy(AddressList to, const std::byte* from, std::size_t nbytes,
                              Workers workers) {
  const std::uint32_t skew = to.skew_from(from);
  const Split split(from, nbytes, skew == 0 ? sizeof(Chunk) : skew % 4 == 0 ? 4 : 1);
  if (skew == 0) {
    copy_body<Chunk>(to, from, split, workers);
  } else if (skew % 4 == 0) {
    copy_body<std::uint32_t>(to, from, split, workers);
  } else {
    copy_body<std::byte>(to, from, split, workers);
  }
#pragma unroll 1
  for (std::size_t at = workers.index; at < split.edges; at += workers.count) {
#pragma unroll 1
    for (std::uint32_t index = 0; index < to.count; ++index) {
      if (to[index] != from) to[index][split.edge(at)] = from[split.edge(at)];
    }
  }
}

// A format says how elements are stored, how they are widened, and in what type a total may wrap.
template <class T, class Wraps = T>
struct Native {
  using Stored = T;
  using Wide = T;
  using Wrapping = Wraps;
  static Wide widen(Stored stored) { return stored; }
  static Stored narrow(Wide wide) { return wide; }
};

struct Float16 {
  using Stored = std::uint16_t;
  using Wide = float;
  using Wrapping = float;
  static Wide widen(Stored stored) { return device::from_half(stored); }
  static Stored narrow(Wide wide) { return device::to_half(wide); }
};

struct BFloat16 {
  using Stored = std::uint16_t;
  using Wide = float;
  using Wrapping = float;
  static Wide widen(Stored stored) { return __uint_as_float(std::uint32_t{stored} << 16U); }
  static Stored narrow(Wide wide) {
    return static_cast<Stored>(round_to_bfloat16(__float_as_uint(wide)));
  }
};

/// The running total of the elements in one Unit.
template <class Format, class Unit>
class Total {
 public:
  void start(const Unit& unit) {
    update(unit, [](Wide /*total*/, Wide next) { return next; });
  }

  void add(Reduction reduction, const Unit& unit) {
    using Wrapping = typename Format::Wrapping;
    if (reduction == Reduction::min) {
      update(unit, [](Wide total, Wide next) { return combine<Reduction::min>(total, next); });
    } else if (reduction == Reduction::max) {
      update(unit, [](Wide total, Wide next) { return combine<Reduction::max>(total, next); });
    } else if (reduction == Reduction::prod) {
      update(unit,
             [](Wrapping total, Wrapping next) { return combine<Reduction::prod>(total, next); });
    } else {
      update(unit,
             [](Wrapping total, Wrapping next) { return combine<Reduction::sum>(total, next); });
    }
  }

  Unit finish(Reduction reduction, std::uint32_t inputs) {
    Stored elements[kElements];
#pragma unroll
    for (std::uint32_t at = 0; at < kElements; ++at) {
      if (reduction == Reduction::avg)
        totals_[at] = static_cast<Wide>(totals_[at] / static_cast<Wide>(inputs));
      elements[at] = Format::narrow(totals_[at]);
    }
    Unit unit;
    memcpy(&unit, elements, sizeof unit);
    return unit;
  }

 private:
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  static constexpr std::uint32_t kElements = sizeof(Unit) / sizeof(Stored);

  template <class Step>
  void update(const Unit& unit, const Step& step) {
    Stored elements[kElements];
    memcpy(elements, &unit, sizeof unit);
#pragma unroll
    for (std::uint32_t at = 0; at < kElements; ++at) {
      totals_[at] = static_cast<Wide>(step(totals_[at], Format::widen(elements[at])));
    }
  }

  Wide totals_[kElements] = {};
};

/// One thread's walk over its Units: every input's Unit at one offset, and then those at the next.
struct Walk {
  std::size_t at;
  std::uint32_t input;

  void advance(std::uint32_t inputs, std::size_t stride) {
    if (++input != inputs) return;
    input = 0;
    at += stride;
  }
};

/// Reduces the Units in `range`, each in the order of the inputs. The loads run ahead into later
/// offsets, so that kAtOnce are in flight however few the inputs are.
template <class Format, class Unit, std::uint32_t kAtOnce>
void reduce_units(const AddressList& to, const AddressList& from, Reduction reduction,
                  Range range) {
  const Workers workers = Workers::of_grid();
  const std::size_t stride = std::size_t{workers.count} * sizeof(Unit);
  const std::size_t end = range.at + range.size;
  Total<Format, Unit> total;
#pragma unroll 1
  for (Walk walk{range.at + (workers.index * sizeof(Unit)), 0}; walk.at < end;) {
    const Unit* addresses[kAtOnce];
    Walk ahead = walk;
#pragma unroll
    for (std::uint32_t step = 0; step < kAtOnce; ++step, ahead.advance(from.count, stride))
      addresses[step] =
          ahead.at < end ? reinterpret_cast<const Unit*>(from[ahead.input] + ahead.at) : nullptr;
    Unit units[kAtOnce] = {};
#pragma unroll
    for (std::uint32_t step = 0; step < kAtOnce; ++step) {
      if (addresses[step]) units[step] = *addresses[step];
    }
    // Shifting keeps the units in registers, and needs one copy of the slow-compiling arithmetic.
#pragma unroll 1
    for (std::uint32_t used = 0; used < kAtOnce && walk.at < end; ++used) {
      walk.input == 0 ? total.start(units[0]) : total.add(reduction, units[0]);
#pragma unroll
      for (std::uint32_t step = 1; step < kAtOnce; ++step) units[step - 1] = units[step];
      if (walk.input == from.count - 1) {
        const Unit result = total.finish(reduction, from.count);
#pragma unroll 1
        for (std::uint32_t index = 0; index < to.count; ++index)
          *reinterpret_cast<Unit*>(to[index] + walk.at) = result;
      }
      walk.advance(from.count, stride);
    }
  }
}

template <class Format>
void reduce_as(const AddressList& to, const AddressList& from, Reduction reduction,
               const Split& split) {
  reduce_units<Format, Chunk, kInFlight>(to, from, reduction, {split.head, split.body});
  const Range head{0, split.head};
  const Range tail{split.head + split.body, split.edges - split.head};
#pragma unroll 1
  for (std::uint32_t edge = 0; edge < 2; ++edge)
    reduce_units<Format, typename Format::Stored, 1>(to, from, reduction, edge == 0 ? head : tail);
}

/// Does what a CPU's Reducer does, on all of the grid's threads. There is no bitwise reduction.
__noinline__ inline void reduce(AddressList to, AddressList from, std::size_t nbytes, Scalar scalar,
                                Reduction reduction) {
  const bool aligned = (to.skew_from(from[0]) | from.skew_from(from[0])) == 0;
  const Split split(from[0], nbytes, aligned ? sizeof(Chunk) : 0);
  switch (scalar) {
    case Scalar::f16:
      return reduce_as<Float16>(to, from, reduction, split);
    case Scalar::bf16:
      return reduce_as<BFloat16>(to, from, reduction, split);
    case Scalar::f32:
      return reduce_as<Native<float>>(to, from, reduction, split);
    case Scalar::f64:
      return reduce_as<Native<double>>(to, from, reduction, split);
    case Scalar::i8:
      return reduce_as<Native<std::int8_t, std::uint32_t>>(to, from, reduction, split);
    case Scalar::i16:
      return reduce_as<Native<std::int16_t, std::uint32_t>>(to, from, reduction, split);
    case Scalar::i32:
      return reduce_as<Native<std::int32_t, std::uint32_t>>(to, from, reduction, split);
    case Scalar::i64:
      return reduce_as<Native<std::int64_t, std::uint64_t>>(to, from, reduction, split);
    case Scalar::u8:
      return reduce_as<Native<std::uint8_t, std::uint32_t>>(to, from, reduction, split);
    case Scalar::u16:
      return reduce_as<Native<std::uint16_t, std::uint32_t>>(to, from, reduction, split);
    case Scalar::u32:
      return reduce_as<Native<std::uint32_t, std::uint32_t>>(to, from, reduction, split);
    case Scalar::u64:
      return reduce_as<Native<std::uint64_t, std::uint64_t>>(to, from, reduction, split);
  }
}

}  // namespace symmem::collectives::cuda
