// A collective as a front end asks for it, and the rules that its arguments must keep.
#pragma once

#include <optional>

#include "capi/collectives.hpp"
#include "engine/transport.hpp"

namespace symmem::engine {

/// The arguments of one collective, in the forms that its row of the table gives.
/// It owns none of what it refers to.
struct Operation {
  using Kind = capi::Kind;

  Kind kind = Kind::barrier;
  std::span<const Tensor> outputs{};
  std::span<const Tensor> inputs{};
  collectives::Reduction reduction = collectives::Reduction::sum;
  /// For torch's PREMUL_SUM: one element, by which this rank's input is multiplied first.
  std::optional<std::array<std::byte, 8>> factor{};
  std::int64_t root = 0;
  /// The rows for each rank. Empty for equal pieces.
  std::vector<std::int64_t> output_splits{};
  std::vector<std::int64_t> input_splits{};
  /// For all_to_all_v: an int64 for each rank, and as many to fill, on the tensors' device.
  const Tensor* splits = nullptr;
  std::int64_t* received = nullptr;
  /// What the front end found wrong with the arguments. All ranks then raise.
  std::optional<Error> problem{};
  /// If not empty, ranks compare this and errors show it, in place of the signature's own name.
  std::string label{};

  [[nodiscard]] const capi::CollectiveSpec& spec() const { return capi::spec_of(kind); }

  /// The tensors that the operation reads: its inputs, or its outputs if it works in place.
  [[nodiscard]] std::span<const Tensor> sources() const {
    return spec().in_place() ? outputs : inputs;
  }

  /// Whether writing the outputs on this rank could change a source before it has been read, so
  /// that the source must be copied first. The arguments must have been checked.
  [[nodiscard]] bool overwrites(std::size_t source, const Group& group) const;
};

inline std::string_view name_of(Operation::Kind kind) { return capi::spec_of(kind).name; }

/// Runs the operations in order. Several must be of one kind, and equal in number on all ranks.
/// Each sees its inputs as they were at the start, whatever an earlier one wrote.
void run(std::span<const Operation> operations, Group& group, Transport& transport, Caller& caller);

}  // namespace symmem::engine
