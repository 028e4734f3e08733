// torch's registry of the Works that a compiled graph may have to wait for.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

// From ProcessGroup.hpp, which takes long to compile.
namespace c10d {
bool allow_inflight_collective_as_graph_input();
void unregister_work(const c10::intrusive_ptr<Work>& work);
}  // namespace c10d

namespace symmem::backend {

/// A member of a Work. If torch puts that in its registry, it stays there until `end`.
class Registration {
 public:
  void end(c10d::Work& work) const {
    if (registered_) c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::reclaim_copy(&work));
  }

 private:
  const bool registered_ = c10d::allow_inflight_collective_as_graph_input();
};

}  // namespace symmem::backend
