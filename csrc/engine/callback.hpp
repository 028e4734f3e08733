// Tells every group's queue of the callbacks that the program attaches to futures.
#pragma once

#include "engine/queue.hpp"

namespace symmem::engine {

/// One attachment of a callback to a future. Make it on the thread that attaches it. The
/// collectives that the callback starts then pair with those of the same attachment on other ranks.
class FutureCallback {
 public:
  /// Has `queue` hear of every later attachment, for as long as it lives.
  static void announce_to(const std::shared_ptr<Queue>& queue);

  /// `name` is the function's, as all ranks know it.
  explicit FutureCallback(std::string_view name);
  FutureCallback(const FutureCallback&) = delete;
  FutureCallback& operator=(const FutureCallback&) = delete;
  ~FutureCallback() { detach(); }

  /// Runs the callback's `body`, once.
  template <class Body>
  auto run(const Body& body) {
    const Running running(*this);
    return body();
  }

 private:
  class Running {
   public:
    explicit Running(FutureCallback& callback) noexcept
        : callback_(callback), outer_(std::exchange(running_callback(), callback.id_)) {}
    Running(const Running&) = delete;
    Running& operator=(const Running&) = delete;
    ~Running() {
      running_callback() = outer_;
      callback_.detach();
    }

   private:
    FutureCallback& callback_;
    CallbackId outer_;
  };

  void detach() noexcept;

  CallbackId id_ = kNoCallback;
  std::vector<std::weak_ptr<Queue>> queues_;
};

}  // namespace symmem::engine
