// all_to_all_v. In its first round every rank learns all splits, so all find the same fault, and
// choose the same way to move the data. If all have little to send, it travels in that round too.
#include <numeric>

#include "collectives/collectives.hpp"
#include "core/splits.hpp"

namespace symmem::collectives {
namespace {

/// What a rank sends in the first round. Only the group's splits travel.
struct RowCounts {
  std::int64_t input_rows;
  std::int64_t output_rows;
  bool input_symmetric;
  bool output_symmetric;
  bool has_data;  ///< Whether its pieces for the other ranks follow, in rank order.
  std::array<std::int64_t, host::HolderTable::kSlots> splits;
};

static_assert(sizeof(RowCounts) + 64 + kBriefBytes <= CollectiveContext::kChunkBytes);

std::int64_t sum_of(std::span<const std::int64_t> splits) {
  return std::reduce(splits.begin(), splits.end());
}

/// All ranks' RowCounts, which last until the next round.
class Matrix {
 public:
  explicit Matrix(std::size_t ranks) : ranks_(ranks) {}

  const RowCounts*& operator[](std::size_t rank) { return counts_[rank]; }

  [[nodiscard]] std::int64_t rows(std::size_t sender, std::size_t receiver) const {
    return counts_[sender]->splits[receiver];
  }

  /// Where a piece begins in its sender's input.
  [[nodiscard]] std::int64_t start_in_input(std::size_t sender, std::size_t receiver) const {
    return sum_of(std::span(counts_[sender]->splits).first(receiver));
  }

  /// Where a piece begins in its receiver's output.
  [[nodiscard]] std::int64_t start_in_output(std::size_t sender, std::size_t receiver) const {
    std::int64_t start = 0;
    for (std::size_t earlier = 0; earlier < sender; ++earlier) start += rows(earlier, receiver);
    return start;
  }

  [[nodiscard]] bool all(bool RowCounts::* property) const {
    return std::all_of(counts_.begin(), counts_.begin() + ranks_,
                       [&](const RowCounts* each) { return each->*property; });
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
  Addresses<const RowCounts> counts_{};
};

}  // namespace

void all_to_all_v(const Invocation& invocation, const RowsOf& out, const RowsOf& input,
                  const std::int64_t* splits, std::int64_t* received) {
  const auto self = static_cast<std::size_t>(invocation.group.rank());
  const auto ranks = static_cast<std::size_t>(invocation.group.size());
  std::optional<CollectiveContext> context;
  if (ranks > 1) context.emplace(invocation.group, invocation.signature, invocation.caller);

  RowCounts own;  // NOLINT(*-member-init): only the first `ranks` splits are used.
  own.input_rows = input.rows;
  own.output_rows = out.rows;
  own.input_symmetric = input.operand.lease != nullptr;
  own.output_symmetric = out.operand.lease != nullptr;
  std::copy_n(splits, ranks, own.splits.begin());
  const auto bytes = [row = invocation.signature.nbytes.value_or(0)](std::int64_t rows) {
    return static_cast<std::size_t>(rows) * row;
  };
  const std::size_t data_at = round_up(offsetof(RowCounts, splits) + (ranks * sizeof *splits), 64);
  std::array<Operand, 2> for_others{};  // What comes before this rank's own piece, and after it.
  own.has_data = false;
  if (!check_splits(0, own.splits.data(), static_cast<std::uint32_t>(ranks), input.rows)) {
    const std::span<const std::int64_t> all(own.splits.data(), ranks);
    const std::size_t before = bytes(sum_of(all.first(self)));
    const std::size_t after = bytes(sum_of(all.subspan(self + 1)));
    own.has_data = before + after <= kBriefBytes;
    if (own.has_data) {
      for_others = {input.operand.slice(0, before),
                    input.operand.slice(before + bytes(all[self]), after)};
    }
  }
  if (context) {
    context->stage(
        data_at + for_others[0].nbytes + for_others[1].nbytes, Readers::all, [&](std::byte* chunk) {
          std::memcpy(chunk, &own, offsetof(RowCounts, splits) + (ranks * sizeof *splits));
          for_others[0].read(chunk + data_at);
          for_others[1].read(chunk + data_at + for_others[0].nbytes);
        });
  }
  Matrix matrix(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank)
    matrix[rank] = context ? reinterpret_cast<const RowCounts*>(context->staged(rank)) : &own;
  if (const SplitsFault fault = matrix.fault()) throw error_for(fault, invocation.caller.at());

  for (std::size_t peer = 0; peer < ranks; ++peer) received[peer] = matrix.rows(peer, self);
  const auto output_for = [&](std::size_t peer) {
    return out.operand.slice(bytes(matrix.start_in_output(peer, self)), bytes(received[peer]));
  };
  const auto input_for = [&](std::size_t peer) {
    return input.operand.slice(bytes(matrix.start_in_input(self, peer)), bytes(own.splits[peer]));
  };
  const std::size_t most =
      bytes(std::max(matrix.start_in_output(ranks, self), matrix.start_in_input(self, ranks)));
  if (most > 2 * kBriefBytes) invocation.caller.will_block();
  if (!context || matrix.all(&RowCounts::has_data)) {
    output_for(self).copy_from(input_for(self));
    for (std::size_t peer = 0; context && peer < ranks; ++peer) {
      const std::int64_t left_out = peer < self ? matrix.rows(peer, peer) : 0;
      const std::size_t at = data_at + bytes(matrix.start_in_input(peer, self) - left_out);
      if (peer != self) output_for(peer).write(context->staged(peer) + at);
    }
    return;
  }

  // As in movements.cpp, reading the peers' inputs is better than writing their outputs.
  const bool reading = matrix.all(&RowCounts::input_symmetric);
  const bool direct = reading || matrix.all(&RowCounts::output_symmetric);
  std::vector<Operand> outputs(ranks);
  std::vector<Operand> inputs(ranks);
  std::array<std::size_t, host::HolderTable::kSlots> on_peer;  // NOLINT(*-member-init)
  for (std::size_t peer = 0; peer < ranks; ++peer) {
    outputs[peer] = output_for(peer);
    inputs[peer] = input_for(peer);
    on_peer[peer] =
        bytes(reading ? matrix.start_in_input(peer, self) : matrix.start_in_output(self, peer));
  }
  Addresses<std::byte> peers;
  if (!direct || !context->begin_direct(reading ? input.operand : out.operand,
                                        reading ? Exposed::input : Exposed::output, peers)) {
    return alltoallv(*context, Pieces(outputs), Pieces(inputs));
  }
  for (std::size_t step = 0; step < ranks; ++step) {
    const std::size_t peer = (self + step) % ranks;
    std::byte* const there = peers[peer] + on_peer[peer];
    const Operand& here = reading ? outputs[peer] : inputs[peer];
    const Stores stores = host::stores_for_result(most);
    reading ? here.write(there, stores) : here.read(there, stores);
  }
  context->end_direct();
}

}  // namespace symmem::collectives
