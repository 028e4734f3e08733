#include "engine/arguments.hpp"

#include <numeric>

namespace symmem::engine {
namespace {

using capi::Flow;
using capi::Form;

template <class... Parts>
[[noreturn]] void invalid(const Parts&... parts) {
  throw Error(ErrorKind::invalid_argument, parts...);
}

template <class Number>
std::string list_text(std::span<const Number> numbers) {
  std::string text = "[";
  for (const Number number : numbers) text += cat(text.size() == 1 ? "" : ", ", number);
  return text + "]";
}

}  // namespace

CheckedArguments::CheckedArguments(const Operation& operation, Group& group, Caller& caller)
    : CheckedArguments(operation, group) {
  if (problem_) Collective(group, signature_, caller).refuse(*problem_);
}

CheckedArguments::CheckedArguments(const Operation& operation, const Group& group)
    : operation_(operation),
      spec_(operation.spec()),
      rank_(static_cast<std::size_t>(group.rank())),
      ranks_(static_cast<std::size_t>(group.size())),
      signature_{.name = spec_.name} {
  describe();
  try {
    check();
  } catch (const Error& error) {
    problem_ = error;
  }
}

/// Whether every rank has a list on one side and one tensor on the other.
bool CheckedArguments::has_one_list() const noexcept {
  return !spec_.rooted() && (spec_.outputs == Form::list) != (spec_.inputs == Form::list);
}

/// Composes the signature. It must cope with any arguments, since a refusal has a signature too.
void CheckedArguments::describe() {
  // The side that every rank has as one tensor, where there is one.
  const bool by_output = spec_.inputs == Form::none || spec_.inputs == Form::list;
  const std::span<const Tensor> own = by_output ? operation_.outputs : operation_.inputs;
  if (!own.empty()) type_ = own.front().type();
  if (!operation_.label.empty()) signature_.name = operation_.label;
  if (!type_ || !operation_.label.empty()) return;

  signature_.dtype = type_->name;
  if (spec_.reduces())
    signature_.mode = operation_.factor ? "premul_sum" : name_of(operation_.reduction);
  if (spec_.rooted())
    signature_.root = static_cast<int>(std::clamp<std::int64_t>(operation_.root, -1, INT32_MAX));
  const bool sizes_vary_by_rank =
      spec_.inputs == Form::rows || (spec_.inputs == Form::list && !spec_.rooted());
  if (has_one_list()) {
    describe_list(by_output ? operation_.inputs : operation_.outputs);
  } else if (spec_.inputs == Form::counted) {
    signature_.nbytes = own.front().row_bytes();
    signature_.mode = Signature::kRows;
  } else if (!sizes_vary_by_rank) {
    signature_.nbytes = own.front().nbytes();
  }
}

/// The list's sizes may differ from each other, but not from rank to rank.
void CheckedArguments::describe_list(std::span<const Tensor> list) {
  std::vector<std::size_t> sizes;
  for (const Tensor& tensor : list) sizes.push_back(tensor.nbytes());
  const bool equal =
      !sizes.empty() && std::ranges::count(sizes, sizes.front()) == std::ssize(sizes);
  name_ = std::string(signature_.name) + "(";
  name_ += equal ? std::to_string(sizes.size()) + " x " + std::to_string(sizes.front())
                 : list_text<std::size_t>(sizes);
  name_.append(" bytes, ").append(signature_.dtype);
  if (!signature_.mode.empty()) name_.append(", ").append(signature_.mode);
  name_ += ')';
  signature_ = {.name = name_};
}

void CheckedArguments::check() {
  if (operation_.problem) throw Error(*operation_.problem);
  if (spec_.rooted() &&
      (operation_.root < 0 || operation_.root >= static_cast<std::int64_t>(ranks_))) {
    invalid("root is ", operation_.root, ", but the group has ranks 0 to ", ranks_ - 1);
  }
  check_counts();
  const bool written = spec_.writes(static_cast<std::int64_t>(rank_), operation_.root);
  for (const Tensor& out : operation_.outputs) {
    if (out.type() != type_) invalid("out is ", out.type()->name, ", but tensor is ", type_->name);
    if (written) out.check_writable();
  }
  for (const Tensor& input : operation_.inputs) {
    if (input.type() != type_)
      invalid("out is ", type_->name, ", but tensor is ", input.type()->name);
  }
  check_sizes();
  if (!spec_.reduces()) return;
  using enum ElementType::Kind;
  if (operation_.factor && type_->kind != floating && type_->kind != bfloat) {
    invalid("op \"premul_sum\" cannot reduce ", type_->name);
  }
  // The number of ranks must fit the dtype, in which an integer average is divided.
  if (operation_.reduction == collectives::Reduction::avg && type_->itemsize <= 2 &&
      (type_->kind == signed_integer || type_->kind == unsigned_integer) &&
      ranks_ >= std::size_t{1} << ((8 * type_->itemsize) - 1)) {
    invalid("op \"avg\" cannot reduce ", type_->name, " over ", ranks_, " ranks");
  }
  combiner_.emplace(*type_, operation_.reduction);
}

void CheckedArguments::check_counts() const {
  const bool at_root = operation_.root == static_cast<std::int64_t>(rank_);
  // If the collective's flow is `only_at_root`, no rank but the root has this side.
  const auto check_side = [&](std::string_view side, Form form, Flow only_at_root,
                              std::size_t given) {
    if (spec_.flow == only_at_root && !at_root && !spec_.in_place()) form = Form::none;
    if (form == Form::list) {
      if (given != ranks_)
        invalid("the ", side, " list has ", given, " tensors, but the group has ", ranks_,
                " ranks");
    } else if (given != (form == Form::none ? 0 : 1)) {
      invalid("this rank's call takes ", form == Form::none ? "no " : "one ", side, ", not ",
              given);
    }
  };
  check_side("output", spec_.outputs, Flow::to_root, operation_.outputs.size());
  check_side("input", spec_.inputs, Flow::from_root, operation_.inputs.size());
}

void CheckedArguments::check_sizes() const {
  const auto outputs = operation_.outputs;
  const auto inputs = operation_.inputs;
  const auto check_whole = [this](std::string_view side, const Tensor& whole, const Tensor& piece) {
    if (whole.nbytes() == piece.nbytes() * ranks_) return;
    invalid(side, " has ", whole.elements(), " elements, but ", ranks_, " ranks with ",
            piece.elements(), " each make ", piece.elements() * ranks_);
  };
  const auto check_own = [](const Tensor& own, const Tensor& listed) {
    if (own.nbytes() == listed.nbytes()) return;
    invalid("the tensor has ", own.elements(), " elements, but its place in the list has ",
            listed.elements());
  };
  if (outputs.empty() || inputs.empty()) return;
  if (spec_.outputs == Form::pieces && spec_.inputs == Form::pieces) {
    if (outputs[0].nbytes() == inputs[0].nbytes() && inputs[0].elements() % ranks_ == 0) return;
    invalid("out and tensor have ", outputs[0].elements(), " and ", inputs[0].elements(),
            " elements; they need the same number, a multiple of the ", ranks_, " ranks");
  }
  if (spec_.outputs == Form::pieces) check_whole("out", outputs[0], inputs[0]);
  if (spec_.inputs == Form::pieces) check_whole("tensor", inputs[0], outputs[0]);
  if (has_one_list() && spec_.outputs == Form::list) check_own(inputs[0], outputs[rank_]);
  if (has_one_list() && spec_.inputs == Form::list) check_own(outputs[0], inputs[rank_]);
  if (spec_.inputs == Form::rows) check_splits("input", inputs[0], operation_.input_splits);
  if (spec_.outputs == Form::rows) check_splits("output", outputs[0], operation_.output_splits);
  if (spec_.inputs == Form::counted) check_rows();
}

void CheckedArguments::check_rows() const {
  const Tensor& out = operation_.outputs[0];
  const Tensor& input = operation_.inputs[0];
  const Tensor& splits = *operation_.splits;
  if (out.rows() < 0 || input.rows() < 0)
    invalid(out.rows() < 0 ? "out" : "tensor", " has no dimension to split");
  if (out.row_bytes() != input.row_bytes()) {
    invalid("a row of out has ", out.row_bytes() / type_->itemsize,
            " elements, but a row of tensor has ", input.row_bytes() / type_->itemsize);
  }
  if (splits.type()->name != "int64") invalid("splits must be int64, not ", splits.type()->name);
  if (splits.elements() != ranks_)
    invalid("splits has ", splits.elements(), " elements, but the group has ", ranks_, " ranks");
}

void CheckedArguments::check_splits(std::string_view side, const Tensor& tensor,
                                    std::span<const std::int64_t> splits) const {
  const std::int64_t rows = tensor.rows();
  if (rows < 0) invalid("the ", side, " has no dimension to split");
  if (splits.empty()) {
    if (static_cast<std::size_t>(rows) % ranks_ != 0)
      invalid(ranks_, " ranks cannot share the ", side, "'s ", rows, " rows");
    return;
  }
  const auto in_range = [rows](std::int64_t split) { return split >= 0 && split <= rows; };
  if (splits.size() != ranks_ || !std::ranges::all_of(splits, in_range) ||
      std::reduce(splits.begin(), splits.end()) != rows) {
    invalid(side, "_split_sizes is ", list_text(splits), "; expected ", ranks_,
            " sizes that add up to ", rows);
  }
}

}  // namespace symmem::engine
