#include "operation.hpp"

#include <array>
#include <limits>
#include <thread>

namespace railyard::python {
namespace {

/// Most small operations end within this, and then cost no sleep and no wake-up.
constexpr auto spin_time = std::chrono::microseconds(100);

std::vector<std::uint64_t> take_contexts(const CompletionQueue& queue) {
  constexpr std::size_t batch = 64;
  std::array<CompletionQueue::Entry, batch> entries;
  std::vector<std::uint64_t> contexts;
  for (const auto& entry : std::span(entries).first(queue.take(entries))) {
    contexts.push_back(entry.context);
  }
  return contexts;
}

}  // namespace

Ending::~Ending() {
  if (unreported && !status) {
    unreported->store(status.error().code());
  }
}

Finisher::~Finisher() {
  if (ending_) {
    (*this)(Error(Errc::shut_down, Outcome::unknown));
  }
}

void Finisher::operator()(const Status& status, Value value) {
  const std::shared_ptr<Ending> ending = std::move(ending_);
  ending->status = status;
  ending->value = std::move(value);
  {
    const std::lock_guard lock(ending->mutex);
    ending->done = true;
  }
  ending->changed.notify_all();
  for (CompletionQueue::Slot& slot : ending->event_loops) {
    slot(Status());
  }
}

Operation::Operation(nb::handle borrowed)
    : borrowed_(borrowed.is_none() ? nb::handle() : borrowed) {}

Operation::~Operation() {
  if (ending_ && ending_->done) {
    ending_->borrowed = {};  // Otherwise the worker might be the last, and need the GIL for it.
  }
}

void Operation::start(const Function<Function<void()>(Finisher)>& submit,
                      std::shared_ptr<Unreported> unreported) {
  auto ending = std::make_shared<Ending>();
  cancel_ = submit(Finisher(ending));
  ending->borrowed = std::move(borrowed_);
  ending->unreported = std::move(unreported);
  ending_ = std::move(ending);
  spin_until_ = after(spin_time);
}

bool Operation::wait(double deadline, const Worker* polled) const {
  if (done()) {
    return true;
  }
  const Deadline limit = deadline_at(deadline);
  if (polled != nullptr) {
    poll_until(*polled, limit, [this](std::size_t) { return done(); });
    return done();
  }
  const WithoutGil released;
  while (!done() && Clock::now() < std::min(spin_until_, limit)) {
    std::this_thread::yield();  // The worker may be waiting for this core.
  }
  if (done()) {
    return true;
  }
  std::unique_lock lock(ending_->mutex);
  return ending_->changed.wait_until(lock, limit, [this] { return done(); });
}

void Operation::watch(const CompletionQueue& queue, std::uint64_t context) const {
  CompletionQueue::Slot slot = queue.reserve(context).value();
  if (ending_) {
    const std::lock_guard lock(ending_->mutex);
    if (!ending_->done) {
      ending_->event_loops.push_back(std::move(slot));
      return;
    }
  }
  slot(Status());
}

void Operation::cancel() const {
  if (!done() && cancel_) {
    ending_->unreported.reset();
    cancel_();
  }
}

nb::object Operation::result() {
  if (!ending_ || !ending_->done) {
    throw std::logic_error("the operation has not ended");
  }
  if (const Value value = std::move(ending_->value)) {
    result_ = value();
  }
  ending_->unreported.reset();
  ending_->borrowed = {};
  ending_->status.value();
  return result_;
}

void bind_operations(nb::module_& module) {
  nb::class_<CompletionQueue>(module, "CompletionQueue")
      .def_static("create",
                  [] { return CompletionQueue::create(std::numeric_limits<int>::max()).value(); })
      .def("fileno", &CompletionQueue::fd)
      .def("take", take_contexts);
  nb::class_<Operation>(module, "Operation")
      .def(nb::init<nb::handle>(), nb::arg().none())
      .def("done", &Operation::done)
      .def("wait", &Operation::wait, nb::arg(), nb::arg().none())
      .def("watch", &Operation::watch)
      .def("cancel", &Operation::cancel)
      .def("result", &Operation::result);
}

}  // namespace railyard::python
