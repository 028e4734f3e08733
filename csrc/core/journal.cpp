#include "core/journal.hpp"

#include <algorithm>
#include <utility>

#include "core/caller.hpp"

namespace symmem {
namespace {

constexpr std::size_t kIdlersKept = 256;

/// Levels are thinned in runs of this many, to the lowest and the highest.
constexpr std::size_t kRun = 4;

double waste(const Lifetime& life) noexcept {
  const std::uint64_t idle = life.released.value_or(life.used).step - life.used.step;
  return static_cast<double>(life.nbytes) * static_cast<double>(idle);
}

}  // namespace

Moment Journal::now() const noexcept {
  return {std::chrono::nanoseconds(Clock::now().time_since_epoch()).count(), steps_};
}

void Journal::step(std::span<const BufferId> used, Use use) noexcept {
  ++steps_;
  for (const BufferId id : used) {
    if (const auto found = active_.find(id); found != active_.end()) {
      found->second.used = now();
      found->second.last_use = use;
    }
  }
}

void Journal::begin(Lifetime life) {
  life.born = life.used = now();
  const BufferId id = life.id;
  const Lifetime& begun = active_.emplace(id, std::move(life)).first->second;
  if (id >= 0) return;
  level_.ordinary += begun.nbytes;
  level_changed();
}

void Journal::resize(BufferId id, std::size_t nbytes) {
  const auto found = active_.find(id);
  if (id >= 0 || found == active_.end()) return;
  level_.ordinary += nbytes - std::exchange(found->second.nbytes, nbytes);
  level_changed();
}

void Journal::end(BufferId id) {
  auto entry = active_.extract(id);
  if (!entry) return;
  Lifetime& life = entry.mapped();
  life.released = now();
  if (id < 0) {
    level_.ordinary -= life.nbytes;
    level_changed();
  }
  if (capacity_ != 0) retire(std::move(life));
}

void Journal::set_symmetric(std::size_t active, std::size_t reserved) {
  level_.symmetric = active;
  level_.reserved = reserved;
  level_changed();
}

void Journal::level_changed() {
  figures_.peak_reserved = std::max(figures_.peak_reserved, level_.reserved);
  if (level_.active() > figures_.peak_active) {
    figures_.peak_active = level_.active();
    figures_.peak = now();
  }
  if (capacity_ == 0) return;
  if (levels_.size() >= std::max(2 * capacity_, 4 * kRun)) thin_levels();
  level_.nanoseconds = now().nanoseconds;
  levels_.push_back(level_);
}

/// Drops half of the older half of the levels. The lowest and the highest of each run stay, so no
/// peak is lost.
void Journal::thin_levels() noexcept {
  const auto old_end = levels_.begin() + static_cast<std::ptrdiff_t>(levels_.size() / 2);
  auto kept = levels_.begin();
  auto run = levels_.begin();
  for (; old_end - run >= static_cast<std::ptrdiff_t>(kRun); run += kRun) {
    const auto [low, high] = std::ranges::minmax_element(run, run + kRun, {}, &Level::active);
    const Level first = *std::min(low, high);
    const Level second = *std::max(low, high);
    *kept++ = first;
    *kept++ = second;
  }
  levels_.erase(kept, run);
}

void Journal::retire(Lifetime life) {
  released_.push_back(std::move(life));
  if (released_.size() <= capacity_) return;
  idlers_.push_back(std::move(released_.front()));
  released_.pop_front();
  std::ranges::push_heap(idlers_, std::greater{}, waste);
  if (idlers_.size() > kIdlersKept || waste(idlers_.front()) == 0) {
    std::ranges::pop_heap(idlers_, std::greater{}, waste);
    idlers_.pop_back();
    ++figures_.dropped;
  }
}

Summary Journal::summary() const {
  Summary summary = figures_;
  summary.now = now();
  summary.levels = levels_;
  summary.lives = idlers_;
  summary.lives.insert(summary.lives.end(), released_.begin(), released_.end());
  for (const auto& [id, life] : active_) summary.lives.push_back(life);
  std::ranges::sort(summary.lives, {}, [](const Lifetime& life) { return life.born.nanoseconds; });
  return summary;
}

}  // namespace symmem
