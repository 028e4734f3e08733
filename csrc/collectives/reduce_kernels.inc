// The reducers, written once over the compiler's vector types. Each reduce*.cpp includes this
// inside its own namespace, after defining kVectorBytes and choosing an instruction set.

namespace {

#include "collectives/reduce_rules.inc"

template <class T, std::size_t Lanes>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC ignores the attribute on a dependent alias.
  typedef T Type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T, std::size_t Lanes = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, Lanes>::Type;

using Floats = Vector<float>;
using Words = Vector<std::int32_t>;
using UnsignedWords = Vector<std::uint32_t>;
using Halves = Vector<std::uint16_t, kVectorBytes / sizeof(float)>;

// A format says how elements are stored, and how they are widened for arithmetic.
template <class T>
struct Native {
  using Element = T;
  using Stored = Vector<T>;
  using Wide = Stored;
  static Wide widen(Stored stored) { return stored; }
  static Stored narrow(Wide wide) { return wide; }
};

struct BFloat16 {
  using Element = float;
  using Stored = Halves;
  using Wide = Floats;
  static Wide widen(Stored stored) {
    return __builtin_bit_cast(Floats, __builtin_convertvector(stored, UnsignedWords) << 16);
  }
  static Stored narrow(Wide wide) {
    return __builtin_convertvector(round_to_bfloat16(__builtin_bit_cast(UnsignedWords, wide)),
                                   Halves);
  }
};

/// Every second bfloat16 of a whole vector: those in the high halves of its words, or the others.
/// Reducing the two sets apart takes no shuffle between lanes.
template <bool High>
struct AlternateBFloat16 {
  using Element = float;
  using Stored = UnsignedWords;
  using Wide = Floats;
  static Wide widen(Stored stored) {
    return __builtin_bit_cast(Floats, High ? stored & 0xffff0000 : stored << 16);
  }
  static Stored narrow(Wide wide) {
    return round_to_bfloat16(__builtin_bit_cast(UnsignedWords, wide)) << (High ? 16 : 0);
  }
};

/// What a Reducer uses for bfloat16. A Fold cannot, since its accumulators lie in element order.
struct PairedBFloat16 {
  using Element = float;
  using Stored = UnsignedWords;
};

/// float16 by integer arithmetic, for an instruction set that cannot convert it.
struct Float16 {
  using Element = float;
  using Stored = Halves;
  using Wide = Floats;
  static constexpr std::int32_t kExponentUnit = 1 << 23;
  static constexpr std::int32_t kRebias = (127 - 15) * kExponentUnit;

  static Wide widen(Stored stored) {
    const auto half = __builtin_convertvector(stored, Words);
    const Words exponent = half & 0x7c00;
    const Words normal = ((half & 0x7fff) << 13) + kRebias;
    // A subnormal is read as a normal number with a leading 1, which is then taken away.
    const Floats tiny = __builtin_bit_cast(Floats, normal + kExponentUnit) - 0x1p-14F;
    const Words finite = exponent == 0 ? __builtin_bit_cast(Words, tiny) : normal;
    const Words magnitude = exponent == 0x7c00 ? normal + kRebias : finite;
    const auto sign = __builtin_bit_cast(UnsignedWords, half & 0x8000) << 16;
    return __builtin_bit_cast(Floats, __builtin_bit_cast(UnsignedWords, magnitude) | sign);
  }
  static Stored narrow(Wide wide) {
    const auto bits = __builtin_bit_cast(Words, wide);
    const Words magnitude = bits & 0x7fffffff;
    const Words normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    // Adding 0.5 makes the processor round to a multiple of 2^-24, the subnormals' step.
    const Words tiny =
        __builtin_bit_cast(Words, __builtin_bit_cast(Floats, magnitude) + 0.5F) - 0x3f000000;
    const Words finite = magnitude < kRebias + kExponentUnit ? tiny : normal;
    const Words special = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
    const Words half = magnitude >= kRebias + (31 * kExponentUnit) ? special : finite;
    return __builtin_convertvector(half | ((bits >> 16) & 0x8000), Halves);
  }
};

/// The NaNs to which Float16 rounds. A processor's conversion gives a quiet NaN with its payload,
/// so a signed minimum with the first and an unsigned one with the second give the same bits.
[[maybe_unused]] constexpr auto kPositiveNan16 = static_cast<std::int16_t>(0x7e00);
[[maybe_unused]] constexpr auto kNegativeNan16 = static_cast<std::int16_t>(0xfe00);

template <Reduction R, class Element, class Wide>
Wide accumulate(Wide total, Wide next) {
  if constexpr (std::is_integral_v<Element> && R != Reduction::min && R != Reduction::max) {
    using Unsigned = Vector<std::make_unsigned_t<Element>>;
    return __builtin_bit_cast(
        Wide, combine<R>(__builtin_bit_cast(Unsigned, total), __builtin_bit_cast(Unsigned, next)));
  } else {
    return combine<R>(total, next);
  }
}

template <class Format, Reduction R>
[[gnu::always_inline]] inline auto finish(typename Format::Wide total, std::size_t inputs) {
  if constexpr (R == Reduction::avg) total /= static_cast<typename Format::Element>(inputs);
  return Format::narrow(total);
}

/// Reduces `nbytes`, at most one vector's worth, at offset `at`.
template <class Format, Reduction R>
[[gnu::always_inline]] inline auto reduced(const std::byte* const* inputs, std::size_t count,
                                           std::size_t at, std::size_t nbytes) {
  const auto load = [&](std::size_t input) {
    typename Format::Stored stored{};
    std::memcpy(&stored, inputs[input] + at, nbytes);
    return stored;
  };
  if constexpr (std::is_same_v<Format, PairedBFloat16>) {
    return reduced<AlternateBFloat16<false>, R>(inputs, count, at, nbytes) |
           reduced<AlternateBFloat16<true>, R>(inputs, count, at, nbytes);
  } else {
    auto total = Format::widen(load(0));
    for (std::size_t input = 1; input < count; ++input)
      total = accumulate<R, typename Format::Element>(total, Format::widen(load(input)));
    return finish<Format, R>(total, count);
  }
}

template <class Format, Reduction R>
[[gnu::always_inline]] inline void reduce_vector(std::byte* const* outputs,
                                                 std::size_t output_count,
                                                 const std::byte* const* inputs,
                                                 std::size_t input_count, std::size_t at,
                                                 std::size_t nbytes) {
  const typename Format::Stored stored = reduced<Format, R>(inputs, input_count, at, nbytes);
  for (std::size_t output = 0; output < output_count; ++output) {
    std::memcpy(outputs[output] + at, &stored, nbytes);
  }
}

constexpr std::size_t kLineBytes = 64;

/// Two ranks are common enough to have a loop with the pointers in registers. It takes whole cache
/// lines.
template <class Format, Reduction R, std::size_t Outputs>
void reduce_pair(std::byte* const* outputs, const std::byte* const* inputs, std::size_t nbytes) {
  constexpr std::size_t kStep = sizeof(typename Format::Stored);
  std::byte* const to[] = {outputs[0], outputs[Outputs - 1]};  // NOLINT(*-avoid-c-arrays)
  const std::byte* const from[] = {inputs[0], inputs[1]};      // NOLINT(*-avoid-c-arrays)
  // One input lies in another core's cache, from which the processor does not fetch far enough
  // ahead by itself. With two outputs, both inputs are about to be written.
  constexpr std::size_t kAhead = 4096;
  for (std::size_t line = 0; line < nbytes; line += kLineBytes) {
    if (line + kAhead < nbytes) {
      for (const std::byte* input : from) __builtin_prefetch(input + line + kAhead, Outputs - 1);
    }
#pragma GCC unroll 8
    for (std::size_t at = 0; at < kLineBytes; at += kStep)
      reduce_vector<Format, R>(to, Outputs, from, 2, line + at, kStep);
  }
}

template <class Format, Reduction R>
void reduce(std::span<std::byte* const> outputs, std::span<const std::byte* const> inputs,
            std::size_t nbytes) {
  constexpr std::size_t kStep = sizeof(typename Format::Stored);
  const std::size_t whole = nbytes - (nbytes % kStep);
  std::size_t at = 0;
  if constexpr (R == Reduction::sum && std::is_floating_point_v<typename Format::Element>) {
    if (inputs.size() == 2 && outputs.size() <= 2) {
      at = nbytes - (nbytes % kLineBytes);
      if (outputs.size() == 1) reduce_pair<Format, R, 1>(outputs.data(), inputs.data(), at);
      if (outputs.size() == 2) reduce_pair<Format, R, 2>(outputs.data(), inputs.data(), at);
    }
  }
  for (; at < whole; at += kStep) {
    reduce_vector<Format, R>(outputs.data(), outputs.size(), inputs.data(), inputs.size(), at,
                             kStep);
  }
  if (at < nbytes) {
    reduce_vector<Format, R>(outputs.data(), outputs.size(), inputs.data(), inputs.size(), at,
                             nbytes - at);
  }
}

/// Returns `make.operator()<Format, R>()`, or nothing for a bitwise reduction of floats.
template <class Format, class Make>
auto choose_reduction(Reduction reduction, const Make& make) {
  using enum Reduction;
  if (reduction == sum) return make.template operator()<Format, sum>();
  if (reduction == avg) return make.template operator()<Format, avg>();
  if (reduction == prod) return make.template operator()<Format, prod>();
  if (reduction == min) return make.template operator()<Format, min>();
  if (reduction == max) return make.template operator()<Format, max>();
  using Bits = Native<std::uint8_t>;
  if (!std::is_integral_v<typename Format::Element>)
    return decltype(make.template operator()<Bits, band>()) {};
  if (reduction == band) return make.template operator()<Bits, band>();
  if (reduction == bor) return make.template operator()<Bits, bor>();
  return make.template operator()<Bits, bxor>();
}

/// `F16` and `BF16` are the formats for the two 16-bit floats.
template <class F16, class BF16, class Make>
auto choose(Scalar scalar, Reduction reduction, const Make& make) {
  switch (scalar) {
    case Scalar::f16:
      return choose_reduction<F16>(reduction, make);
    case Scalar::bf16:
      return choose_reduction<BF16>(reduction, make);
    case Scalar::f32:
      return choose_reduction<Native<float>>(reduction, make);
    case Scalar::f64:
      return choose_reduction<Native<double>>(reduction, make);
    case Scalar::i8:
      return choose_reduction<Native<std::int8_t>>(reduction, make);
    case Scalar::i16:
      return choose_reduction<Native<std::int16_t>>(reduction, make);
    case Scalar::i32:
      return choose_reduction<Native<std::int32_t>>(reduction, make);
    case Scalar::i64:
      return choose_reduction<Native<std::int64_t>>(reduction, make);
    case Scalar::u8:
      return choose_reduction<Native<std::uint8_t>>(reduction, make);
    case Scalar::u16:
      return choose_reduction<Native<std::uint16_t>>(reduction, make);
    case Scalar::u32:
      return choose_reduction<Native<std::uint32_t>>(reduction, make);
    default:
      return choose_reduction<Native<std::uint64_t>>(reduction, make);
  }
}

template <class F16>
Reducer choose_reducer(Scalar scalar, Reduction reduction) {
  return choose<F16, PairedBFloat16>(
      scalar, reduction, []<class Format, Reduction R>() -> Reducer { return reduce<Format, R>; });
}

}  // namespace
