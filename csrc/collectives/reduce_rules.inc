// The arithmetic that the CPU's reducers and the GPU's share. Each function takes one number or a
// vector of them. It is included inside a namespace, since each instruction set needs its own copy.

/// Adds the next input, `b`, to the total so far. Only unsigned integers may wrap, so pass signed
/// ones as those, except for `min` and `max`.
template <Reduction R, class Number>
Number combine(Number a, Number b) {
  if constexpr (R == Reduction::min || R == Reduction::max) {
    const Number better = (R == Reduction::min ? b < a : b > a) ? b : a;
    return b != b ? b : better;  // NOLINT(misc-redundant-expression): a NaN stays.
  } else if constexpr (R == Reduction::prod) {
    return a * b;
  } else if constexpr (R == Reduction::band) {
    return a & b;
  } else if constexpr (R == Reduction::bor) {
    return a | b;
  } else if constexpr (R == Reduction::bxor) {
    return a ^ b;
  } else {
    return a + b;
  }
}

/// From the bits of a float32 to those of the nearest bfloat16, with ties to even.
template <class Bits>
Bits round_to_bfloat16(Bits bits) {
  const Bits to_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return (bits & 0x7fffffff) > 0x7f800000 ? Bits{} + 0x7fc0 : to_even;
}
