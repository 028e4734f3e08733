#include "bindings/memory/groups.hpp"

#include <pybind11/stl.h>

#include "bindings/python/caller.hpp"
#include "bindings/python/errors.hpp"

namespace symmem::bindings {

GroupOwner::GroupOwner(std::shared_ptr<Group> owned, Heap* charged_heap,
                       std::size_t workspace) noexcept
    : group(std::move(owned)),
      charged_heap_(charged_heap),
      workspace_(static_cast<std::ptrdiff_t>(workspace)) {
  if (charged_heap_) charged_heap_->add_overhead(workspace_);
}

void GroupOwner::close() noexcept {
  group->close();
  if (Heap* charged_heap = std::exchange(charged_heap_, nullptr))
    charged_heap->add_overhead(-workspace_);
}

namespace {

/// An Exchange whose rounds are run by a Python function, since torch's Store is a Python object.
class PythonExchange final : public Exchange {
 public:
  explicit PythonExchange(py::function all_gather) : all_gather_(std::move(all_gather)) {}
  PythonExchange(const PythonExchange&) = delete;
  PythonExchange& operator=(const PythonExchange&) = delete;
  ~PythonExchange() override {
    const Gil gil;
    all_gather_.release().dec_ref();
  }

  Records all_gather(Parts record, Caller& caller) override {
    std::string joined;
    for (const Bytes part : record) joined += text_of(part);
    const Gil gil;
    try {
      const py::cpp_function abandoned([flag = abandoned_] { return flag->load(); });
      gathered_ = all_gather_(py::bytes(joined), caller.timeout().count(), abandoned)
                      .cast<std::vector<std::string>>();
    } catch (const py::error_already_set& raised) {
      if (const std::optional<Error> error = to_error(raised.value())) throw Error(*error);
      throw;
    }
    records_.clear();
    for (const std::string& theirs : gathered_) records_.push_back(bytes_of_text(theirs));
    return records_;
  }

  void abandon(ErrorKind /*why*/) noexcept override { *abandoned_ = true; }

 private:
  py::function all_gather_;
  // The flag is shared with Python, where a traceback may keep it. It orders nothing else.
  std::shared_ptr<std::atomic<bool>> abandoned_ = std::make_shared<std::atomic<bool>>(false);
  std::vector<std::string> gathered_;
  std::vector<Bytes> records_;
};

py::list gather(const GroupOwner& owner, std::string_view name, const py::bytes& payload,
                double timeout) {
  const std::string_view own = payload;
  std::vector<std::string> gathered;
  {
    PythonCaller caller{Seconds(timeout)};
    Collective collective(*owner.group, {.name = name}, caller);
    for (const Bytes theirs : collective.round(bytes_of_text(own)))
      gathered.emplace_back(text_of(theirs));
  }
  py::list payloads;
  for (const std::string& theirs : gathered) payloads.append(py::bytes(theirs));
  return payloads;
}

void refuse(const GroupOwner& owner, std::string_view name, py::handle exception, double timeout) {
  const Error error = as_error(exception);
  PythonCaller caller{Seconds(timeout)};
  Collective(*owner.group, {.name = name}, caller).refuse(error);
}

}  // namespace

void bind_groups(py::module_& module) {
  py::class_<GroupOwner>(module, "Group")
      .def_static("solo",
                  [](int world_rank) {
                    return std::make_unique<GroupOwner>(std::make_shared<Group>(
                        0, std::vector{world_rank}, std::make_shared<SoloExchange>()));
                  })
      .def_static("over",
                  [](int rank, std::vector<int> world_ranks, py::function all_gather) {
                    return std::make_unique<GroupOwner>(std::make_shared<Group>(
                        rank, std::move(world_ranks),
                        std::make_shared<PythonExchange>(std::move(all_gather))));
                  })
      .def_property_readonly("rank", [](const GroupOwner& of) { return of.group->rank(); })
      .def_property_readonly("size", [](const GroupOwner& of) { return of.group->size(); })
      .def_property_readonly("world_ranks",
                             [](const GroupOwner& of) { return of.group->world_ranks(); })
      .def_property_readonly("rounds", [](const GroupOwner& of) { return of.group->rounds(); })
      .def_property_readonly("closed", [](const GroupOwner& of) { return of.group->closed(); })
      .def_property_readonly("poisoned",
                             [](const GroupOwner& of) {
                               of.group->poll_peers();
                               return of.group->poisoned();
                             })
      .def_property_readonly("lost_a_peer",
                             [](const GroupOwner& of) { return of.group->lost_a_peer(); })
      .def("check_not_poisoned", [](const GroupOwner& of) { of.group->check_not_poisoned(); })
      .def("poison",
           [](const GroupOwner& of, py::handle cause) { of.group->poison(as_error(cause)); })
      .def("gather", gather)
      .def("refuse", refuse)
      .def("leave", [](const GroupOwner& of, py::handle why) { of.group->close(as_error(why)); })
      .def("close", &GroupOwner::close);
}

}  // namespace symmem::bindings
