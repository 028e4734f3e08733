// The parts of symmem._C.bridge.
#pragma once

#include "bindings/bindings.hpp"
#include "capi/table.hpp"
#include "core/heap.hpp"

namespace symmem::bindings {

/// Gives a request labels of its own, which `mark_persistent` may change later.
std::shared_ptr<Labels> own_labels(AllocationRequest& request);

/// Keeps an allocation for torch until the table's `release`, and returns its address. `group` is
/// the one that a rendezvous without a name means. It needs no GIL.
void* hand_to_torch(Lease lease, std::shared_ptr<Labels> labels, std::optional<std::string> group);

// capture.cpp has these two functions of the table.
capi::DeferredError allocate_captured(bool on_gpu, std::size_t nbytes, void* stream,
                                      void** data) noexcept;
void note_site() noexcept;

void bind_bridge_capture(py::module_& module);
void bind_bridge_elements(py::module_& module);
void bind_bridge_words(py::module_& module);

}  // namespace symmem::bindings
