#include "bindings/memory/thread_state.hpp"

#include <pybind11/stl.h>

#include <algorithm>

#include "bindings/python/caller.hpp"
#include "bindings/python/errors.hpp"
#include "bindings/python/site.hpp"

namespace symmem::bindings {
namespace {

/// The pool is named by its id, so that dropping it while it is in use does no harm.
struct PoolInUse {
  const Heap* heap;
  PoolId id;
  bool operator==(const PoolInUse&) const = default;
};

struct ThreadState {
  std::vector<PoolInUse> pools;
  std::shared_ptr<const Labels> labels;
};
thread_local ThreadState this_thread;

std::atomic<std::size_t> signal_pad_size = 9216;  // torch's default. It orders nothing.
int stacks_wanted = 0;                            // The GIL guards it.

Labels current_labels() { return this_thread.labels ? *this_thread.labels : Labels{}; }

void relabel(Labels labels) {
  // Blank labels are stored as null, so that the usual allocation copies no shared_ptr.
  const bool blank = labels.phase.empty() && !labels.persistent;
  this_thread.labels = blank ? nullptr : std::make_shared<const Labels>(std::move(labels));
}

Origin origin_in(const ThreadState& thread, const char* dtype, std::span<const std::int64_t> shape,
                 const UsersPlace& place) {
  Origin origin{place.site, dtype, {shape.begin(), shape.end()}, thread.labels};
  if (!place.stack.empty()) [[unlikely]] {
    Labels labels = current_labels();
    labels.stack = place.stack;
    origin.labels = std::make_shared<const Labels>(std::move(labels));
  }
  return origin;
}

}  // namespace

UsersPlace find_users_place() {
  UsersPlace place;
  if (const char* site = find_site()) place.site = site;
  if (stacks_wanted != 0) [[unlikely]]
    place.stack = find_stack();
  return place;
}

Origin make_origin(const char* dtype, std::span<const std::int64_t> shape) {
  return origin_in(this_thread, dtype, shape, find_users_place());
}

AllocationRequest make_request(const Heap& heap, std::size_t nbytes, const char* dtype,
                               std::span<const std::int64_t> shape, const UsersPlace& place) {
  const ThreadState& thread = this_thread;
  AllocationRequest request{.nbytes = nbytes,
                            .pad_size = signal_pad_size,
                            .origin = origin_in(thread, dtype, shape, place)};
  for (const PoolInUse& pool : thread.pools) {
    if (pool.heap == &heap) request.pool = pool.id;
  }
  return request;
}

void set_phase(std::string phase) {
  Labels labels = current_labels();
  labels.phase = std::move(phase);
  relabel(std::move(labels));
}

void want_stacks(bool wanted) noexcept { stacks_wanted += wanted ? 1 : -1; }

void bind_thread_state(py::module_& module) {
  module.def("set_library_paths", set_library_paths);
  module.def("find_site", [] { return text_or_none(find_site()); });
  module.def("give_site",
             [](std::string site) { give_site(site.empty() ? nullptr : intern(std::move(site))); });

  module.def("signal_pad_size", [] { return signal_pad_size.load(); });
  module.def("set_signal_pad_size", [](std::size_t size) { signal_pad_size = size; });

  module.def("enter_pool",
             [](const MemPool& pool) { this_thread.pools.push_back({&pool.heap(), pool.id()}); });
  module.def("leave_pool", [](const MemPool& pool) {
    auto& pools = this_thread.pools;
    const auto last = std::find(pools.rbegin(), pools.rend(), PoolInUse{&pool.heap(), pool.id()});
    if (last != pools.rend()) pools.erase(std::next(last).base());
  });

  module.def("set_persistent", [](bool persistent) {
    Labels labels = current_labels();
    const bool previous = std::exchange(labels.persistent, persistent);
    relabel(std::move(labels));
    return previous;
  });
}

}  // namespace symmem::bindings
