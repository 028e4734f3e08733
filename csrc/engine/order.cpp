#include "engine/order.hpp"

namespace symmem::engine {
namespace {

bool is_outside_callbacks(const QueuedCall& call) noexcept { return call.position.size() == 1; }

bool encloses(const Position& outer, const Position& inner) noexcept {
  return std::ranges::mismatch(outer, inner).in1 == outer.end();
}

}  // namespace

std::uint64_t QueuedCall::label() const noexcept {
  if (is_outside_callbacks(*this)) return kOutsideCallbacks;
  return mix(mix(1, after ? after->number : 0), callbacks) | 1U;
}

/// A callback that was attached before the group was made counts as being outside.
CallOrder::Strand& CallOrder::strand_of(CallbackId callback) {
  const auto found = callback == kNoCallback ? callbacks_.end() : callbacks_.find(callback);
  return found == callbacks_.end() ? outside_ : found->second;
}

Position CallOrder::next_position(const Strand& strand) {
  Position position = strand.position;
  position.push_back(++clock_);
  return position;
}

void CallOrder::attach(CallbackId parent, CallbackId callback, std::uint64_t function) {
  // Each function is counted apart, so one that only some ranks attach changes no other's label.
  Strand& from = strand_of(parent);
  const std::uint64_t path = mix(mix(from.callbacks, function), ++from.attached[function]);
  callbacks_.emplace(callback, Strand{next_position(from), from.last, path});
}

void CallOrder::add(const std::shared_ptr<QueuedCall>& call) {
  Strand& from = strand_of(call->origin.callback);
  call->synchronous = !call->request;
  call->raced = call->origin.displaced;
  call->position = next_position(from);
  calls_.push_back(call);
  call->after = std::exchange(from.last, call);
  call->callbacks = std::exchange(from.callbacks, 0);
  from.attached.clear();
  if (&from != &outside_) {
    ++from_callbacks_;
    return;
  }
  // A thread that is inside a synchronous call cannot have handed the group on.
  if (synchronous_ != 0) {
    for (const std::shared_ptr<QueuedCall>& other : calls_) {
      if (other != call && other->synchronous && is_outside_callbacks(*other))
        other->raced = call->raced = true;
    }
  }
  if (call->synchronous) ++synchronous_;
}

void CallOrder::remove(QueuedCall& call) noexcept {
  if (!is_outside_callbacks(call)) {
    --from_callbacks_;
  } else if (call.synchronous) {
    --synchronous_;
  }
  call.number = ++removed_;
  // Its strand still refers to it, and must keep nothing alive through it.
  call.after.reset();
  call.group.reset();
  if (furthest_ < call.position) furthest_.swap(call.position);
  calls_.erase(std::ranges::find(calls_, &call, &std::shared_ptr<QueuedCall>::get));
}

bool CallOrder::has_passed(std::uint64_t time) const noexcept {
  return calls_.empty() || calls_.front()->position.back() > time;
}

bool CallOrder::has_call_from(const std::string& thread) const noexcept {
  return std::ranges::any_of(calls_,
                             [&](const auto& call) { return call->origin.thread == thread; });
}

bool CallOrder::oldest_is_obvious() const noexcept {
  const QueuedCall& call = *calls_.front();
  if (call.group->size() == 1) return true;
  return from_callbacks_ == 0 && call.origin.thread.empty() && !call.raced && call.restartable;
}

Candidates CallOrder::candidates() const {
  Candidates found{.ready = {}, .first = calls_.front()};
  for (const std::shared_ptr<QueuedCall>& call : calls_) {
    if (call->ready()) found.ready.push_back(call);
    if (call->position < found.first->position) found.first = call;
  }
  const Position& first = found.first->position;
  found.overtaken = first < furthest_;
  for (const auto& [id, callback] : callbacks_) {
    if (first < callback.position || encloses(callback.position, first)) continue;
    const bool overtaken = callback.position < furthest_ && !encloses(callback.position, furthest_);
    using Gap = Candidates::Gap;
    found.gap = std::max(found.gap, overtaken ? Gap::overtaken_callback : Gap::callback);
  }
  return found;
}

}  // namespace symmem::engine
