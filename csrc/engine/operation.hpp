// A collective as a front end asks for it, and the rules that its arguments must keep.
#pragma once

#include <optional>

#include "engine/transport.hpp"

namespace symmem::engine {

/// The arguments of one collective. It owns none of what it refers to.
struct Operation {
  /// "list" is one tensor for each rank; "at the root" is empty on other ranks.
  enum class Kind : std::uint8_t {
    //                      outputs                    inputs
    barrier,              // none                    none
    all_reduce,           // one, in place           none
    reduce,               // one, in place           none
    broadcast,            // one, in place           none
    all_gather,           // one, of equal pieces    one
    all_gather_list,      // list                    one
    reduce_scatter,       // one                     one, of equal pieces
    reduce_scatter_list,  // one                     list
    all_to_all,           // one, of equal pieces    one, of equal pieces
    all_to_all_rows,      // one, split by rows      one, split by rows
    all_to_all_list,      // list                    list
    gather,               // one, at the root        one
    gather_list,          // list, at the root       one
    scatter_list,         // one                     list, at the root
    all_to_all_v,         // one, plain              one, plain
  };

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
};

/// Such as "all_reduce".
std::string_view name_of(Operation::Kind kind);

/// Runs the operations in order. Several must be of one kind, and equal in number on all ranks.
/// Each sees its inputs as they were at the start, whatever an earlier one wrote.
void run(std::span<const Operation> operations, Group& group, Transport& transport, Caller& caller);

}  // namespace symmem::engine
