// The table of collectives. The bindings, the operators' schemas, the checks of arguments, the
// rules for overlapping operands and the race check's flows of data are all derived from it.
// Both symmem._C and csrc/torch include it, and Python reads it as `_C.collectives.TABLE`.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <utility>

namespace symmem::capi {

/// A collective's kind is the index of its row in `kCollectives`.
enum class Kind : std::uint8_t {
  barrier,
  all_reduce,
  reduce,
  broadcast,
  all_gather,
  all_gather_list,
  reduce_scatter,
  reduce_scatter_list,
  all_to_all,
  all_to_all_rows,
  all_to_all_list,
  gather,
  gather_list,
  scatter_list,
  all_to_all_v,
};

/// The form of one side of a collective: of the tensors that it writes, or of those that it reads.
enum class Form : std::uint8_t {
  none,
  one,      ///< One tensor, taken as a whole.
  pieces,   ///< One tensor, which has an equal piece for each rank.
  rows,     ///< One tensor, whose rows the caller has divided among the ranks.
  counted,  ///< As `rows`, but only senders know the counts, from a tensor called `splits`.
  list,     ///< A tensor for each rank.
};

/// A flow says whose data reaches whom. Only the root has the outputs of `to_root` and the inputs
/// of `from_root`, unless the collective works in place.
enum class Flow : std::uint8_t { all, to_root, from_root };

// These are the bits of a row's `traits`.
constexpr unsigned kReduces = 1;  ///< The collective takes a reduction, `op`.
constexpr unsigned kInOps = 2;    ///< The collective is in symmem.ops, and so in torch.ops.symmem.

struct CollectiveSpec {
  Kind kind;
  std::string_view key;   ///< The spelling of `kind`.
  std::string_view name;  ///< The name that errors and reports use.
  Form outputs;
  /// If a collective has no inputs, its output is also the input. Where one side is `one` and the
  /// other has a piece for each rank, the caller may pass its own piece as the one tensor, at no
  /// cost.
  Form inputs;
  Flow flow;
  unsigned traits;
  /// The operators of torch's `c10d` library that ask for this collective, separated by spaces.
  std::string_view c10d;

  [[nodiscard]] constexpr bool reduces() const { return (traits & kReduces) != 0; }
  [[nodiscard]] constexpr bool in_ops() const { return (traits & kInOps) != 0; }
  [[nodiscard]] constexpr bool rooted() const {
    return flow == Flow::to_root || flow == Flow::from_root;
  }
  [[nodiscard]] constexpr bool in_place() const {
    return outputs != Form::none && inputs == Form::none;
  }

  /// Whether every rank gets the same result.
  [[nodiscard]] constexpr bool replicates() const {
    return (in_place() || inputs == Form::one) && (flow == Flow::all || flow == Flow::from_root);
  }

  /// Whether the outputs of `rank` are written. Those of a broadcast's root are not.
  [[nodiscard]] constexpr bool writes(std::int64_t rank, std::int64_t root) const {
    return flow == Flow::to_root ? rank == root
                                 : !(flow == Flow::from_root && in_place() && rank == root);
  }

  /// The ranks whose data `rank` receives: the first of them, and the one after the last.
  [[nodiscard]] constexpr std::pair<int, int> sources(int rank, int root, int ranks) const {
    if (!writes(rank, root)) return {0, 0};
    return flow == Flow::from_root ? std::pair(root, root + 1) : std::pair(0, ranks);
  }
};

// clang-format off
inline constexpr std::array kCollectives{
  CollectiveSpec{Kind::barrier, "barrier", "barrier",
      Form::none, Form::none, Flow::all, 0, "barrier monitored_barrier_"},
  CollectiveSpec{Kind::all_reduce, "all_reduce", "all_reduce",
      Form::one, Form::none, Flow::all, kReduces | kInOps, "allreduce_ allreduce_coalesced_"},
  CollectiveSpec{Kind::reduce, "reduce", "reduce",
      Form::one, Form::none, Flow::to_root, kReduces, "reduce_"},
  CollectiveSpec{Kind::broadcast, "broadcast", "broadcast",
      Form::one, Form::none, Flow::from_root, kInOps, "broadcast_"},
  CollectiveSpec{Kind::all_gather, "all_gather", "all_gather",
      Form::pieces, Form::one, Flow::all, kInOps,
      "_allgather_base_ allgather_into_tensor_coalesced_"},
  CollectiveSpec{Kind::all_gather_list, "all_gather_list", "all_gather",
      Form::list, Form::one, Flow::all, 0, "allgather_ allgather_coalesced_"},
  CollectiveSpec{Kind::reduce_scatter, "reduce_scatter", "reduce_scatter",
      Form::one, Form::pieces, Flow::all, kReduces | kInOps,
      "_reduce_scatter_base_ reduce_scatter_tensor_coalesced_"},
  CollectiveSpec{Kind::reduce_scatter_list, "reduce_scatter_list", "reduce_scatter",
      Form::one, Form::list, Flow::all, kReduces, "reduce_scatter_"},
  CollectiveSpec{Kind::all_to_all, "all_to_all", "all_to_all",
      Form::pieces, Form::pieces, Flow::all, kInOps, ""},
  CollectiveSpec{Kind::all_to_all_rows, "all_to_all_rows", "all_to_all",
      Form::rows, Form::rows, Flow::all, 0, "alltoall_base_"},
  CollectiveSpec{Kind::all_to_all_list, "all_to_all_list", "all_to_all",
      Form::list, Form::list, Flow::all, 0, "alltoall_"},
  CollectiveSpec{Kind::gather, "gather", "gather",
      Form::pieces, Form::one, Flow::to_root, 0, "gather_into_tensor_"},
  CollectiveSpec{Kind::gather_list, "gather_list", "gather",
      Form::list, Form::one, Flow::to_root, 0, "gather_"},
  CollectiveSpec{Kind::scatter_list, "scatter_list", "scatter",
      Form::one, Form::list, Flow::from_root, 0, "scatter_"},
  CollectiveSpec{Kind::all_to_all_v, "all_to_all_v", "all_to_all_v",
      Form::counted, Form::counted, Flow::all, kInOps, ""},
};
// clang-format on

constexpr const CollectiveSpec& spec_of(Kind kind) {
  return kCollectives.at(static_cast<std::size_t>(kind));
}

static_assert(
    [] {
      bool ordered = true;
      for (const CollectiveSpec& row : kCollectives) ordered &= &spec_of(row.kind) == &row;
      return ordered;
    }(),
    "the rows must be in the order of the enumerators");

}  // namespace symmem::capi
