// An ordered map from integers that stays quick when it outgrows the processor's caches.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <vector>

namespace symmem {

/// Keys that differ only in their low `Shift` bits share a sorted array, so the tree above the
/// arrays is a few hundred times smaller than a std::map of the keys would be.
template <class Value, unsigned Shift>
class BucketMap {
 public:
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  /// `key` must be new.
  void insert(std::uint64_t key, Value value) {
    const auto bucket = buckets_.try_emplace(key >> Shift).first;
    try {
      bucket->second.insert(after(bucket->second, key), {key, std::move(value)});
    } catch (...) {
      if (bucket->second.empty()) buckets_.erase(bucket);
      throw;
    }
    ++size_;
  }

  /// `key` must be present.
  void erase(std::uint64_t key) noexcept {
    const auto bucket = buckets_.find(key >> Shift);
    bucket->second.erase(after(bucket->second, key) - 1);
    if (bucket->second.empty()) buckets_.erase(bucket);
    --size_;
  }

  struct Item {
    std::uint64_t key;
    Value value;
  };

  /// The item with the greatest key that is at most `key`, or null.
  [[nodiscard]] const Item* floor(std::uint64_t key) const noexcept {
    for (auto bucket = buckets_.upper_bound(key >> Shift); bucket != buckets_.begin();) {
      const Bucket& items = (--bucket)->second;
      if (const auto next = after(items, key); next != items.begin()) return &*(next - 1);
    }
    return nullptr;
  }

  /// Visits every value, in the order of the keys.
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (const auto& [prefix, items] : buckets_) {
      for (const Item& item : items) visit(item.value);
    }
  }

 private:
  using Bucket = std::vector<Item>;

  static auto after(const Bucket& items, std::uint64_t key) noexcept {
    return std::ranges::upper_bound(items, key, {}, &Item::key);
  }

  std::map<std::uint64_t, Bucket> buckets_;  // No bucket is empty, which `floor` relies on.
  std::size_t size_ = 0;
};

}  // namespace symmem
