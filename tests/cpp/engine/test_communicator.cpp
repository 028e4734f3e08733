#include <latch>
#include <random>

#include "engine/communicator.hpp"
#include "engine/threads.hpp"
#include "network.hpp"

namespace symmem::test {
namespace {

using engine::Communicator;
using engine::Work;
using Values = std::vector<std::int32_t>;

const engine::ElementType kInt32{"int32", 4, engine::ElementType::Kind::signed_integer};

engine::Tensor tensor_over(std::span<std::int32_t> values, std::int64_t stride = 1,
                           Lease lease = {}) {
  const std::array shape{std::ssize(values) / stride};
  const std::array strides{stride};
  return {{reinterpret_cast<std::byte*>(values.data()), &kInt32, shape, strides}, std::move(lease)};
}

engine::Batch sum_of(engine::Tensor tensor) {
  engine::Batch batch;
  batch.tensors.push_back(std::move(tensor));
  batch.outputs = 1;
  batch.add({.kind = engine::Operation::Kind::all_reduce}, 1, 0);
  return batch;
}

engine::Submission within(double seconds, engine::Owner owner = {}) {
  return {std::move(owner), "test.py:1", Seconds(seconds)};
}

std::optional<ErrorKind> outcome_of(Work& work) {
  Caller caller(Seconds(60));
  work.wait(caller, /*limited=*/false);
  const std::optional<Error> error = work.error();
  return error ? std::optional(error->kind()) : std::nullopt;
}

void with_communicators(std::size_t size, const std::function<void(Rank&, Communicator&)>& body) {
  with_each_fabric(size, [&](Rank& rank, std::unique_ptr<p2p::Fabric> fabric) {
    Communicator communicator(Seconds(60), [] { CHECK(false); });
    communicator.connect({rank.group, std::make_unique<engine::OneHost>(),
                          std::make_shared<engine::Messages>(std::move(fabric))});
    body(rank, communicator);
    communicator.flush(rank.caller);
    rank.barrier();
  });
  engine::wait_for_tasks(Seconds(60));
}

/// Each rank ends each call in a way of its own, so every mix of runners meets.
TEST(calls_keep_their_order_whoever_runs_them) {
  with_communicators(3, [](Rank& rank, Communicator& communicator) {
    constexpr std::size_t kCalls = 300;
    std::mt19937 random(static_cast<unsigned>(rank.number));
    std::vector<Values> all(kCalls);
    std::vector<std::shared_ptr<Work>> unwaited;
    std::atomic<std::size_t> owners{0};
    std::latch announced(kCalls);
    for (std::size_t call = 0; call < kCalls; ++call) {
      const std::int64_t stride = 1 + static_cast<std::int64_t>(random() % 2);
      const std::size_t count = call % 50 == 0 ? 70'000 : call + 1;
      Values& values = all[call] =
          Values(count * static_cast<std::size_t>(stride), rank.number + 1);
      engine::Batch batch = sum_of(tensor_over(values, stride));
      const auto way = random() % 5;
      if (way == 0) {
        communicator.run(batch, rank.caller);
        announced.count_down();
        continue;
      }
      ++owners;
      const engine::Owner owner(nullptr, [&](void*) { --owners; });
      const std::shared_ptr<Work> work =
          communicator.submit(std::move(batch), within(60, owner), rank.caller);
      if (way == 1) work->finish_if_quick(rank.caller);
      if (way != 1 || !work->on_end([&] { announced.count_down(); })) announced.count_down();
      if (way == 2) CHECK(!outcome_of(*work));
      if (way == 3) unwaited.push_back(work);
    }
    announced.wait();
    for (const auto& work : unwaited) CHECK(!outcome_of(*work));
    unwaited.clear();
    communicator.flush(rank.caller);
    for (const Values& values : all) CHECK(values.front() == 6);
    while (owners != 0) engine::wait_for_tasks(Seconds(1));
  });
}

/// Each rank runs each callback either where it is attached or on a thread of its own.
TEST(calls_from_callbacks_pair_wherever_those_run) {
  with_each_fabric(3, [](Rank& rank, std::unique_ptr<p2p::Fabric> /*fabric*/) {
    const auto queue = std::make_shared<engine::Queue>();
    const auto meet = [&](engine::CallbackId callback, std::uint64_t value) {
      Caller caller(Seconds(60));
      const auto call = std::make_shared<engine::QueuedCall>(
          engine::QueuedCall{"meet", caller.timeout(), rank.group, {.callback = callback}});
      queue->run_now(call, caller, [&] {
        Collective collective(*rank.group, {.name = "meet"}, caller);
        for (const Bytes theirs : collective.round(bytes_of(value)))
          CHECK(peek<std::uint64_t>(theirs) == value);
      });
    };
    const auto run_callback = [&](engine::CallbackId callback) {
      meet(callback, 100 + callback);
      meet(callback, 200 + callback);
      queue->detach(callback);
    };
    std::mt19937 random(static_cast<unsigned>(rank.number));
    std::vector<std::future<void>> elsewhere;
    for (engine::CallbackId callback = 1; callback <= 40; ++callback) {
      if (callback % 3 != 0) meet(engine::kNoCallback, callback);
      queue->attach(engine::kNoCallback, callback, /*function=*/7);
      if (random() % 2 == 0) {
        run_callback(callback);
      } else {
        elsewhere.push_back(std::async(std::launch::async, run_callback, callback));
      }
    }
    for (auto& each : elsewhere) each.get();
  });
}

TEST(a_work_pins_its_symmetric_output_until_it_is_released) {
  with_communicators(2, [](Rank& rank, Communicator& communicator) {
    constexpr std::size_t kCount = 50'000;
    Lease lease = rank.allocate(4 * kCount);
    const std::span values(reinterpret_cast<std::int32_t*>(lease.data()), kCount);
    std::ranges::fill(values, 21);
    const auto work = communicator.submit(sum_of(tensor_over(values, 1, std::move(lease))),
                                          within(60), rank.caller);
    CHECK(!outcome_of(*work));
    Values copy(kCount);
    const auto copy_out = [&] {
      return work->copy_pinned(std::as_writable_bytes(std::span(copy)),
                               reinterpret_cast<std::byte*>(values.data()));
    };
    CHECK(copy_out() && copy == Values(kCount, 42));
    work->release();
    CHECK(!copy_out());
  });
}

TEST(a_message_with_a_future_ends_at_its_deadline) {
  with_communicators(2, [](Rank& rank, Communicator& communicator) {
    Values room(1);
    const auto work = communicator.post(tensor_over(room), false, 1 - rank.number, 0, within(0.01));
    std::latch ended(1);
    if (work->on_end([&] { ended.count_down(); })) ended.wait();
    CHECK(outcome_of(*work) == ErrorKind::peer_timeout);
    engine::wait_for_tasks(Seconds(60));
  });
}

TEST(threads_share_a_group_for_messages_and_collectives) {
  with_communicators(2, [](Rank& rank, Communicator& communicator) {
    const auto exchange = [&](std::int64_t tag) {
      for (std::int32_t step = 0; step < 60; ++step) {
        const std::size_t count = step % 10 == 0 ? 40'000 : 8;
        Values sent(count, step + rank.number);
        Values room(2 * count, -1);
        const auto receive =
            communicator.post(tensor_over(room, 2), false, std::nullopt, tag, within(60));
        CHECK(
            (step % 2 == 1 && communicator.send_at_once(tensor_over(sent), 1 - rank.number, tag)) ||
            !outcome_of(
                *communicator.post(tensor_over(sent), true, 1 - rank.number, tag, within(60))));
        CHECK(!outcome_of(*receive) && receive->source() == 1 - rank.number);
        CHECK(room[0] == step + 1 - rank.number && room[1] == -1);
      }
    };
    std::array others{std::async(std::launch::async, exchange, 1),
                      std::async(std::launch::async, exchange, 2)};
    for (int step = 0; step < 100; ++step) {
      Values values(3, 1);
      CHECK(
          !outcome_of(*communicator.submit(sum_of(tensor_over(values)), within(60), rank.caller)));
      CHECK(values == Values(3, 2));
    }
    for (auto& other : others) other.get();
  });
}

}  // namespace
}  // namespace symmem::test
