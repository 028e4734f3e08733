// Ranks that are threads, joined by a double of Gloo.
#pragma once

#include "engine/hosts/exchange.hpp"
#include "engine/hosts/fabric.hpp"
#include "engine/hosts/several_hosts.hpp"
#include "gloo_double.hpp"
#include "p2p/shared_fabric.hpp"
#include "world.hpp"

namespace symmem::test {

/// Each rank's network, connected.
inline std::vector<std::shared_ptr<engine::Network>> connect_all(std::size_t ranks) {
  const auto wires = std::make_shared<GlooWires>();
  std::vector<std::shared_ptr<engine::Network>> all;
  for (int rank = 0; std::cmp_less(rank, ranks); ++rank) {
    all.push_back(engine::Network::open(gloo_double::kTable, new capi::Gloo{wires, rank}, rank,
                                        static_cast<int>(ranks)));
    CHECK(!all.back()->await_connections(Seconds(60)));
  }
  return all;
}

inline host::LocalRanks local_ranks_of(Rank& rank) {
  return *dynamic_cast<host::SharedMemoryExchange&>(*rank.group->exchange()).local_ranks();
}

/// Runs `body` over rings, and then over a network.
inline void with_each_fabric(std::size_t size,
                             const std::function<void(Rank&, std::unique_ptr<p2p::Fabric>)>& body) {
  const host::SharedFile file = p2p::SharedFabric::create_file(size);
  World(size).run([&](Rank& rank) {
    body(rank, std::make_unique<p2p::SharedFabric>(local_ranks_of(rank), file, rank.heap));
  });
  auto networks = connect_all(size);
  World(size).run([&](Rank& rank) {
    body(rank, std::make_unique<engine::NetworkFabric>(
                   std::move(networks[static_cast<std::size_t>(rank.number)])));
  });
}

/// Runs `body` in a group whose hosts have these numbers of ranks.
inline void on_hosts(const std::vector<std::size_t>& sizes,
                     const std::function<void(Group&, engine::Transport&)>& body) {
  std::vector<int> leaders;
  std::vector<int> numbers;
  for (const std::size_t size : sizes) {
    leaders.push_back(static_cast<int>(numbers.size()));
    numbers.resize(numbers.size() + size);
  }
  std::iota(numbers.begin(), numbers.end(), 0);
  auto networks = connect_all(numbers.size());
  std::vector<std::future<void>> hosts;
  for (std::size_t host = 0; host < sizes.size(); ++host) {
    hosts.push_back(std::async(std::launch::async, [&, host] {
      World(sizes[host]).run([&](Rank& here) {
        const int rank = leaders[host] + here.number;
        engine::SeveralHosts transport(networks[static_cast<std::size_t>(rank)]);
        Group group(rank, numbers,
                    std::make_shared<engine::NetworkExchange>(
                        leaders, here.group->exchange(),
                        std::move(networks[static_cast<std::size_t>(rank)])));
        body(group, transport);
        group.close();
      });
    }));
  }
  for (auto& each : hosts) each.wait();
  for (auto& each : hosts) each.get();
}

}  // namespace symmem::test
