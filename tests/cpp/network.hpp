// Ranks that are threads, joined by real TCP connections on loopback.
#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "net/exchange.hpp"
#include "p2p/shared_fabric.hpp"
#include "p2p/socket_fabric.hpp"
#include "world.hpp"

namespace symmem::test {

/// Each rank's connections to the others.
inline std::vector<net::Sockets> connect_all(std::size_t ranks) {
  const host::Descriptor listener(::socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  socklen_t length = sizeof address;
  auto* named = reinterpret_cast<sockaddr*>(&address);
  CHECK(::bind(listener.get(), named, length) == 0 && ::listen(listener.get(), 1) == 0 &&
        ::getsockname(listener.get(), named, &length) == 0);
  const auto adopt = [](int fd) {
    const int on = 1;
    CHECK(::setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
    return std::make_unique<net::Socket>(fd);
  };
  std::vector<net::Sockets> all(ranks);
  for (net::Sockets& own : all) own.resize(ranks);
  for (std::size_t caller = 0; caller < ranks; ++caller) {
    for (std::size_t called = 0; called < caller; ++called) {
      all[caller][called] = adopt(::socket(AF_INET, SOCK_STREAM, 0));
      CHECK(::connect(all[caller][called]->fd(), named, length) == 0);
      all[called][caller] = adopt(::accept(listener.get(), nullptr, nullptr));
    }
  }
  return all;
}

inline host::LocalRanks local_ranks_of(Rank& rank) {
  return *dynamic_cast<host::SharedMemoryExchange&>(*rank.group->exchange()).local_ranks();
}

/// Runs `body` over rings, and then over sockets.
inline void with_each_fabric(std::size_t size,
                             const std::function<void(Rank&, std::unique_ptr<p2p::Fabric>)>& body) {
  const host::SharedFile file = p2p::SharedFabric::create_file(size);
  World(size).run([&](Rank& rank) {
    body(rank, std::make_unique<p2p::SharedFabric>(local_ranks_of(rank), file, rank.heap));
  });
  std::vector<net::Sockets> sockets = connect_all(size);
  World(size).run([&](Rank& rank) {
    body(rank, std::make_unique<p2p::SocketFabric>(
                   std::move(sockets[static_cast<std::size_t>(rank.number)])));
  });
}

/// Runs `body` in a group whose hosts have these numbers of ranks.
inline void on_hosts(const std::vector<std::size_t>& sizes,
                     const std::function<void(Group&)>& body) {
  std::vector<int> leaders;
  std::vector<int> numbers;
  for (const std::size_t size : sizes) {
    leaders.push_back(static_cast<int>(numbers.size()));
    numbers.resize(numbers.size() + size);
  }
  std::iota(numbers.begin(), numbers.end(), 0);
  std::vector<net::Sockets> sockets = connect_all(numbers.size());
  std::vector<std::future<void>> hosts;
  for (std::size_t host = 0; host < sizes.size(); ++host) {
    hosts.push_back(std::async(std::launch::async, [&, host] {
      World(sizes[host]).run([&](Rank& here) {
        const int rank = leaders[host] + here.number;
        Group group(rank, numbers,
                    std::make_shared<net::NetworkExchange>(
                        leaders, here.group->exchange(),
                        std::move(sockets[static_cast<std::size_t>(rank)])));
        body(group);
        group.close();
      });
    }));
  }
  for (auto& each : hosts) each.wait();
  for (auto& each : hosts) each.get();
}

}  // namespace symmem::test
