// Lets the engine send and receive through a ProcessGroupGloo. torch ships none of Gloo's headers,
// so this knows the group only as a c10d::Backend.
#pragma once

#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "capi/gloo_table.hpp"

struct symmem::capi::Gloo {
  c10::intrusive_ptr<c10d::Backend> backend;
  /// A receive from any rank, which nothing matches.
  c10::intrusive_ptr<c10d::Work> unmatched{};
};

namespace symmem::backend::gloo {

inline thread_local std::string last_error;

/// Returns `step()`, or `failed` if that throws.
template <class Result, class Step>
Result or_else(Result failed, const Step& step) noexcept {
  try {
    return step();
  } catch (const std::exception& error) {
    last_error = error.what();
    return failed;
  }
}

inline c10d::Work* work_of(capi::GlooWork* work) noexcept {
  return reinterpret_cast<c10d::Work*>(work);
}

/// Calls `post` with a list of one tensor over the memory.
template <class Post>
capi::GlooWork* posted(const void* memory, std::size_t nbytes, const Post& post) noexcept {
  return or_else<capi::GlooWork*>(nullptr, [&] {
    const at::DisableRecordFunctionGuard unprofiled;  // The profiler has the user's own call.
    std::vector<at::Tensor> tensors{
        at::from_blob(const_cast<void*>(memory), {static_cast<std::int64_t>(nbytes)}, at::kByte)};
    return reinterpret_cast<capi::GlooWork*>(post(tensors).release());
  });
}

/// The group was made to connect lazily, and a receive from any rank needs every connection.
inline bool connect(capi::Gloo* gloo) noexcept {
  static std::byte nowhere;
  capi::GlooWork* work = posted(&nowhere, 1, [&](std::vector<at::Tensor>& tensors) {
    return gloo->backend->recvAnysource(tensors, INT32_MAX);
  });
  gloo->unmatched = c10::intrusive_ptr<c10d::Work>::reclaim(work_of(work));
  return work != nullptr;
}

inline capi::Outcome wait(capi::GlooWork* work) noexcept {
  // The engine keeps the deadlines, since a timeout of Gloo's own closes all connections.
  constexpr std::chrono::hours kNever{24 * 365 * 10};
  return or_else(capi::Outcome::failed, [&] {
    return work_of(work)->wait(kNever) ? capi::Outcome::done : capi::Outcome::pending;
  });
}

/// Gloo has no `abort`, so this lets a wait time out.
inline void disconnect(capi::Gloo* gloo) noexcept {
  if (!gloo->unmatched) return;
  or_else(false, [&] { return gloo->unmatched->wait(std::chrono::milliseconds(1)); });
}

inline constexpr capi::GlooTable kTable{
    .version = capi::GlooTable::kVersion,
    .connect = connect,
    .send =
        [](capi::Gloo* gloo, const void* data, std::size_t nbytes, int peer, int tag) noexcept {
          return posted(data, nbytes, [&](std::vector<at::Tensor>& tensors) {
            return gloo->backend->send(tensors, peer, tag);
          });
        },
    .receive =
        [](capi::Gloo* gloo, void* room, std::size_t nbytes, int peer, int tag) noexcept {
          return posted(room, nbytes, [&](std::vector<at::Tensor>& tensors) {
            return gloo->backend->recv(tensors, peer, tag);
          });
        },
    .wait = wait,
    .interrupt = [](capi::GlooWork* work) noexcept { work_of(work)->abort(); },
    .drop = [](capi::GlooWork* work) noexcept { c10::raw::intrusive_ptr::decref(work_of(work)); },
    .disconnect = disconnect,
    .destroy = [](capi::Gloo* gloo) noexcept { delete gloo; },
    .last_error = []() noexcept { return last_error.c_str(); },
};

}  // namespace symmem::backend::gloo
