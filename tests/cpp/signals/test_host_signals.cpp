#include "signals/host_signals.hpp"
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

}  // namespace
}  // namespace symmem::test
