// The Fabric of a group on one host: a shared file with a Ring for each ordered pair of ranks.
#pragma once

#include "core/heap.hpp"
#include "host/endpoint.hpp"
#include "p2p/fabric.hpp"
#include "p2p/ring.hpp"

namespace symmem::p2p {

class SharedFabric final : public Fabric {
 public:
  static host::SharedFile create_file(std::size_t ranks);

  /// For as long as it lives, this rank's share of `file` shows as internal in `charged_heap`.
  SharedFabric(host::LocalRanks ranks, const host::SharedFile& file, Heap& charged_heap);
  SharedFabric(const SharedFabric&) = delete;
  SharedFabric& operator=(const SharedFabric&) = delete;
  ~SharedFabric() override;

  std::size_t write(int to, Parts packet, host::Way way) noexcept override {
    return pair(to).out.write(packet, way);
  }
  std::size_t read(int from, std::span<std::byte> room) noexcept override {
    return pair(from).in.read(room);
  }
  [[nodiscard]] std::optional<host::Distance> distance_to(int to) noexcept override {
    return pair(to).out.distance_to_reader();
  }
  [[nodiscard]] bool has_room(int to, std::size_t nbytes) noexcept override {
    return pair(to).out.has_room(nbytes);
  }
  [[nodiscard]] Presence presence(int of, bool thorough) const noexcept override;
  void leave(Presence how) noexcept override;
  [[nodiscard]] bool wait(Caller& caller, const std::function<bool()>& ready,
                          const std::function<void()>& inspect) override;

 private:
  struct RankStatus {
    host::Doorbell doorbell;
    // Sequentially consistent: whoever sees that the rank has gone also sees its last packets.
    std::atomic<Presence> presence;
  };

  struct RingPair {
    RankStatus* status = nullptr;
    Ring out;
    Ring in;
  };

  [[nodiscard]] RingPair& pair(int with) noexcept { return pairs_[static_cast<std::size_t>(with)]; }

  ForkGuard fork_guard_;
  host::LocalRanks ranks_;
  Heap& charged_heap_;
  host::MappedRange mapped_;
  std::vector<RingPair> pairs_;
};

}  // namespace symmem::p2p
