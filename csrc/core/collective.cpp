#include "core/collective.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace symmem {
namespace {

constexpr std::uint64_t kRefusal = 0;
constexpr std::uint64_t kProposal = 1;
constexpr std::uint8_t kNoError = 0xff;
constexpr std::string_view kCallsDiffer = "ranks made different calls";

std::uint64_t mix_text(std::uint64_t hash, std::string_view text) {
  hash = mix(hash, text.size());
  for (; text.size() >= 8; text.remove_prefix(8))
    hash = mix(hash, peek<std::uint64_t>(bytes_of_text(text)));
  std::uint64_t rest = 0;
  for (const char each : text) rest = rest << 8U | static_cast<unsigned char>(each);
  return mix(hash, rest);
}

/// The error that other ranks raise when one fails with `kind`. A lack of memory, say, stays what
/// it is, so that all ranks can handle it alike. One rank's bad argument becomes an AsymmetryError.
ErrorKind as_seen_by_peers(ErrorKind kind) {
  const bool shared = kind == ErrorKind::out_of_memory || kind == ErrorKind::backend_unavailable ||
                      kind == ErrorKind::in_use || kind == ErrorKind::peer_lost;
  return shared ? kind : ErrorKind::asymmetry;
}

bool is_proposal(Bytes record) { return peek<std::uint64_t>(record) == kProposal; }

}  // namespace

std::string Signature::text() const {
  std::string terms;
  const auto add = [&](std::string_view term) {
    if (!term.empty()) terms += cat(terms.empty() ? "" : ", ", term);
  };
  const bool of_rows = mode.starts_with(kRows);
  if (nbytes) add(cat(of_rows ? "rows of " : "", *nbytes, " bytes"));
  add(dtype);
  add(of_rows ? mode.substr(std::min(mode.size(), kRows.size() + 1)) : mode);
  if (root) add(cat("root ", *root));
  // Python passes some names with their arguments already spelt out.
  if (terms.empty() && name.ends_with(')')) return std::string(name);
  return cat(name, "(", terms, ")");
}

std::uint64_t Signature::fingerprint() const noexcept {
  const std::uint64_t words = mix_text(mix_text(mix_text(1, name), dtype), mode);
  return mix(mix(words, nbytes.value_or(~0ULL)), static_cast<std::uint64_t>(root.value_or(-1)));
}

Collective::Collective(Group& group, const Signature& signature, Caller& caller)
    : group_(group),
      signature_(signature),
      caller_(caller),
      exchange_(group.exchange()),
      // Each round adds 1. The top bits are 10, so the sum never wraps to kRefusal or kProposal.
      fingerprint_((signature.fingerprint() >> 2U) | (1ULL << 63U)) {
  if (!group.inherited()) group.check_not_poisoned();
  if (!exchange_) {
    throw Error(ErrorKind::invalid_argument, signature.name, ": the group ",
                group.inherited() ? "belongs to the parent process" : "has been destroyed");
  }
  lock_group();
  if (group.poisoned()) {  // The collective that held the lock before us has failed.
    group.lock_owner_.store({}, std::memory_order_release);
    group.check_not_poisoned();
  }
}

Collective::~Collective() {
  if (joined_) count_progress();
  group_.lock_owner_.store({}, std::memory_order_release);
}

void Collective::count_progress() noexcept {
  group_.progress_.store(group_.progress() + 1, std::memory_order_relaxed);
}

void Collective::lock_group() {
  const std::thread::id self = std::this_thread::get_id();
  for (std::thread::id holder;
       !group_.lock_owner_.compare_exchange_strong(holder, self, std::memory_order_acquire);
       holder = {}) {
    if (holder == self) {
      throw Error(ErrorKind::usage, signature_.name,
                  " was called inside another collective on the same "
                  "group, from a finalizer or a signal handler");
    }
    if (caller_.time_left() < Seconds::zero()) {
      const Error late(ErrorKind::peer_timeout, signature_.text(), caller_.at(),
                       " timed out behind another thread's collective on the same group");
      group_.poison(late);
      throw Error(late);
    }
    caller_.will_block();
    caller_.check_interrupt();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

Records Collective::all_gather(Parts record) {
  ++group_.rounds_;
  return or_poison([&] { return exchange_->all_gather(record, caller_); });
}

void Collective::poison_and_rethrow() {
  try {
    throw;
  } catch (const Error& seen) {
    std::unique_lock lock(group_.mutex_);
    const Error error = group_.closed_because_.value_or(seen);
    lock.unlock();
    const Error failure(error.kind(), signature_.text(), caller_.at(), " failed on rank ",
                        group_.rank(), ": ", error.what());
    group_.poison(failure);
    throw Error(failure);
  } catch (...) {
    group_.poison(Error(ErrorKind::peer_timeout, signature_.text(), " was interrupted"));
    throw;
  }
}

Records Collective::round(Bytes head, Bytes tail) {
  ++fingerprint_;
  const Records records = all_gather(std::array{bytes_of(fingerprint_), head, tail});
  for (std::size_t rank = 0; rank < records.size(); ++rank) {
    Bytes record = records[rank];
    if (take<std::uint64_t>(record) != fingerprint_) {
      if (std::ranges::any_of(records, is_proposal)) throw OrderConflict();
      explain(kCallsDiffer, {}, nullptr);
    }
    group_.payloads_[rank] = record;
  }
  if (!std::exchange(joined_, true)) count_progress();
  return group_.payloads_;
}

Records Collective::propose(Bytes payload) {
  for (;;) {
    const Records records = all_gather(std::array{bytes_of(kProposal), payload});
    if (!std::ranges::all_of(records, is_proposal)) continue;
    for (std::size_t rank = 0; rank < records.size(); ++rank)
      group_.payloads_[rank] = records[rank].subspan(kHeaderBytes);
    return group_.payloads_;
  }
}

void Collective::refuse(const Error& error) {
  // The step that failed may have used up the call's time, as a wait for a stalled GPU does.
  caller_.restart_clock();
  Records records;
  try {
    records = all_gather(std::array{bytes_of(kRefusal)});
  } catch (const Error& unheard) {
    throw Error(unheard.kind(), unheard.what(),
                "; this rank was about to report that it had failed: ", error.what());
  }
  if (std::ranges::any_of(records, is_proposal)) throw OrderConflict();
  explain(kCallsDiffer, cat("failed: ", error.what()), &error);
}

void Collective::disagree(std::string_view problem, std::string_view detail) {
  explain(problem, detail, nullptr);
}

void Collective::explain(std::string_view problem, std::string_view detail, const Error* own) {
  const std::uint8_t own_kind = own ? static_cast<std::uint8_t>(own->kind()) : kNoError;
  const std::string account =
      cat(signature_.text(), caller_.at(), detail.empty() ? "" : " ", detail);
  const Records records = all_gather(std::array{bytes_of(own_kind), bytes_of_text(account)});

  ErrorKind kind = ErrorKind::asymmetry;
  std::vector<int> failed;
  std::map<std::string, std::vector<int>> ranks_by_account;
  for (int rank = 0; Bytes record : records) {
    if (const auto theirs = take<std::uint8_t>(record); theirs != kNoError) {
      if (failed.empty()) kind = as_seen_by_peers(static_cast<ErrorKind>(theirs));
      failed.push_back(rank);
    }
    ranks_by_account[std::string(text_of(record))].push_back(rank++);
  }
  if (own && ranks_by_account.size() == 1) throw Error(*own);
  const std::string headline = failed.empty()
                                   ? std::string(problem)
                                   : cat(signature_.name, " failed on ", ranks_text(failed));
  throw Error(own ? own->kind() : kind, headline, ":", lines_by_rank(ranks_by_account));
}

}  // namespace symmem
