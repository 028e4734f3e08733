#include <latch>

#include "world.hpp"

namespace symmem::test {
namespace {

/// Runs a step that fails on this rank, and returns what the call then throws.
std::string refuse_a_step(Rank& rank, Caller& caller) {
  try {
    Collective(*rank.group, {.name = "empty"}, caller)
        .refuse(Error(ErrorKind::peer_timeout, "the device is stalled"));
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(a_step_that_used_up_the_timeout_still_reports_its_own_error) {
  World world(2);
  std::latch timed_out(2);
  world.run([&](Rank& rank) {
    Caller caller(Seconds(2));
    while (caller.time_left() > Seconds::zero()) std::this_thread::sleep_for(Seconds(0.05));
    timed_out.arrive_and_wait();
    std::this_thread::sleep_for(Seconds(0.05 * rank.number));
    CHECK(refuse_a_step(rank, caller).starts_with("the device is stalled"));
    rank.barrier();
  });
}

TEST(an_error_that_no_peer_comes_to_hear_is_quoted) {
  World world(2);
  Caller caller(Seconds(0.01));
  const std::string message = refuse_a_step(world.ranks[0], caller);
  CHECK(message.find("rank 1 did not join") != std::string::npos);
  CHECK(message.find("the device is stalled") != std::string::npos);
}

}  // namespace
}  // namespace symmem::test
