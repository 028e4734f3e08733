#include "signals/host_signals.hpp"
#include "signals/host_words.hpp"
#include "world.hpp"

namespace symmem::test {
namespace {

TEST(threads_signal_on_channels_of_their_own) {
  World(2).run([](Rank& rank) {
    const Lease lease = rank.allocate(1);
    const Rendezvous& joined = rank.rendezvous(lease);
    const auto barriers = [&](int channel) {
      Caller caller(Seconds(60));
      for (int step = 0; step < 300; ++step)
        signals::HostSignals(lease, joined, channel, caller).barrier();
    };
    auto other = std::async(std::launch::async, barriers, 1);
    barriers(0);
    other.get();
    rank.barrier();
    const std::span pad(joined.mapping->pads[0], lease->pad_size);
    CHECK(std::ranges::all_of(pad, [](std::byte each) { return each == std::byte{0}; }));
  });
}

// Both threads use this rank's own addresses, so that ThreadSanitizer sees one memory.
TEST(a_valued_signal_carries_earlier_writes) {
  World(1).run([](Rank& rank) {
    using signals::Update;
    const Lease lease = rank.allocate(sizeof(std::uint64_t));
    rank.rendezvous(lease);
    const SymmetricAddress flag = lease.heap().place_of(lease.data(), nullptr);
    signals::update_on_host(flag, 8, 0, {Update::Kind::set, 0});
    std::uint64_t count = 0;
    const auto take_turns = [&](std::uint64_t first) {
      Caller caller(Seconds(60));
      for (std::uint64_t turn = first; turn < 600; turn += 2) {
        signals::wait_on_host(flag, {signals::Condition::Comparison::equal, false, turn}, caller);
        ++count;
        signals::update_on_host(flag, 8, 0, {Update::Kind::add, 1});
      }
    };
    auto other = std::async(std::launch::async, take_turns, 1);
    take_turns(0);
    other.get();
    CHECK(count == 600);
  });
}

}  // namespace
}  // namespace symmem::test
