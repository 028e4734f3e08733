// Checks the arguments of an Operation, and gives the signature that ranks compare.
#pragma once

#include "engine/operation.hpp"

namespace symmem::engine {

class CheckedArguments {
 public:
  /// If the arguments are wrong, this takes the rank's place in the collective, and all ranks
  /// throw.
  CheckedArguments(const Operation& operation, Group& group, Caller& caller);

  /// This form only records what is wrong, in `problem`. The caller must tell the other ranks.
  CheckedArguments(const Operation& operation, const Group& group);

  CheckedArguments(const CheckedArguments&) = delete;
  CheckedArguments& operator=(const CheckedArguments&) = delete;
  ~CheckedArguments() = default;

  [[nodiscard]] const Signature& signature() const noexcept { return signature_; }

  [[nodiscard]] const std::optional<Error>& problem() const noexcept { return problem_; }

  /// The operation must be one that reduces.
  // NOLINTNEXTLINE(*-optional-access)
  [[nodiscard]] const Combiner& combiner() const noexcept { return *combiner_; }

 private:
  void describe();
  void describe_list(std::span<const Tensor> list);
  void check();
  void check_counts() const;
  void check_sizes() const;
  void check_rows() const;
  void check_splits(std::string_view side, const Tensor& tensor,
                    std::span<const std::int64_t> splits) const;
  [[nodiscard]] bool has_one_list() const noexcept;

  const Operation& operation_;
  const capi::CollectiveSpec& spec_;
  const std::size_t rank_;
  const std::size_t ranks_;
  const ElementType* type_ = nullptr;
  Signature signature_;
  std::string name_;  // It backs the signature's name, if that had to be composed.
  std::optional<Combiner> combiner_;
  std::optional<Error> problem_;
};

}  // namespace symmem::engine
