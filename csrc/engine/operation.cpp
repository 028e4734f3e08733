// Turns each Operation into one call of a Transport.
#include "engine/operation.hpp"

#include <list>

#include "engine/arguments.hpp"

namespace symmem::engine {
namespace {

bool overwritten_by(std::span<const Tensor> outputs, const Operand& source) {
  return std::ranges::any_of(outputs,
                             [&](const Tensor& out) { return out.operand().overlaps(source); });
}

/// One operation, with the private copies that some of its sources need.
class Execution {
 public:
  Execution(const Operation& operation, Group& group, Transport& transport, Caller& caller)
      : operation_(operation),
        arguments_(operation, group, caller),
        call_{group, arguments_.signature(), caller},
        transport_(transport),
        rank_(static_cast<std::size_t>(group.rank())),
        ranks_(static_cast<std::size_t>(group.size())) {}

  /// Copies the sources that this operation, or one of `earlier`, would write before reading them.
  void protect_sources(std::span<const Operation> earlier) {
    const std::span<const Tensor> sources = operation_.sources();
    for (std::size_t index = 0; index < sources.size(); ++index) {
      const Operand source = sources[index].operand();
      const auto writes_it = [&](const Operation& other) {
        return overwritten_by(other.outputs, source);
      };
      if (operation_.factor || std::ranges::any_of(earlier, writes_it) ||
          operation_.overwrites(index, call_.group))
        copy(index);
    }
  }

  void run() {
    move_data();
    // A reduction in place has left its result in the private copy, if there is one.
    const capi::CollectiveSpec& spec = operation_.spec();
    if (!copies_.empty() && spec.in_place() && spec.reduces() &&
        spec.writes(call_.group.rank(), operation_.root))
      output(0).copy_from(source(0));
  }

 private:
  void move_data() {
    using enum capi::Kind;
    const auto root = static_cast<std::size_t>(operation_.root);
    switch (operation_.kind) {
      case barrier:
        Collective(call_.group, call_.signature, call_.caller).round();
        return;
      case all_reduce:
      case reduce:
        return transport_.all_reduce(call_, source(0), arguments_.combiner());
      case broadcast:
        return transport_.broadcast(call_, output(0), root);
      case all_gather:
        return transport_.all_gather(call_, Pieces(output(0), ranks_), source(0));
      case all_gather_list:
        return transport_.all_gather(call_, Pieces(output_list()), source(0));
      case reduce_scatter:
        return transport_.reduce_scatter(call_, output(0), Pieces(source(0), ranks_),
                                         arguments_.combiner());
      case reduce_scatter_list:
        return transport_.reduce_scatter(call_, output(0), Pieces(source_list()),
                                         arguments_.combiner());
      case all_to_all:
        return transport_.all_to_all(call_, Pieces(output(0), ranks_), Pieces(source(0), ranks_));
      case all_to_all_rows: {
        std::vector<Operand> outs;
        std::vector<Operand> inputs;
        return transport_.alltoallv(
            call_, by_rows(output(0), operation_.outputs[0], operation_.output_splits, outs),
            by_rows(source(0), operation_.inputs[0], operation_.input_splits, inputs));
      }
      case all_to_all_list:
        return transport_.alltoallv(call_, Pieces(output_list()), Pieces(source_list()));
      case gather:
        return transport_.alltoallv(call_, Pieces(rank_ == root ? output(0) : Operand{}, ranks_),
                                    Pieces(only_for(root, source(0))));
      case gather_list:
        return transport_.alltoallv(call_, Pieces(output_list()),
                                    Pieces(only_for(root, source(0))));
      case scatter_list:
        return transport_.alltoallv(call_, Pieces(only_for(root, output(0))),
                                    Pieces(source_list()));
      case all_to_all_v:
        return collectives::all_to_all_v(
            call_, {output(0), operation_.outputs[0].rows()},
            {source(0), operation_.inputs[0].rows()},
            reinterpret_cast<const std::int64_t*>(operation_.splits->operand().data),
            operation_.received);
    }
  }

  void copy(std::size_t index) {
    const std::span<const Tensor> sources = operation_.sources();
    try {
      copies_.resize(sources.size());
      const PrivateCopy& made = copies_[index].emplace(sources[index].operand());
      if (operation_.factor)
        scale({made.data(), sources[index].nbytes()}, *sources[index].type(),
              operation_.factor->data());
    } catch (const Error& error) {
      Collective(call_.group, call_.signature, call_.caller).refuse(error);
    }
  }

  [[nodiscard]] Operand output(std::size_t index) const {
    return operation_.outputs[index].operand();
  }

  [[nodiscard]] Operand source(std::size_t index) const {
    if (index < copies_.size()) {
      if (const std::optional<PrivateCopy>& copied = copies_[index]) return copied->operand();
    }
    return operation_.sources()[index].operand();
  }

  // A list that this rank lacks, because it is not the root, is one of empty pieces.
  [[nodiscard]] std::vector<Operand> output_list() const {
    std::vector<Operand> list(ranks_);
    for (std::size_t index = 0; index < operation_.outputs.size(); ++index)
      list[index] = output(index);
    return list;
  }

  [[nodiscard]] std::vector<Operand> source_list() const {
    std::vector<Operand> list(ranks_);
    for (std::size_t index = 0; index < operation_.inputs.size(); ++index)
      list[index] = source(index);
    return list;
  }

  [[nodiscard]] std::vector<Operand> only_for(std::size_t rank, const Operand& operand) const {
    std::vector<Operand> list(ranks_);
    list[rank] = operand;
    return list;
  }

  /// Divides `whole` by `splits`. If the pieces are uneven, the result refers to `list`.
  [[nodiscard]] Pieces by_rows(const Operand& whole, const Tensor& tensor,
                               std::span<const std::int64_t> splits,
                               std::vector<Operand>& list) const {
    if (splits.empty() || whole.nbytes == 0) return {whole, ranks_};
    const std::size_t row = whole.nbytes / static_cast<std::size_t>(tensor.rows());
    for (std::size_t at = 0; const std::int64_t split : splits) {
      at += list.emplace_back(whole.slice(at, row * static_cast<std::size_t>(split))).nbytes;
    }
    return Pieces(list);
  }

  const Operation& operation_;
  const CheckedArguments arguments_;
  const Invocation call_;
  Transport& transport_;
  const std::size_t rank_;
  const std::size_t ranks_;
  std::vector<std::optional<PrivateCopy>> copies_;  // One for each source, or none at all.
};

}  // namespace

bool Operation::overwrites(std::size_t source, const Group& group) const {
  using capi::Form;
  if (spec().in_place()) return spec().reduces() && outputs[source].may_overlap_itself();
  const auto rank = static_cast<std::size_t>(group.rank());
  // Whether `one` is exactly this rank's piece of the other side, whose tensor `at` is `other`.
  const auto is_own_piece = [&](const Operand& one, Form side, std::size_t at, Operand other) {
    if (side == Form::pieces) other = Pieces(other, group.world_ranks().size())[rank];
    return (side == Form::pieces || (side == Form::list && at == rank)) && one.plain() &&
           other.plain() && one.data == other.data && one.nbytes == other.nbytes;
  };
  const Operand input = inputs[source].operand();
  for (std::size_t at = 0; at < outputs.size(); ++at) {
    const Operand out = outputs[at].operand();
    if (!out.overlaps(input)) continue;
    const bool in_place =
        (spec().inputs == Form::one && is_own_piece(input, spec().outputs, at, out)) ||
        (spec().outputs == Form::one && is_own_piece(out, spec().inputs, source, input));
    if (!in_place) return true;
  }
  return false;
}

void run(std::span<const Operation> operations, Group& group, Transport& transport,
         Caller& caller) {
  if (operations.size() == 1) {
    Execution only(operations.front(), group, transport, caller);
    only.protect_sources({});
    return only.run();
  }
  // A rank that finds fault with any of them refuses the round below, before anything is written.
  std::list<Execution> all;
  for (std::size_t index = 0; index < operations.size(); ++index) {
    all.emplace_back(operations[index], group, transport, caller)
        .protect_sources(operations.first(index));
  }
  const std::string name = cat(operations.empty() ? "call" : name_of(operations.front().kind),
                               "_coalesced(", operations.size(), " tensors)");
  Collective(group, {.name = name}, caller).round();
  for (Execution& each : all) each.run();
}

}  // namespace symmem::engine
