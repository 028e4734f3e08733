// Consensus: a collective call raises on all ranks or on none.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/group.hpp"

namespace symmem {

/// What a rank asks for. Every field must be equal on all ranks.
struct Signature {
  /// A mode that begins with this word says that `nbytes` is the size of a row.
  static constexpr std::string_view kRows = "rows";

  std::string_view name;
  std::optional<std::uint64_t> nbytes{};
  std::string_view dtype{};
  std::string_view mode{};  ///< Any further argument, such as a reduction's name.
  std::optional<int> root{};

  /// Describes the call for an error message, as in "all_reduce(400 bytes, float32, sum)".
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::uint64_t fingerprint() const noexcept;
};

/// Thrown by a call's first round if a peer is in `Collective::propose`. The call has had no
/// effect. This rank must propose too, and can then start the call again.
class OrderConflict final : public std::runtime_error {
 public:
  OrderConflict()
      : std::runtime_error("ranks made different calls: a peer's is in another thread") {}
};

/// The rounds of one collective call, during which the calling thread holds the group's lock. In a
/// round, every rank sends one record and receives those of all ranks.
///
/// Each record opens with a fingerprint of the call and of the round's number. All ranks see all
/// fingerprints, so they agree on whether to go on. If they do not, one more round carries each
/// rank's description of its call, and every rank throws; the group stays usable. A round that does
/// not complete poisons the group.
class Collective {
 public:
  /// The bytes that precede the payload in each record.
  static constexpr std::size_t kHeaderBytes = sizeof(std::uint64_t);

  Collective(Group& group, const Signature& signature, Caller& caller);
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;
  ~Collective();

  [[nodiscard]] Group& group() const noexcept { return group_; }
  [[nodiscard]] Exchange& exchange() const noexcept { return *exchange_; }
  [[nodiscard]] Caller& caller() const noexcept { return caller_; }

  /// Runs a round and returns every rank's payload, which is `head` followed by `tail`.
  Records round(Bytes head = {}, Bytes tail = {});

  /// Runs a round in which ranks agree on which call to run next. A rank that has started a call
  /// instead gets an exception, and the round is repeated until that rank proposes too.
  Records propose(Bytes payload);

  /// Takes this rank's place in the next round, to make all ranks throw because of `error`. If
  /// that round fails, its error quotes this one.
  [[noreturn]] void refuse(const Error& error);

  /// Returns `step()`; if that throws an Error, refuses the next round with it.
  template <class Step>
  decltype(auto) attempt(const Step& step) {
    try {
      return step();
    } catch (const Error& error) {
      refuse(error);
    }
  }

  /// Returns `step()`, which communicates. If that throws, the ranks may be out of step, so the
  /// group is poisoned.
  template <class Step>
  decltype(auto) or_poison(const Step& step) {
    try {
      return step();
    } catch (...) {
      poison_and_rethrow();
    }
  }

  /// Throws on every rank, each of which must have found `problem` in the same records. `detail`
  /// is this rank's side of it.
  [[noreturn]] void disagree(std::string_view problem, std::string_view detail);

 private:
  void lock_group();
  Records all_gather(Parts record);
  void count_progress() noexcept;
  [[noreturn]] void poison_and_rethrow();
  [[noreturn]] void explain(std::string_view problem, std::string_view detail, const Error* own);

  Group& group_;
  Signature signature_;
  Caller& caller_;
  std::shared_ptr<Exchange> exchange_;
  std::uint64_t fingerprint_;
  bool joined_ = false;  // Whether all ranks have completed a round of this call.
};

}  // namespace symmem
