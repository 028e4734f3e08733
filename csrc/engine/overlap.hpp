// Tells whether memory that is to be written can hold a value for each of its elements.
#pragma once

#include "collectives/operand.hpp"

namespace symmem::engine {

/// False only if no two elements share an address.
inline bool may_overlap_itself(const collectives::Operand& operand) {
  using Axis = collectives::Layout::Axis;
  if (operand.plain()) return false;
  std::vector<Axis> axes = operand.layout->axes;
  std::ranges::sort(axes, {}, &Axis::stride);
  std::size_t extent = operand.layout->itemsize;
  for (const Axis& axis : axes) {
    if (axis.stride < extent) return true;
    extent += (axis.size - 1) * axis.stride;
  }
  return false;
}

/// The same, for all the elements of the first `count` pieces.
inline bool may_overlap(const collectives::Pieces& pieces, std::size_t count) {
  using collectives::Operand;
  if (pieces.whole().nbytes != 0) return may_overlap_itself(pieces.whole());
  std::vector<Operand> sorted;
  for (std::size_t piece = 0; piece < count; ++piece) {
    if (pieces[piece].nbytes != 0) sorted.push_back(pieces[piece]);
  }
  std::ranges::sort(sorted, {}, &Operand::data);
  return std::ranges::any_of(sorted, may_overlap_itself) ||
         std::ranges::adjacent_find(sorted, &Operand::overlaps) != sorted.end();
}

}  // namespace symmem::engine
