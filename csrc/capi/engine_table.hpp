// The C interface through which the c10d backend calls the engine in symmem._C. As in table.hpp,
// only C types cross, and no exception does.
#pragma once

#include <cstddef>
#include <cstdint>

#include "capi/collectives.hpp"

namespace symmem::capi {

// These types are opaque: only symmem._C defines them.
struct Communicator;
struct ElementType;
struct Request;
struct Exception;  ///< The error that a call ended in. The caller owns it. Null means success.

/// This mirrors collectives::Reduction, which csrc/torch cannot include.
enum class Reduction : std::uint8_t { sum, avg, prod, min, max, band, bor, bxor };

template <class T>
struct Array {
  const T* data = nullptr;
  std::size_t size = 0;
};

struct Tensor {
  void* data = nullptr;
  const ElementType* type = nullptr;
  Array<std::int64_t> shape;
  const std::int64_t* strides = nullptr;  ///< Null if it is contiguous.
  bool negated = false;
  bool conjugated = false;
  bool symmetric = false;  ///< What `is_symmetric` says of it.
};

/// How many tensors one operation takes.
struct Counts {
  std::size_t outputs;
  std::size_t inputs;
};

/// The arguments of one operation, or of several of one kind if the call is coalesced.
struct CollectiveArgs {
  Kind kind = Kind::barrier;
  Array<Tensor> tensors{};  ///< The outputs of each operation in turn, and then the inputs.
  Array<Counts> operations{};
  Reduction reduction = Reduction::sum;
  const void* factor = nullptr;  ///< For PREMUL_SUM: 8 bytes, which begin with one element.
  std::int64_t root = 0;
  Array<std::int64_t> output_splits{};
  Array<std::int64_t> input_splits{};
  const char* problem = nullptr;  ///< What is wrong with the arguments, for all ranks to raise.
  double timeout = 0;             ///< In seconds. 0 means the group's.
};

/// A function and its argument. It is called exactly once, on any thread, and may take the GIL.
struct Callback {
  void (*function)(void*) noexcept;
  void* argument;
};

/// Any thread may call these, with or without the GIL, unless noted.
struct EngineTable {
  /// The version must rise whenever a layout or a meaning in this file changes.
  static constexpr std::uint32_t kVersion = 3;
  std::uint32_t version;

  /// Finds a dtype by a name such as "float32", or returns null.
  const ElementType* (*element_type)(const char* name) noexcept;
  bool (*is_symmetric)(const void* address) noexcept;

  /// These need the GIL. A Communicator is valid while its Python object lives.
  Communicator* (*communicator_of)(void* object) noexcept;
  Request* (*request_of)(void* object) noexcept;

  Exception* (*run)(Communicator* group, const CollectiveArgs* call) noexcept;

  /// `release` is called when the memory that is not symmetric is no longer needed.
  Exception* (*submit)(Communicator* group, const CollectiveArgs* call, Callback release,
                       Request** started) noexcept;

  /// Returns true if the message has been sent, and false if it must be posted instead.
  bool (*send_at_once)(Communicator* group, const Tensor* tensor, int peer,
                       std::int64_t tag) noexcept;

  /// `peer` is null for a receive from any rank.
  Exception* (*post)(Communicator* group, const Tensor* tensor, bool sending, const int* peer,
                     std::int64_t tag, Callback release, Request** started) noexcept;

  // These call their namesakes in engine/work.hpp. A `timeout` of 0 leaves the request's own.
  bool (*ended)(Request* request) noexcept;
  Exception* (*error)(Request* request) noexcept;
  int (*source)(Request* request) noexcept;
  Exception* (*wait)(Request* request, double timeout) noexcept;
  Exception* (*finish_if_quick)(Request* request) noexcept;
  bool (*on_end)(Request* request, Callback callback) noexcept;
  bool (*copy_pinned)(Request* request, void* to, const void* from, std::size_t nbytes) noexcept;
  void (*release)(Request* request) noexcept;
  /// Returns another reference to the request. Every reference must be dropped.
  Request* (*share)(Request* request) noexcept;
  void (*drop)(Request* request) noexcept;

  Exception* (*invalid_argument)(const char* message) noexcept;
  Exception* (*usage_error)(const char* message) noexcept;
  Exception* (*timeout_error)(const char* message) noexcept;
  Exception* (*check_interrupt)() noexcept;
  const char* (*message)(const Exception* exception) noexcept;
  /// Sets Python's error indicator, and so needs the GIL. It can be called more than once.
  void (*raise)(const Exception* exception) noexcept;
  void (*drop_exception)(Exception* exception) noexcept;

  bool (*has_gil)() noexcept;
  /// Drops a reference to a Python object.
  void (*decref)(void* object) noexcept;
};

}  // namespace symmem::capi
