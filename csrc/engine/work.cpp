#include "engine/work.hpp"

namespace symmem::engine {

Work::Work(std::shared_ptr<Request> request, std::shared_ptr<Driver> driver, std::size_t outputs)
    : request_(std::move(request)), driver_(std::move(driver)) {
  for (const Tensor& out : request_->tensors().first(outputs)) {
    if (out.lease())
      pins_.emplace_back(out.lease(), PinRecord{PinRecord::HolderKind::work, request_->site()});
  }
}

Work::~Work() {
  if (!request_->inherited()) request_->abandon();
}

std::optional<Error> Work::error() const {
  if (request_->ended()) return request_->error();
  if (!request_->inherited()) return std::nullopt;
  return Error(ErrorKind::invalid_argument, request_->name(),
               " belongs to the parent of this forked process");
}

void Work::wait(Caller& caller, bool limited) {
  if (ended()) return;
  if (!limited) return driver_->finish(*request_, caller);
  driver_->hurry();
  if (request_->sleep_until_ended(caller)) return;
  throw Error(ErrorKind::peer_timeout, request_->name(), " did not finish within ",
              caller.timeout().count(), " s");
}

bool Work::on_end(std::function<void()> callback) {
  if (ended() || !request_->on_end(std::move(callback))) return false;
  driver_->expect(*request_);
  return true;
}

bool Work::copy_pinned(std::span<std::byte> to, const std::byte* from) {
  if (request_->inherited()) return false;
  const std::scoped_lock lock(mutex_);
  const auto covers = [&](const Pin& pin) {
    return pin.covers(from) && pin.covers(from + to.size() - 1);
  };
  if (std::ranges::none_of(pins_, covers)) return false;
  collectives::copy_bytes(to.data(), from, to.size());
  return true;
}

void Work::release() noexcept {
  if (request_->inherited()) return;
  request_->release_owner();
  const std::scoped_lock lock(mutex_);
  pins_.clear();
}

}  // namespace symmem::engine
