// The reductions across hosts. Each element of a large one is combined once, in an order that
// depends only on how the ranks lie on hosts. So all ranks get the same bits, in every run.
#include "engine/hosts/call.hpp"
#include "engine/hosts/several_hosts.hpp"

namespace symmem::engine {
namespace {

/// Reduces every rank's record, from `at`, into `out`.
void reduce_records(const Operand& out, Records records, std::size_t at, const Combiner& combiner) {
  std::vector<const std::byte*> inputs;
  for (const Bytes record : records) inputs.push_back(record.data() + at);
  collectives::reduce_into(out, inputs, combiner.reducer);
}

/// Each host owns a range of the input, and reduces one slice of it in each step. For that, every
/// other host sends it the accumulators over its own ranks; or, if it has one rank, that rank's
/// elements, which may be narrower.
class HostwiseReduction {
 public:
  struct Slice {
    std::size_t at;
    std::size_t nbytes;
  };

  /// Host h owns the bytes from `starts[h]` to `starts[h + 1]`.
  HostwiseReduction(CrossHostCall& call, const Concatenated& input, std::vector<std::size_t> starts,
                    const Combiner& combiner)
      : call_(call),
        input_(input),
        starts_(std::move(starts)),
        reducer_(combiner.partial_reducer()),
        longest_(longest_range(starts_)),
        width_(std::min(round_up(longest_, 64), widest_slice(call.hosts))),
        per_host_(2 * width_ * reducer_.widening),
        buffers_(call.reserve(call.hosts * per_host_)) {}

  /// Runs the round, and then calls `step()` for each step.
  template <class Step>
  void run(const Step& step) {
    call_.after_round([&] {
      for (; done_ < longest_; done_ += width_) step();
    });
  }

  /// The part of the input that `host` reduces in this step.
  [[nodiscard]] Slice slice(std::size_t host) const noexcept {
    const std::size_t at = std::min(starts_[host] + done_, starts_[host + 1]);
    return {at, std::min(width_, starts_[host + 1] - at)};
  }

  /// A buffer for the result of that slice, in the place of what this host added to it.
  [[nodiscard]] std::byte* spare(std::size_t host) const noexcept { return outgoing(host); }

  /// All ranks call this in each step. A leader gets the result of its host's slice in `out`.
  void reduce(std::byte* out) const {
    std::vector<CrossHostCall::Send> sends;
    std::vector<CrossHostCall::Receive> receives;
    std::vector<const std::byte*> partials;
    std::vector<const std::byte*> inputs;
    const std::size_t nbytes = slice(call_.host).nbytes;
    for (std::size_t host = 0; host < call_.hosts; ++host) {
      const Bytes ours = contribution_to(host);
      const bool widened = call_.ranks_on(host) > 1;
      const std::span theirs(incoming(host), nbytes * (widened ? reducer_.widening : 1));
      (widened ? partials : inputs).push_back(host == call_.host ? ours.data() : theirs.data());
      if (host == call_.host) continue;
      if (!ours.empty()) sends.push_back({call_.exchange.leader(host), ours});
      if (!theirs.empty()) receives.push_back({call_.exchange.leader(host), theirs});
    }
    if (!call_.is_leader()) return;
    call_.transfer(sends, receives);
    reducer_.run({partials, inputs, nbytes, call_.ranks, out});
  }

 private:
  static std::size_t longest_range(std::span<const std::size_t> starts) {
    std::size_t longest = 0;
    for (std::size_t host = 0; host + 1 < starts.size(); ++host)
      longest = std::max(longest, starts[host + 1] - starts[host]);
    return longest;
  }

  /// Each step costs hops, and wider slices cost memory.
  static std::size_t widest_slice(std::size_t hosts) {
    return round_up((std::size_t{16} << 20U) / std::max<std::size_t>(hosts, 8), 64);
  }

  [[nodiscard]] std::byte* outgoing(std::size_t host) const noexcept {
    return buffers_ + (host * per_host_);
  }
  [[nodiscard]] std::byte* incoming(std::size_t host) const noexcept {
    return outgoing(host) + (width_ * reducer_.widening);
  }

  /// Returns, on the leader, what this host adds to the slice of `owner`.
  [[nodiscard]] Bytes contribution_to(std::size_t owner) const {
    const auto [at, nbytes] = slice(owner);
    if (call_.ranks_on(call_.host) == 1) return input_.read(at, nbytes, outgoing(owner));
    std::vector<const std::byte*> inputs;
    for (std::size_t done = 0; done < nbytes; done += CrossHostCall::kStripBytes) {
      const std::size_t length = std::min(CrossHostCall::kStripBytes, nbytes - done);
      const Bytes own = input_.read(at + done, length, call_.strip);
      const Records here =
          call_.exchange.gather_here(call_.is_leader() ? Bytes() : own,
                                     call_.exchange.leader(call_.host), call_.collective.caller());
      if (!call_.is_leader()) continue;
      inputs.assign(1, own.data());
      for (const Bytes theirs : here.subspan(1)) inputs.push_back(theirs.data());
      reducer_.run({{}, inputs, length, 0, outgoing(owner) + (done * reducer_.widening)});
    }
    return {outgoing(owner), nbytes * reducer_.widening};
  }

  CrossHostCall& call_;
  const Concatenated& input_;
  const std::vector<std::size_t> starts_;
  const collectives::PartialReducer reducer_;
  const std::size_t longest_;
  const std::size_t width_;
  const std::size_t per_host_;
  std::byte* const buffers_;  // For each host, its outgoing and then its incoming.
  std::size_t done_ = 0;
};

/// One step of an all_reduce, or of a reduce if there is a `root`.
void reduce_and_share(const CrossHostCall& call, const HostwiseReduction& reduction,
                      const Operand& tensor, std::optional<int> root) {
  const bool collects = root ? *root == static_cast<int>(call.rank) : call.is_leader();
  const auto part = [&](std::size_t host) {
    return tensor.slice(reduction.slice(host).at, reduction.slice(host).nbytes);
  };
  const auto room = [&](std::size_t host) {
    return std::span(collects && tensor.plain() ? part(host).data : reduction.spare(host),
                     part(host).nbytes);
  };
  const std::span own = room(call.host);
  reduction.reduce(own.data());

  std::vector<CrossHostCall::Send> sends;
  std::vector<CrossHostCall::Receive> receives;
  const bool sending = call.is_leader() && !own.empty();
  if (root && sending && !collects) sends.push_back({*root, own});
  for (std::size_t host = 0; host < call.hosts; ++host) {
    if (call.leader(host) == call.rank) continue;
    if (!root && sending) sends.push_back({call.exchange.leader(host), own});
    if (collects && !room(host).empty())
      receives.push_back({call.exchange.leader(host), room(host)});
  }
  call.transfer(sends, receives);
  for (std::size_t host = 0; host < call.hosts; ++host) {
    if (!root)
      call.spread(call.leader(call.host), {room(host).data(), room(host).size()}, part(host));
    if (collects) part(host).write(room(host).data());
  }
}

}  // namespace

void SeveralHosts::all_reduce(const Invocation& invocation, const Operand& tensor,
                              const Combiner& combiner) {
  CrossHostCall call(invocation, scratch_);
  const Concatenated input(tensor);
  const std::optional<int> root = invocation.signature.root;
  if (call.fits_round(tensor.nbytes, call.ranks)) {
    const Records records = call.gather(input);
    if (!root || root == invocation.group.rank()) reduce_records(tensor, records, 0, combiner);
    return;
  }
  std::vector<std::size_t> starts;
  for (std::size_t host = 0; host <= call.hosts; ++host)
    starts.push_back(collectives::Share(tensor.nbytes, host, call.hosts).at);
  HostwiseReduction reduction(call, input, std::move(starts), combiner);
  reduction.run([&] { reduce_and_share(call, reduction, tensor, root); });
}

void SeveralHosts::reduce_scatter(const Invocation& invocation, const Operand& out,
                                  const Pieces& inputs, const Combiner& combiner) {
  CrossHostCall call(invocation, scratch_);
  const Concatenated input(inputs, call.ranks);
  const std::size_t own = input.start(call.rank);
  if (call.fits_round(input.nbytes(), call.ranks))
    return reduce_records(out, call.gather(input), own, combiner);
  std::vector<std::size_t> starts;
  for (std::size_t host = 0; host <= call.hosts; ++host)
    starts.push_back(input.start(call.leader(host)));
  HostwiseReduction reduction(call, input, std::move(starts), combiner);
  reduction.run([&] {
    std::byte* result = reduction.spare(call.host);
    reduction.reduce(result);
    const auto [at, nbytes] = reduction.slice(call.host);
    const std::size_t from = std::clamp(own, at, at + nbytes);
    const Operand part = out.slice(std::max(from, own) - own, at + nbytes - from);
    call.spread(call.leader(call.host), {result, nbytes}, part, from - at);
    if (call.is_leader()) part.write(result + (from - at));
  });
}

}  // namespace symmem::engine
