#include "bindings/bindings.hpp"

PYBIND11_MODULE(_C, module) {
  using namespace symmem::bindings;
  module.doc() = "The native part of symmem. Private: use the symmem package.";
  bind_errors(module);
  bind_groups(module);
  bind_heaps(module);
  bind_thread_state(module);
  bind_host(module);
  bind_loans(module);
  bind_tensors(module);
  bind_eager(module);
  bind_empty(module);
  bind_handles(module);
  bind_one_sided(module);
  bind_nvshmem(module);
  bind_gpu(module);
  bind_collectives(module);
  bind_engine(module);
  bind_connections(module);
  bind_engine_table(module);
  bind_gpu_table(module);
  bind_diagnostics(module);
  bind_races(module);
  bind_bridge(module);
}
