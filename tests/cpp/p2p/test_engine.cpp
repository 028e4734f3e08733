#include <random>

#include "network.hpp"
#include "p2p/engine.hpp"

namespace symmem::test {
namespace {

using p2p::Engine;

/// A rank's engine, with the background thread that the backend would give it.
class Messages {
 public:
  explicit Messages(std::unique_ptr<p2p::Fabric> fabric)
      : engine_(std::move(fabric)), server_([this] {
          Caller caller(Seconds(60));
          while (engine_.serve(caller)) collect();
        }) {}
  Messages(const Messages&) = delete;
  Messages& operator=(const Messages&) = delete;
  ~Messages() {
    engine_.leave(Error(ErrorKind::usage, "the test is over"));
    server_.join();
  }

  Engine& engine() noexcept { return engine_; }

  Engine::RequestId send(int peer, std::int64_t tag, Bytes data) {
    const Engine::RequestId request = ++requests_;
    engine_.send(request, peer, tag, data);
    return request;
  }

  Engine::RequestId receive(int peer, std::int64_t tag, std::span<std::byte> room) {
    const Engine::RequestId request = ++requests_;
    engine_.receive(request, peer, tag, room);
    return request;
  }

  Engine::Completion wait(Engine::RequestId request) {
    Caller caller(Seconds(60));
    for (;;) {
      CHECK(engine_.wait(request, caller));
      collect();
      const std::scoped_lock lock(mutex_);
      if (auto node = completions_.extract(request)) return node.mapped();
    }
  }

  std::optional<ErrorKind> failure_of(Engine::RequestId request) {
    const std::optional<Error> error = wait(request).error;
    return error ? std::optional(error->kind()) : std::nullopt;
  }

 private:
  void collect() {
    const std::scoped_lock lock(mutex_);
    while (const auto each = engine_.take_completion()) {
      CHECK(completions_.emplace(each->request, *each).second);
    }
  }

  Engine engine_;
  std::atomic<Engine::RequestId> requests_{0};
  std::mutex mutex_;
  std::map<Engine::RequestId, Engine::Completion> completions_;
  std::thread server_;
};

void with_messages(std::size_t size, const std::function<void(Rank&, Messages&)>& body) {
  with_each_fabric(size, [&](Rank& rank, std::unique_ptr<p2p::Fabric> fabric) {
    Messages messages(std::move(fabric));
    body(rank, messages);
    rank.barrier();
  });
}

/// Both ends can work it out. The sizes include empty, eager, and longer than a packet.
std::vector<std::byte> message(int sender, int tag) {
  constexpr std::array<std::size_t, 5> kSizes{0, 1, 7'999, 70'000, 1'200'001};
  std::vector<std::byte> data(kSizes.at(static_cast<std::size_t>(tag + sender) % kSizes.size()));
  for (std::size_t at = 0; at < data.size(); at += 61) {
    data[at] = static_cast<std::byte>(at + static_cast<std::size_t>((tag * 3) + sender));
  }
  return data;
}

TEST(threads_exchange_messages_of_every_size_in_any_order) {
  with_messages(3, [](Rank& rank, Messages& messages) {
    const auto exchange = [&](int first_tag) {
      std::vector<std::pair<int, int>> order;
      for (int index = 0; index < 30; ++index)
        order.emplace_back(index % 3, first_tag + (index / 3));
      std::mt19937 random(static_cast<unsigned>(first_tag + rank.number));
      std::deque<std::vector<std::byte>> sent;
      std::deque<std::vector<std::byte>> received;
      std::vector<Engine::RequestId> requests;
      std::ranges::shuffle(order, random);
      for (const auto& [peer, tag] : order) {
        requests.push_back(messages.send(peer, tag, sent.emplace_back(message(rank.number, tag))));
      }
      std::ranges::shuffle(order, random);
      for (const auto& [peer, tag] : order) {
        requests.push_back(
            messages.receive(peer, tag, received.emplace_back(message(peer, tag).size())));
      }
      for (const Engine::RequestId request : requests) CHECK(!messages.failure_of(request));
      for (std::size_t at = 0; const auto& [peer, tag] : order)
        CHECK(received[at++] == message(peer, tag));
    };
    auto other = std::async(std::launch::async, exchange, 100);
    exchange(0);
    other.get();
  });
}

TEST(a_receive_from_any_rank_names_its_sender_and_keeps_each_senders_order) {
  with_messages(3, [](Rank& rank, Messages& messages) {
    if (rank.number != 0) {
      for (int count = 0; count < 200; ++count)
        CHECK(!messages.failure_of(messages.send(0, 7, bytes_of(count))));
      return;
    }
    std::array<int, 3> next{};
    for (int step = 0; step < 400; ++step) {
      int count = -1;
      const int peer = messages
                           .wait(messages.receive(p2p::kAnyRank, 7,
                                                  std::as_writable_bytes(std::span(&count, 1))))
                           .peer;
      CHECK(count == next.at(static_cast<std::size_t>(peer))++);
    }
  });
}

TEST(a_withdrawn_receive_takes_no_message_and_a_short_one_fails_on_both_ends) {
  with_messages(2, [](Rank& rank, Messages& messages) {
    std::vector<std::byte> data = message(0, 4);
    if (rank.number == 1) {
      const Engine::RequestId withdrawn = messages.receive(0, 1, data);
      messages.engine().withdraw(withdrawn, Error(ErrorKind::peer_timeout, "planted"));
      CHECK(messages.failure_of(withdrawn) == ErrorKind::peer_timeout);
    }
    rank.barrier();
    for (const std::size_t room : {data.size() - 1, data.size()}) {
      const auto failure = messages.failure_of(
          rank.number == 0 ? messages.send(1, 1, data)
                           : messages.receive(0, 1, std::span(data).first(room)));
      CHECK(failure == (room < data.size() ? std::optional(ErrorKind::asymmetry) : std::nullopt));
    }
  });
}

/// Two engines that one thread moves by turns, so that a test can stop between any two steps.
class Stepped {
 public:
  Stepped() {
    for (Rank& rank : world_.ranks) {
      engines.emplace_back(
          std::make_unique<p2p::SharedFabric>(local_ranks_of(rank), file_, rank.heap));
    }
  }

  /// Moves one rank's messages as far as they go without the other, and returns any completion.
  std::optional<Engine::Completion> step(std::size_t rank) {
    for (int again = 0; again < 3; ++again) {
      Caller at_once(Seconds::zero());
      std::ignore = engines[rank].wait(request, at_once);
    }
    return engines[rank].take_completion();
  }

  void announce(Bytes data) { engines[0].send(++request, 1, 0, data); }

  /// Says whether the receiver got the message without any help from the sender.
  bool transfer(Bytes data, std::span<std::byte> room) {
    announce(data);
    engines[1].receive(request, 0, 0, room);
    std::array<std::optional<Engine::Completion>, 2> done{std::nullopt, step(1)};
    const bool pulled = done[1].has_value();
    for (std::size_t rank = 0; !done[0] || !done[1]; rank = 1 - rank) {
      if (!done.at(rank)) done.at(rank) = step(rank);
    }
    CHECK(!done[0]->error && !done[1]->error && std::ranges::equal(data, room));
    return pulled;
  }

 private:
  World world_{2};
  host::SharedFile file_ = p2p::SharedFabric::create_file(2);

 public:
  std::deque<Engine> engines;
  Engine::RequestId request = 0;
};

TEST(long_messages_arrive_whole_in_every_way) {
  Stepped pair;
  int pulled = 0;
  for (int call = 0; call < 50; ++call) {
    const std::vector data = message(5 * call, 4);
    std::vector<std::byte> room(data.size());
    pulled += pair.transfer(data, room) ? 1 : 0;
  }
  CHECK(pulled > 0 && pulled < 50);
}

TEST(a_message_is_not_pulled_once_its_sender_has_given_it_up) {
  for (const bool begun : {false, true}) {
    Stepped pair;
    const std::vector data = message(0, 4);
    std::vector<std::byte> room(data.size());
    // A trial lasts at least two calls, so the message after the first pulled one is offered too.
    for (int call = 0; !pair.transfer(data, room); ++call) CHECK(call < 50);
    pair.announce(data);
    if (begun) pair.engines[1].receive(pair.request, 0, 0, room);  // This pulls the first part.
    pair.engines[0].leave_silently(Error(ErrorKind::usage, "planted"));
    if (!begun) pair.engines[1].receive(pair.request, 0, 0, room);
    CHECK(!pair.step(1));
  }
}

TEST(a_rank_that_leaves_in_the_middle_of_traffic_ends_every_request) {
  for (int delay = 0; delay < 3000; delay += 300) {
    with_messages(2, [delay](Rank& rank, Messages& messages) {
      std::vector<std::byte> out = message(0, 4);
      std::vector<std::vector<std::byte>> in(8, out);
      std::vector<Engine::RequestId> requests;
      for (auto& room : in) {
        requests.push_back(messages.send(1 - rank.number, 0, out));
        requests.push_back(messages.receive(1 - rank.number, 0, room));
      }
      const Engine::RequestId unanswered = messages.receive(1 - rank.number, 1, {});
      if (rank.number == 1) {
        std::this_thread::sleep_for(std::chrono::microseconds(delay));
        messages.engine().leave(Error(ErrorKind::peer_lost, "planted"));
      }
      for (const Engine::RequestId request : requests) {
        CHECK(messages.failure_of(request).value_or(ErrorKind::peer_lost) == ErrorKind::peer_lost);
      }
      CHECK(messages.failure_of(unanswered) == ErrorKind::peer_lost);
    });
  }
}

}  // namespace
}  // namespace symmem::test
