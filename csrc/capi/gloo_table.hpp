// The C interface through which the engine uses a ProcessGroupGloo. Unlike the other tables, this
// one is filled in by csrc/torch, which alone knows torch's headers, and called by symmem._C.
#pragma once

#include <cstddef>
#include <cstdint>

namespace symmem::capi {

// These types are opaque: only csrc/torch defines them.
struct Gloo;
struct GlooWork;  ///< A send or a receive that has been posted.

enum class Outcome : std::uint8_t { pending, done, failed };

/// Any thread may call these, and none takes the GIL.
///
/// A send's data leaves once the peer has posted a receive with its tag, which may have room to
/// spare. Those of one pair of ranks and one tag match in order.
struct GlooTable {
  /// The version must rise whenever a layout or a meaning in this file changes.
  static constexpr std::uint32_t kVersion = 1;
  std::uint32_t version;

  /// Starts to connect to every peer, and returns false if it cannot.
  bool (*connect)(Gloo* gloo) noexcept;

  /// These wait until the peer is connected. They return null if that connection has failed.
  GlooWork* (*send)(Gloo* gloo, const void* data, std::size_t nbytes, int peer, int tag) noexcept;
  GlooWork* (*receive)(Gloo* gloo, void* room, std::size_t nbytes, int peer, int tag) noexcept;

  /// Blocks until the work ends or is interrupted. Gloo does not end a work whose connection fails
  /// after its data has begun to move.
  Outcome (*wait)(GlooWork* work) noexcept;

  /// Makes the present `wait`, or else the next, return `pending`, even if the work is done. That
  /// `wait` still reports a failure.
  void (*interrupt)(GlooWork* work) noexcept;

  /// Gloo does not touch the work's memory afterwards. If the work is pending and the peer posts
  /// its counterpart, or has done so, nothing more crosses their connection in that direction.
  void (*drop)(GlooWork* work) noexcept;

  /// Closes every connection, which ends the waits of `send` and `receive`.
  void (*disconnect)(Gloo* gloo) noexcept;

  /// Ends Gloo's thread and closes its descriptors, once every work has been dropped too.
  void (*destroy)(Gloo* gloo) noexcept;

  /// Gloo's words for the last failure on this thread.
  const char* (*last_error)() noexcept;
};

}  // namespace symmem::capi
