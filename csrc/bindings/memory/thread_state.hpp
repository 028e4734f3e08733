// What an allocation takes from its surroundings: the pool, the pad size, the labels and the site.
#pragma once

#include "core/heap.hpp"

namespace symmem::bindings {

/// Where the calling thread is in the user's program.
struct UsersPlace {
  const char* site = Origin::kNoSite;
  std::string stack;  ///< Empty unless stacks are wanted.
};
/// Needs the GIL.
UsersPlace find_users_place();

/// A request as the calling thread would make it on `heap`. It needs the GIL only to find `place`.
AllocationRequest make_request(const Heap& heap, std::size_t nbytes, const char* dtype,
                               std::span<const std::int64_t> shape,
                               const UsersPlace& place = find_users_place());

/// Makes only the part of a request that describes it. `dtype` must live as long as the process.
Origin make_origin(const char* dtype, std::span<const std::int64_t> shape);

/// Labels what the calling thread allocates from now on. An empty name means no phase.
void set_phase(std::string phase);

/// While more calls have passed true than false, all threads' allocations note their stacks.
void want_stacks(bool wanted) noexcept;

}  // namespace symmem::bindings
