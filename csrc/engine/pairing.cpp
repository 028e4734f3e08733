#include "engine/pairing.hpp"

#include <set>

namespace symmem::engine {
namespace {

constexpr std::string_view kCannotPair =
    "the ranks' calls cannot be paired for certain, so this group takes no more collectives. ";

}  // namespace

struct PairingProposal::Header {
  std::uint64_t first;  // The label of the first call in program order.
  std::uint16_t thread_length = 0;
  Candidates::Gap gap;
  bool overtaken;
  bool late;
  // These and the thread's name are of the ready call from outside callbacks, if there is one.
  bool outside = false;
  bool raced = false;
  bool moves_data = false;
};

/// What a rank sends: the header, a thread's name, and the labels of its ready calls.
struct PairingProposal::Record : Header {
  explicit Record(Bytes bytes) : Header(take<Header>(bytes)) {
    thread = text_of(bytes.first(thread_length));
    for (bytes = bytes.subspan(thread_length); !bytes.empty();)
      labels.push_back(take<std::uint64_t>(bytes));
  }

  std::string thread;
  std::vector<std::uint64_t> labels;
};

PairingProposal::PairingProposal(const Candidates& candidates, bool late, ThreadTest is_active)
    : candidates_(candidates),
      is_active_(std::move(is_active)),
      name_(candidates.first->name),
      group_(candidates.first->group) {
  Header header{.first = candidates.first->label(),
                .gap = candidates.gap,
                .overtaken = candidates.overtaken,
                .late = late};
  std::string_view thread;
  for (const std::shared_ptr<QueuedCall>& call : candidates.ready) {
    if (labels_.emplace_back(call->label()) != QueuedCall::kOutsideCallbacks) continue;
    thread = std::string_view(call->origin.thread).substr(0, UINT16_MAX);
    header.thread_length = static_cast<std::uint16_t>(thread.size());
    header.outside = true;
    header.raced = call->raced;
    header.moves_data = call->moves_data;
  }
  append(record_, bytes_of(header));
  append(record_, bytes_of_text(thread));
  append(record_, std::as_bytes(std::span(labels_)));
}

std::shared_ptr<QueuedCall> PairingProposal::agree(Caller& caller) const {
  Collective collective(*group_, {.name = name_}, caller);
  const Records proposed = collective.propose(record_);
  const std::vector<Record> records(proposed.begin(), proposed.end());
  const auto any = [&](const auto& test) { return std::ranges::any_of(records, test); };

  // A callback that later calls have overtaken matters only if some rank's first call is overtaken.
  const bool overtaken = any(&Record::overtaken);
  const auto least_gap =
      overtaken ? Candidates::Gap::overtaken_callback : Candidates::Gap::callback;
  const bool settled = !any([&](const Record& of) { return of.gap >= least_gap; });
  const bool firsts_differ = any([&](const Record& of) { return of.first != records[0].first; });
  if (settled && firsts_differ && !overtaken) {
    check_threads(collective, records, /*by_label=*/false);
    return candidates_.first;
  }
  for (const std::uint64_t label : records[0].labels) {
    if (any([&](const Record& of) { return std::ranges::count(of.labels, label) == 0; })) continue;
    if (label == QueuedCall::kOutsideCallbacks)
      check_threads(collective, records, /*by_label=*/true);
    return *(candidates_.ready.begin() + (std::ranges::find(labels_, label) - labels_.begin()));
  }
  if (settled) {
    const bool outside =
        records[static_cast<std::size_t>(group_->rank())].first == QueuedCall::kOutsideCallbacks;
    collective.disagree(cat(kCannotPair,
                            "A callback's call raced with another. Attach the same callbacks on "
                            "all ranks, or wait for each before the next call"),
                        outside ? "outside callbacks" : "in a callback");
  }
  if (!any(&Record::late)) return nullptr;
  collective.or_poison([] {
    throw Error(ErrorKind::peer_timeout,
                "the ranks have no call in common, and a future's callback that could make one "
                "has not finished");
  });
  return nullptr;
}

/// Calls from outside callbacks have only their order to go by, which is sound if threads take
/// turns. So this throws if two threads were in the group at once. It also throws if the ranks call
/// from threads of different names, and some rank has a second thread in the group that is named as
/// a peer's. The main thread is always at work, so it does not count as such a second thread.
void PairingProposal::check_threads(Collective& collective, std::span<const Record> records,
                                    bool by_label) const {
  const auto counts = [&](const Record& of) {
    return of.outside && (by_label || of.first == QueuedCall::kOutsideCallbacks);
  };
  std::set<std::string> names;
  bool raced = false;
  for (const Record& record : records) {
    if (!counts(record) || !record.moves_data) continue;
    names.insert(record.thread);
    raced = raced || record.raced;
  }
  const Record& own = records[static_cast<std::size_t>(group_->rank())];
  if (!raced && names.size() > 1) {
    const auto is_rival = [&](const std::string& name) {
      return !name.empty() && name != own.thread && is_active_(name);
    };
    collective.caller().will_block();
    const bool has_rival =
        counts(own) && collective.or_poison([&] { return std::ranges::any_of(names, is_rival); });
    raced = std::ranges::any_of(collective.propose(bytes_of(has_rival)), peek<bool>);
  }
  if (!raced) return;
  collective.disagree(
      cat(kCannotPair,
          "Two threads use it at once. Give each a group of its own, or have them take turns, in "
          "the same order on all ranks"),
      !counts(own)         ? "in a callback"
      : own.thread.empty() ? "on the main thread"
                           : cat("on the thread \"", own.thread, "\""));
}

}  // namespace symmem::engine
