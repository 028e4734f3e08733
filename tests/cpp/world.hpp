// Ranks as threads, each with an endpoint and a heap of its own, so that one sanitizer sees them
// all. The Python suite runs the same code on real processes.
#pragma once

#include <future>
#include <numeric>

#include "check.hpp"
#include "core/heap.hpp"
#include "host/backend.hpp"
#include "host/exchange.hpp"

namespace symmem::test {

struct Rank {
  int number = 0;
  std::shared_ptr<host::Endpoint> endpoint = std::make_shared<host::Endpoint>();
  Heap heap{"cpu"};
  std::shared_ptr<Group> group;
  Caller caller{Seconds(60)};

  Lease allocate(std::size_t nbytes, PoolId pool = 0) {
    AllocationRequest request{.nbytes = nbytes, .pad_size = 1024, .pool = pool};
    return heap.options()->collective ? heap.allocate(std::move(request), group, caller)
                                      : heap.allocate(std::move(request), caller);
  }

  const Rendezvous& rendezvous(const Lease& lease) {
    return *heap.rendezvous(lease, group, caller);
  }
  void barrier() { Collective(*group, {.name = "barrier"}, caller).round(); }
};

class World {
 public:
  using MakeBackend = std::function<std::shared_ptr<Backend>(Rank&)>;

  static std::shared_ptr<Backend> host_backend(Rank& rank) {
    return std::make_shared<host::HostBackend>(rank.endpoint, std::size_t{1} << 32U);
  }

  explicit World(std::size_t size, bool collective = false, const MakeBackend& make = host_backend)
      : ranks(size) {
    const host::SharedFile shared = host::SharedMemoryExchange::create_file(size);
    std::vector<int> numbers(size);
    std::iota(numbers.begin(), numbers.end(), 0);
    for (int number = 0; Rank& rank : ranks) {
      std::vector<std::shared_ptr<host::Peer>> peers;
      for (const Rank& other : ranks) {
        const host::Endpoint& endpoint = *other.endpoint;
        peers.push_back(&other == &rank ? nullptr
                                        : rank.endpoint->attach(endpoint.id(),
                                                                endpoint.holder_table().file().fd(),
                                                                endpoint.liveness_pipe()));
      }
      rank.number = number++;
      rank.group = std::make_shared<Group>(
          rank.number, numbers,
          std::make_shared<host::SharedMemoryExchange>(rank.endpoint, peers, shared));
      rank.heap.open(make(rank), {.collective = collective});
    }
  }

  void run(const std::function<void(Rank&)>& body) {
    std::vector<std::future<void>> running;
    for (Rank& rank : ranks) {
      running.push_back(std::async(std::launch::async, [&] {
        try {
          body(rank);
        } catch (...) {
          rank.group->close();  // So that the others do not wait for it.
          throw;
        }
      }));
    }
    for (auto& each : running) each.wait();
    for (auto& each : running) each.get();
  }

  std::vector<Rank> ranks;
};

}  // namespace symmem::test
