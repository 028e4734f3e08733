// all_to_all_v. In its first round every rank learns all splits, so all find the same fault, and
// choose the same way to move the data.
#include <numeric>

#include "collectives/collectives.hpp"
#include "core/splits.hpp"

namespace symmem::collectives {
namespace {

/// What a rank sends in the first round. Only the group's splits travel.
struct Counts {
  std::int64_t input_rows;
  std::int64_t output_rows;
  bool input_symmetric;
  bool output_symmetric;
  std::array<std::int64_t, host::HolderTable::kSlots> splits;
};

/// All ranks' Counts, which last until the next round.
class Matrix {
 public:
  // NOLINTNEXTLINE(*-member-init): only the first `ranks` are used.
  explicit Matrix(std::size_t ranks) : ranks_(ranks) {}

  const Counts*& operator[](std::size_t rank) { return counts_[rank]; }

  [[nodiscard]] std::int64_t rows(std::size_t sender, std::size_t receiver) const {
    return counts_[sender]->splits[receiver];
  }

  /// Where a piece begins in its sender's input.
  [[nodiscard]] std::int64_t start_in_input(std::size_t sender, std::size_t receiver) const {
    const std::int64_t* splits = counts_[sender]->splits.data();
    return std::reduce(splits, splits + receiver);
  }

  /// Where it begins in its receiver's output.
  [[nodiscard]] std::int64_t start_in_output(std::size_t sender, std::size_t receiver) const {
    std::int64_t start = 0;
    for (std::size_t earlier = 0; earlier < sender; ++earlier) start += rows(earlier, receiver);
    return start;
  }

  [[nodiscard]] bool all(bool Counts::* property) const {
    return std::all_of(counts_.begin(), counts_.begin() + ranks_,
                       [&](const Counts* each) { return each->*property; });
  }

  [[nodiscard]] SplitsFault fault() const {
    const auto ranks = static_cast<std::uint32_t>(ranks_);
    SplitsFault found{};
    for (std::uint32_t rank = 0; !found && rank < ranks; ++rank)
      found = check_splits(rank, counts_[rank]->splits.data(), ranks, counts_[rank]->input_rows);
    for (std::uint32_t rank = 0; !found && rank < ranks; ++rank)
      found = check_room(rank, start_in_output(ranks, rank), counts_[rank]->output_rows);
    return found;
  }

 private:
  std::size_t ranks_;
  Addresses<const Counts> counts_;
};

}  // namespace

void all_to_all_v(const Invocation& invocation, const RowsOf& out, const RowsOf& input,
                  const std::int64_t* splits, std::int64_t* received) {
  const auto self = static_cast<std::size_t>(invocation.group.rank());
  const auto ranks = static_cast<std::size_t>(invocation.group.size());
  std::optional<CollectiveContext> context;
  if (ranks > 1) context.emplace(invocation.group, invocation.signature, invocation.caller);

  Counts own;  // NOLINT(*-member-init): only the first `ranks` splits are used.
  own.input_rows = input.rows;
  own.output_rows = out.rows;
  own.input_symmetric = input.operand.lease != nullptr;
  own.output_symmetric = out.operand.lease != nullptr;
  std::copy_n(splits, ranks, own.splits.begin());
  const std::size_t sent = offsetof(Counts, splits) + (ranks * sizeof *splits);
  if (context) context->stage(sent, [&](std::byte* chunk) { std::memcpy(chunk, &own, sent); });
  Matrix matrix(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank)
    matrix[rank] = context ? reinterpret_cast<const Counts*>(context->staged(rank)) : &own;
  if (const SplitsFault fault = matrix.fault()) throw error_for(fault, invocation.caller.at());

  // As in movements.cpp, pulling is better than pushing.
  const bool pull = matrix.all(&Counts::input_symmetric);
  const bool direct = pull || matrix.all(&Counts::output_symmetric);
  const auto bytes = [row = invocation.signature.nbytes.value_or(0)](std::int64_t rows) {
    return static_cast<std::size_t>(rows) * row;
  };
  std::vector<Operand> pieces(2 * ranks);
  const std::span outputs = std::span(pieces).first(ranks);
  const std::span inputs = std::span(pieces).last(ranks);
  std::array<std::size_t, host::HolderTable::kSlots> on_peer;  // NOLINT(*-member-init)
  for (std::size_t peer = 0; peer < ranks; ++peer) {
    received[peer] = matrix.rows(peer, self);
    outputs[peer] =
        out.operand.slice(bytes(matrix.start_in_output(peer, self)), bytes(received[peer]));
    inputs[peer] =
        input.operand.slice(bytes(matrix.start_in_input(self, peer)), bytes(own.splits[peer]));
    on_peer[peer] =
        bytes(pull ? matrix.start_in_input(peer, self) : matrix.start_in_output(self, peer));
  }
  if (bytes(std::max(matrix.start_in_output(ranks, self), matrix.start_in_input(self, ranks))) >
      kBriefBytes)
    invocation.caller.will_block();
  if (!context) return outputs[0].copy_from(inputs[0]);

  Addresses<std::byte> peers;
  if (!direct || !context->begin_direct(pull ? input.operand : out.operand,
                                        pull ? Exposed::input : Exposed::output, peers)) {
    return alltoallv(*context, Pieces(outputs), Pieces(inputs));
  }
  for (std::size_t step = 0; step < ranks; ++step) {
    const std::size_t peer = (self + step) % ranks;
    std::byte* const there = peers[peer] + on_peer[peer];
    pull ? outputs[peer].write(there) : inputs[peer].read(there);
  }
  context->end_direct();
}

}  // namespace symmem::collectives
