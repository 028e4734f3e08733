// The parts of the engine that Python supplies for a group on several hosts, since they use Gloo.
#pragma once

#include "bindings/caller.hpp"
#include "engine/messages.hpp"
#include "engine/several_hosts.hpp"

namespace symmem::bindings {

/// `hosts` is as `Hosts` in symmem/_torch/process_group/hosts.py.
std::unique_ptr<engine::Network> network_over(py::object hosts);

/// `carrier` is as `GlooMessages` in symmem/_torch/process_group/messages.py.
std::shared_ptr<engine::Messages> messages_over(int rank, int size, py::object carrier);

}  // namespace symmem::bindings
