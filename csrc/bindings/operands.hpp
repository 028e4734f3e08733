// Tensors as the operands of a CPU collective.
#pragma once

#include "bindings/tensors.hpp"
#include "collectives/collectives.hpp"

namespace symmem::bindings {

struct TensorOperand : collectives::Operand {
  const Dtype* dtype = nullptr;
  py::handle tensor;
  bool on_gpu = false;  ///< In a CUDA tensor, or in a CUDA heap.

  collectives::Operand plain() && { return {data, nbytes, std::move(lease)}; }
};

/// Reads the tensors of one call, and makes contiguous copies of those that need it. Needs the
/// GIL, also when it is destroyed.
class Operands {
 public:
  /// With `copy_strided` false, a tensor that is not contiguous is an error.
  explicit Operands(bool copy_strided) noexcept : copy_strided_(copy_strided) {}

  TensorOperand input(py::handle tensor, const char* name) { return read(tensor, name, false); }
  TensorOperand output(py::handle tensor, const char* name) { return read(tensor, name, true); }

  /// Replaces `input` with a private copy if writing `output` could change it.
  void keep_apart(TensorOperand& input, const collectives::Operand& output);

  /// Copies the results from the contiguous copies back into the user's tensors.
  void write_back() const;

 private:
  TensorOperand read(py::handle tensor, const char* name, bool written);

  struct Temporary {
    py::object copy;
    py::handle target;  ///< Null for an input.
  };
  const bool copy_strided_;
  std::vector<Temporary> temporaries_;
};

}  // namespace symmem::bindings
