// What an allocation takes from its surroundings: the pool, the pad size, the labels and the site.
#pragma once

#include "core/heap.hpp"

namespace symmem::bindings {

/// A request as the calling thread would make it on `heap`. Needs the GIL.
Request request_in_context(const Heap& heap, std::size_t nbytes, const char* dtype,
                           std::span<const std::int64_t> shape);

}  // namespace symmem::bindings
