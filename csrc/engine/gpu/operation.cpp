#include "engine/gpu/operation.hpp"

#include "collectives/cuda/call.hpp"
#include "engine/arguments.hpp"
#include "nvshmem/call_info.hpp"

namespace symmem::engine::gpu {
namespace {

using collectives::cuda::Agreement;
using collectives::cuda::Kind;
using collectives::cuda::StreamCall;
using nvshmem::Route;

constexpr std::string_view kFirstCall = "a group's first collective on CUDA";

Kind kind_of(Operation::Kind kind) {
  using enum capi::Kind;
  switch (kind) {
    case barrier:
      return Kind::barrier;
    case all_reduce:
      return Kind::all_reduce;
    case broadcast:
      return Kind::broadcast;
    case all_gather:
    case all_gather_list:
      return Kind::all_gather;
    case reduce_scatter:
      return Kind::reduce_scatter;
    case all_to_all:
      return Kind::all_to_all;
    case all_to_all_v:
      return Kind::all_to_all_v;
    default:
      throw Error(ErrorKind::usage, "symmem has no kernel for this form of ", name_of(kind));
  }
}

bool maps_all(const StreamContext& context) {
  const std::vector<nvshmem::Workspace*>& workspaces = context.session.workspaces();
  return std::ranges::all_of(context.group->world_ranks(), [&](int pe) {
    return pe < std::ssize(workspaces) && workspaces[static_cast<std::size_t>(pe)] != nullptr;
  });
}

const Route& connect_within(Collective& collective, const StreamContext& context) {
  nvshmem::Session& session = context.session;
  if (const Route* known = session.lanes().route_of(*context.group)) return *known;
  collective.attempt(context.check_world);
  return session.lanes().connect(collective, context.group, maps_all(context));
}

/// The output's and the input's offsets from the workspace. Counterparts have equal offsets.
using HeapOffsets = std::array<std::uint64_t, 2>;
constexpr HeapOffsets kStaged{1, 1};

/// Takes one operation from its checks to its place on the stream.
class StreamExecution {
 public:
  StreamExecution(const Operation& operation, const StreamContext& context)
      : operation_(operation),
        spec_(operation.spec()),
        context_(context),
        session_(context.session),
        group_(*context.group),
        ranks_(group_.world_ranks().size()),
        kind_(kind_of(operation.kind)),
        arguments_(operation, group_),
        signature_(arguments_.signature()) {}
  StreamExecution(const StreamExecution&) = delete;
  StreamExecution& operator=(const StreamExecution&) = delete;
  ~StreamExecution() {
    if (copy_) session_.device().free(copy_, context_.stream);
  }

  /// Compares the calls in a round on the host first, so that all ranks raise or none does.
  void with_round() {
    const std::string mode = cat(signature_.mode, signature_.mode.empty() ? "" : " ", "on CUDA");
    Signature shown = signature_;
    shown.mode = mode;
    Collective collective(group_, shown, context_.caller);
    const HeapOffsets own = collective.attempt([&] {
      prepare(session_.lanes().route_of(group_));
      return places();
    });
    const bool alike = std::ranges::all_of(collective.round(bytes_of(own)), [&](Bytes theirs) {
      return peek<HeapOffsets>(theirs) == own;
    });
    if (input_.nbytes == 0 && kind_ != Kind::barrier && kind_ != Kind::all_to_all_v) return;
    const Route& route = connect_within(collective, context_);
    if (!route.mapped) make_team(collective);
    queue(route, alike && own != kStaged ? Agreement::places : Agreement::calls);
  }

  /// Leaves the comparison to the kernel. If only some ranks raise, the group's devices stop.
  void without_round() {
    if (group_.inherited() || group_.closed())
      throw Error(ErrorKind::invalid_argument, "the group has been destroyed");
    group_.check_not_poisoned();
    const Route& route = connect(context_);
    if (!route.mapped && !session_.teams().find(group_, false)) {
      Collective collective(group_, {.name = kFirstCall}, context_.caller);
      make_team(collective);
    }
    try {
      prepare(&route);
    } catch (const Error&) {
      refuse(route);
      throw;
    }
    queue(route, Agreement::none);
  }

 private:
  /// Does all that can fail on one rank alone. `route` is null before the group's first call.
  void prepare(const Route* route) {
    if (const std::optional<Error>& problem = arguments_.problem()) throw Error(*problem);
    const nvshmem::Device::Scope scope(session_.device());
    session_.check_usable();
    capture_ = session_.device().capture_on(context_.stream);
    if (kind_ == Kind::barrier) return;
    const Tensor& input = operation_.sources().front();
    input_ = input.operand();
    output_ = operation_.outputs.front().operand();
    if (spec_.outputs == capi::Form::list)
      signature_ = {.name = spec_.name, .nbytes = input_.nbytes, .dtype = input.type()->name};
    const bool networked = route ? !route->mapped : !maps_all(context_);
    if (capture_) {
      if (networked) check_warm();
      std::vector<const Lease*> leases{&input.lease()};
      if (!spec_.in_place()) {
        for (const Tensor& out : operation_.outputs) leases.push_back(&out.lease());
      }
      if (operation_.splits) leases.push_back(&operation_.splits->lease());
      session_.pin(capture_, leases, context_.site);
    }
    if (networked && kind_ == Kind::all_to_all_v)
      session_.modules().prepare(nvshmem::LinkedKernel::transfer, context_.stream, context_.caller);
    if (!overwrites_input()) return;
    copy_ = session_.device().allocate(input_.nbytes, context_.stream);
    session_.device().copy(copy_, input_.data, input_.nbytes, context_.stream);
    input_ = {copy_, input_.nbytes};
  }

  /// Unlike the CPU's algorithm, the kernel can also do an all_to_all in place.
  [[nodiscard]] bool overwrites_input() const {
    return operation_.overwrites(0, group_) &&
           (kind_ != Kind::all_to_all || output_.data != input_.data);
  }

  [[nodiscard]] collectives::cuda::RowOperands row_operands() const {
    const Tensor& input = operation_.inputs.front();
    return {{input_.data, input.rows(), input_.lease != nullptr},
            {output_.data, operation_.outputs.front().rows(), output_.lease != nullptr},
            input.row_bytes(),
            reinterpret_cast<const std::int64_t*>(operation_.splits->operand().data),
            operation_.received};
  }

  [[nodiscard]] std::size_t piece() const noexcept {
    return spec_.inputs == capi::Form::pieces ? input_.nbytes / ranks_ : input_.nbytes;
  }

  /// Where the operands are, if one of NVSHMEM's collectives could take them as they are.
  [[nodiscard]] HeapOffsets places() const {
    constexpr std::size_t kLargest = std::size_t{1} << 30U;  // NVSHMEM keeps offsets in an int.
    const std::uint64_t workspace = nvshmem::address_of(&session_.workspace());
    const HeapOffsets offsets{nvshmem::address_of(output_.data) - workspace,
                              nvshmem::address_of(input_.data) - workspace};
    const bool only_moves =
        kind_ == Kind::broadcast ||
        ((kind_ == Kind::all_gather || kind_ == Kind::all_to_all) && !output_.overlaps(input_));
    const bool fit = output_.lease && input_.lease && output_.nbytes <= kLargest &&
                     (offsets[0] | offsets[1] | piece()) % 16 == 0;
    return only_moves && fit ? offsets : kStaged;
  }

  void make_team(Collective& collective) const {
    if (session_.teams().find(group_, false)) return;
    collective.attempt([&] {
      session_.check_usable();
      if (session_.device().capture_on(context_.stream)) check_warm();
    });
    session_.teams().create(collective);
  }

  [[nodiscard]] nvshmem::Team team() const {
    const auto outcome =
        session_.teams().find(group_, false).value_or(nvshmem::Teams::TeamResult{});
    if (outcome.team) return *outcome.team;
    throw Error(ErrorKind::backend_unavailable, signature_.name,
                " needs an NVSHMEM team to reach this group's network peers, and ",
                outcome.obstacle);
  }

  void check_warm() const {
    if (session_.teams().find(group_, false) &&
        session_.teams().is_warm(team(), signature_.name, input_.nbytes))
      return;
    throw Error(ErrorKind::usage, signature_.name, " must run once in this group, with at least ",
                input_.nbytes, " bytes, before it is captured in a CUDA graph");
  }

  [[nodiscard]] StreamCall call_for(const Signature& signature, const Route& route) const {
    return {.session = session_,
            .route = route,
            .stream = context_.stream,
            .site = context_.site,
            .timeout = context_.caller.timeout(),
            .info = nvshmem::call_info_of(signature)};
  }

  /// Queues a call that matches no peer's. Its own errors are dropped, so as not to hide the cause.
  void refuse(const Route& route) const {
    try {
      if (ranks_ == 1 || group_.poisoned() || session_.device().capture_on(context_.stream)) return;
      if (!route.mapped) session_.check_usable();
      static constexpr Signature kNoCall{};
      submit(call_for(kNoCall, route), Agreement::none);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  void queue(const Route& route, Agreement agreement) const {
    context_.caller.will_block();  // A launch waits while the stream's queue is full.
    if (ranks_ == 1 && kind_ != Kind::all_to_all_v) {
      return session_.turns().take({.lane = route.own_lane()}, context_.stream, capture_, [&] {
        session_.device().copy(output_.data, input_.data, input_.nbytes, context_.stream);
      });
    }
    StreamCall call = call_for(signature_, route);
    call.kind = kind_;
    call.root = static_cast<std::uint32_t>(operation_.root);
    call.piece = piece();
    call.input = input_.data;
    call.output = output_.data;
    if (spec_.reduces()) {
      call.scalar = arguments_.combiner().scalar();
      call.reduction = arguments_.combiner().arithmetic();
    }
    if (kind_ == Kind::all_to_all_v) call.rows = row_operands();
    // In place, an all_to_all would overwrite what its peers have yet to read.
    if (input_.lease && (kind_ != Kind::all_to_all || input_.data != output_.data))
      call.serial = static_cast<std::uint32_t>((*input_.lease)->serial % UINT32_MAX) + 1;
    std::vector<std::byte*> list;
    if (spec_.outputs == capi::Form::list) {
      for (const Tensor& out : operation_.outputs) list.push_back(out.operand().data);
      call.outputs = list;
    }
    submit(call, agreement);
    if (!route.mapped && !capture_)
      session_.teams().note_warm(team(), signature_.name, input_.nbytes);
  }

  void submit(const StreamCall& call, Agreement agreement) const {
    context_.caller.will_block();
    const nvshmem::Device::Scope scope(session_.device());
    const nvshmem::Turns::Resources parts{
        .lane = call.route.own_lane(),
        .staging = !call.route.mapped || !is_one_shot(call.kind, call.piece, call.ranks())};
    if (call.route.mapped)
      return session_.turns().take(parts, call.stream, capture_, [&] { launch_mapped(call); });
    const nvshmem::Team members = team();
    // Compiling runs Python code, which must not happen during a turn.
    if (call.kind == Kind::all_to_all_v)
      session_.modules().prepare(nvshmem::LinkedKernel::transfer, call.stream, context_.caller);
    session_.note_collective(capture_);
    session_.turns().take(parts, call.stream, capture_,
                          [&] { queue_across_network(call, members, agreement, context_.caller); });
  }

  const Operation& operation_;
  const capi::CollectiveSpec& spec_;
  const StreamContext& context_;
  nvshmem::Session& session_;
  Group& group_;
  const std::size_t ranks_;
  const Kind kind_;
  const CheckedArguments arguments_;
  Signature signature_;

  // Set by `prepare`.
  std::optional<nvshmem::Capture> capture_;
  Operand input_;
  Operand output_;
  std::byte* copy_ = nullptr;  // A copy of an input that the output would overwrite too soon.
};

}  // namespace

const Route& connect(const StreamContext& context) {
  if (const Route* known = context.session.lanes().route_of(*context.group)) return *known;
  Collective collective(*context.group, {.name = kFirstCall}, context.caller);
  return connect_within(collective, context);
}

void take_empty_turn(const StreamContext& context) {
  nvshmem::Session& session = context.session;
  session.check_faults();
  const Route& route = connect(context);
  context.caller.will_block();
  session.turns().take({.lane = route.own_lane()}, context.stream,
                       session.device().capture_on(context.stream), [] {});
}

void run(const Operation& operation, const StreamContext& context) {
  context.session.check_faults();  // Before any round, for which the peers may never come.
  StreamExecution execution(operation, context);
  context.early_checks ? execution.with_round() : execution.without_round();
}

}  // namespace symmem::engine::gpu
