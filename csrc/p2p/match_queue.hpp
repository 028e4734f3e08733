// Receives that wait for a message, or messages that wait for a receive, found by tag and peer.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace symmem::p2p {

/// A receive with this peer takes a message from whichever rank sends first.
constexpr int kAnyRank = -1;

/// Each operation takes logarithmic time in the number of items, whatever the order of the tags. A
/// pop for any rank takes that for each peer that has an item with the tag. Not thread-safe.
template <class Item>
class MatchQueue {
 public:
  struct Position {
    std::int64_t tag;
    int peer;
    std::uint64_t order;  ///< Rises with each push.
    auto operator<=>(const Position&) const = default;
  };

  Position push(std::int64_t tag, int peer, Item item) {
    const Position position{tag, peer, ++pushes_};
    items_.emplace(position, std::move(item));
    return position;
  }

  /// Removes and returns the oldest item with this tag whose peer matches `peer`. kAnyRank, on
  /// either side, matches every peer.
  std::optional<Item> pop(std::int64_t tag, int peer) {
    auto oldest = items_.end();
    const auto consider = [&](auto item) {
      if (oldest == items_.end() || item->first.order < oldest->first.order) oldest = item;
    };
    if (peer == kAnyRank) {
      for (auto item = first_from(tag, kAnyRank); item != items_.end() && item->first.tag == tag;
           item = first_from(tag, item->first.peer + 1)) {
        consider(item);
      }
    } else {
      for (const int wanted : {kAnyRank, peer}) {
        const auto item = first_from(tag, wanted);
        if (item != items_.end() && item->first.tag == tag && item->first.peer == wanted)
          consider(item);
      }
    }
    if (oldest == items_.end()) return std::nullopt;
    return std::move(items_.extract(oldest).mapped());
  }

  /// Removes an item. Returns false if it has been popped or erased already.
  bool erase(const Position& position) noexcept { return items_.erase(position) != 0; }
  void clear() noexcept { items_.clear(); }

  /// Removes and returns all items, the oldest first.
  std::vector<Item> pop_all() {
    std::map<std::uint64_t, Item*> by_age;
    for (auto& [position, item] : items_) by_age.emplace(position.order, &item);
    std::vector<Item> all;
    all.reserve(by_age.size());
    for (const auto& [order, item] : by_age) all.push_back(std::move(*item));
    clear();
    return all;
  }

 private:
  auto first_from(std::int64_t tag, int peer) { return items_.lower_bound({tag, peer, 0}); }

  std::map<Position, Item> items_;
  std::uint64_t pushes_ = 0;
};

}  // namespace symmem::p2p
