// torch 2.14 renamed these methods of c10d::Backend, and deprecated their old names. The backend
// uses the new names, which stand for the old ones under an earlier torch.
//
// Include this after all of torch's headers.
#pragma once

#include <torch/headeronly/version.h>

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
#define SYMMEM_HAS_GATHER_SINGLE
#else
#define all_gather_single _allgather_base
#define all_gather_single_coalesced allgather_into_tensor_coalesced
#define reduce_scatter_single _reduce_scatter_base
#define reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced
#define all_to_all_single alltoall_base
#endif
