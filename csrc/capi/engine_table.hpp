// All that the c10d backend and symmem._C know of each other. As in table.hpp, only C types cross,
// and no exception does.
#pragma once

#include <cstddef>
#include <cstdint>

#include "capi/collectives.hpp"

namespace symmem::capi {

// Each of these is symmem._C's own.
struct Communicator;
struct ElementType;
struct Request;
struct Exception;  ///< The error that a call ended in. The caller owns it. Null means success.

/// As in collectives/reduce.hpp.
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

/// One operation, or several of one kind.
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
  /// Changes whenever this file does.
  static constexpr std::uint32_t kVersion = 3;
  std::uint32_t version;

  /// By a name such as "float32". Null if there is none.
  const ElementType* (*element_type)(const char* name) noexcept;
  bool (*is_symmetric)(const void* address) noexcept;

  /// These need the GIL. A Communicator is valid while its Python object lives.
  Communicator* (*communicator_of)(void* object) noexcept;
  Request* (*request_of)(void* object) noexcept;

  Exception* (*run)(Communicator* group, const CollectiveArgs* call) noexcept;

  /// `release` is called when the memory that is not symmetric is no longer needed.
  Exception* (*submit)(Communicator* group, const CollectiveArgs* call, Callback release,
                       Request** started) noexcept;

  /// True if the message has been sent, and false if it must be posted instead.
  bool (*send_at_once)(Communicator* group, const Tensor* tensor, int peer,
                       std::int64_t tag) noexcept;

  /// `peer` is null for a receive from any rank.
  Exception* (*post)(Communicator* group, const Tensor* tensor, bool sending, const int* peer,
                     std::int64_t tag, Callback release, Request** started) noexcept;

  // As their namesakes in engine/work.hpp. A `timeout` of 0 means none but the request's own.
  bool (*ended)(Request* request) noexcept;
  Exception* (*error)(Request* request) noexcept;
  int (*source)(Request* request) noexcept;
  Exception* (*wait)(Request* request, double timeout) noexcept;
  Exception* (*finish_if_quick)(Request* request) noexcept;
  bool (*on_end)(Request* request, Callback callback) noexcept;
  bool (*copy_pinned)(Request* request, void* to, const void* from, std::size_t nbytes) noexcept;
  void (*release)(Request* request) noexcept;
  /// Another reference to the same request. Each must be dropped.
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
