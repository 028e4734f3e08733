// Stands in for Gloo between ranks that are threads. It follows gloo/transport/tcp, except that a
// send and its receive complete at once when they meet.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "capi/gloo_table.hpp"

namespace symmem::test {

/// What all ranks of one group share.
struct GlooWires {
  struct Operation {
    std::byte* memory;
    std::size_t nbytes;
    capi::Outcome outcome = capi::Outcome::pending;
    bool interrupted = false;
    bool dropped = false;
  };
  using Queue = std::deque<std::shared_ptr<Operation>>;

  /// The sends and the receives of one tag, from one rank to another.
  struct Slot {
    Queue sends;
    Queue receives;
  };

  std::mutex mutex;  // Guards the rest, and every Operation.
  std::condition_variable changed;
  std::map<std::tuple<int, int, int>, Slot> slots;
  std::set<std::pair<int, int>> blocked;  // A dropped operation was matched in these directions.
  std::set<int> disconnected;
};

}  // namespace symmem::test

struct symmem::capi::Gloo {
  std::shared_ptr<test::GlooWires> wires;
  int rank;
};

struct symmem::capi::GlooWork {
  std::shared_ptr<test::GlooWires> wires;
  std::shared_ptr<test::GlooWires::Operation> operation;
};

namespace symmem::test::gloo_double {

using capi::Outcome;

inline capi::GlooWork* post(capi::Gloo* gloo, bool sending, const void* memory, std::size_t nbytes,
                            int peer, int tag) noexcept {
  GlooWires& wires = *gloo->wires;
  const std::scoped_lock lock(wires.mutex);
  if (wires.disconnected.contains(gloo->rank) || wires.disconnected.contains(peer)) return nullptr;
  const auto [from, to] = sending ? std::pair(gloo->rank, peer) : std::pair(peer, gloo->rank);
  GlooWires::Slot& slot = wires.slots[{from, to, tag}];
  const auto operation = std::make_shared<GlooWires::Operation>(
      GlooWires::Operation{static_cast<std::byte*>(const_cast<void*>(memory)), nbytes});
  (sending ? slot.sends : slot.receives).push_back(operation);
  if (!slot.sends.empty() && !slot.receives.empty()) {
    GlooWires::Operation& send = *slot.sends.front();
    GlooWires::Operation& receive = *slot.receives.front();
    if (send.nbytes > receive.nbytes) std::terminate();
    if (send.dropped || receive.dropped) wires.blocked.emplace(from, to);
    if (!wires.blocked.contains({from, to})) {
      std::copy_n(send.memory, send.nbytes, receive.memory);
      send.outcome = receive.outcome = Outcome::done;
      wires.changed.notify_all();
    }
    slot.sends.pop_front();
    slot.receives.pop_front();
  }
  return new capi::GlooWork{gloo->wires, operation};
}

inline Outcome wait(capi::GlooWork* work) noexcept {
  GlooWires::Operation& operation = *work->operation;
  std::unique_lock lock(work->wires->mutex);
  work->wires->changed.wait(
      lock, [&] { return operation.interrupted || operation.outcome != Outcome::pending; });
  if (operation.outcome == Outcome::failed) return Outcome::failed;
  if (std::exchange(operation.interrupted, false)) return Outcome::pending;
  return std::exchange(operation.outcome, Outcome::pending);
}

/// Only the operations that have not been matched hear of it.
inline void disconnect(capi::Gloo* gloo) noexcept {
  GlooWires& wires = *gloo->wires;
  const std::scoped_lock lock(wires.mutex);
  wires.disconnected.insert(gloo->rank);
  for (const auto& [key, slot] : wires.slots) {
    if (std::get<0>(key) != gloo->rank && std::get<1>(key) != gloo->rank) continue;
    for (const auto& operation : slot.sends) operation->outcome = Outcome::failed;
    for (const auto& operation : slot.receives) operation->outcome = Outcome::failed;
  }
  wires.changed.notify_all();
}

inline constexpr capi::GlooTable kTable{
    .version = capi::GlooTable::kVersion,
    .connect = [](capi::Gloo* /*gloo*/) noexcept { return true; },
    .send = [](capi::Gloo* gloo, const void* data, std::size_t nbytes, int peer,
               int tag) noexcept { return post(gloo, true, data, nbytes, peer, tag); },
    .receive = [](capi::Gloo* gloo, void* room, std::size_t nbytes, int peer,
                  int tag) noexcept { return post(gloo, false, room, nbytes, peer, tag); },
    .wait = wait,
    .interrupt =
        [](capi::GlooWork* work) noexcept {
          const std::scoped_lock lock(work->wires->mutex);
          work->operation->interrupted = true;
          work->wires->changed.notify_all();
        },
    .drop =
        [](capi::GlooWork* work) noexcept {
          const std::unique_ptr<capi::GlooWork> owned(work);
          const std::scoped_lock lock(work->wires->mutex);
          work->operation->dropped = true;
        },
    .disconnect = disconnect,
    .destroy = [](capi::Gloo* gloo) noexcept { delete gloo; },
    .last_error = []() noexcept { return "the connection is closed"; },
};

}  // namespace symmem::test::gloo_double
