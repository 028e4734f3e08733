#include "collectives/context.hpp"

#include <algorithm>

namespace symmem::collectives {
namespace {

host::SharedMemoryExchange& shared_memory_of(Collective& collective) {
  if (auto* shared = dynamic_cast<host::SharedMemoryExchange*>(&collective.exchange()))
    return *shared;
  throw Error(ErrorKind::backend_unavailable,
              "collectives over CPU memory need all ranks of the group on one host, but these are "
              "on different hosts; torch.distributed's \"symmem\" backend can span hosts");
}

/// Equal on ranks that run the same program and pass the same tensor.
std::uint32_t birth_of(const Lease& lease) {
  return static_cast<std::uint32_t>(std::hash<std::string_view>{}(lease->origin.site) + lease->id);
}

}  // namespace

CollectiveContext::CollectiveContext(const std::shared_ptr<Group>& group,
                                     const Signature& signature, Caller& caller)
    : group_(group),
      collective_(*group, signature, caller),
      exchange_(shared_memory_of(collective_)),
      rank_(static_cast<std::size_t>(group->rank())),
      size_(static_cast<std::size_t>(group->size())) {
  // Below this, copying takes less time than handing the GIL over and back can.
  constexpr std::size_t kBriefBytes = std::size_t{64} << 10U;
  if (signature.nbytes.value_or(kBriefBytes + 1) > kBriefBytes) caller.will_block();
}

bool CollectiveContext::round(std::size_t nbytes, const Offer& offer) {
  records_ = collective_.round(bytes_of(offer), {next_record(), nbytes});
  return std::ranges::all_of(records_, [](Bytes record) { return peek<Offer>(record).role == 0; });
}

bool CollectiveContext::go_direct(const Operand& operand, std::uint8_t role,
                                  Addresses<std::byte>& operands) {
  const Lease& lease = operand.lease;
  if (!lease) return false;
  const Rendezvous* joined = lease.heap().find_rendezvous(lease, *group_);
  const Offer own{.role = role,
                  .birth = joined ? 0 : birth_of(lease),
                  .rendezvous = joined ? joined->serial : 0,
                  .offset = static_cast<std::uint64_t>(operand.data - lease.data()),
                  .terms = lease->terms()};
  round(0, own);

  std::array<std::size_t, host::HolderTable::kSlots> offsets;  // NOLINT(*-member-init)
  bool twins = true;
  for (std::size_t rank = 0; rank < size_; ++rank) {
    const auto theirs = peek<Offer>(records_[rank]);
    if (theirs.role != own.role || theirs.rendezvous != own.rendezvous ||
        theirs.terms != own.terms) {
      return false;
    }
    offsets[rank] = theirs.offset;
    twins = twins && theirs.birth == own.birth;
  }
  // A broadcast from one tensor into another must not make those each other's counterparts.
  if (!joined) joined = &lease.heap().rendezvous(lease, group_, collective_, !twins);
  for (std::size_t rank = 0; rank < size_; ++rank) {
    operands[rank] = joined->mapping->buffers[rank] + offsets[rank];
  }
  return true;
}

}  // namespace symmem::collectives
