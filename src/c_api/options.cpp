#include "c_api/options.hpp"

#include <bit>

namespace railyard::c {
namespace {

constexpr std::uint64_t cuda_flags = RY_AFTER_CUDA_STREAM | RY_AFTER_CUDA_EVENT;

}  // namespace

GivenOptions::GivenOptions(const ry_options* given, unsigned allowed_parts)
    : given_(given != nullptr ? read_struct(given) : ry_options{}) {
  const int preconditions =
      std::popcount(given_.flags & cuda_flags) + (given_.precondition != nullptr ? 1 : 0);
  if ((given_.flags & ~(cuda_flags | RY_ON_HOST)) != 0) {
    refuse("the options have a flag that this release lacks; clear it, or upgrade the library");
  }
  if ((given_.callback != nullptr && given_.queue != nullptr) || preconditions > 1) {
    refuse("the options have both a callback and a queue, or two preconditions; choose one");
  }
  const auto misplaced = [allowed_parts](Part part, bool is_given) {
    return is_given && (allowed_parts & part) == 0;
  };
  if (misplaced(deadline, given_.deadline != 0) || misplaced(on_host, is_on_host()) ||
      misplaced(precondition, preconditions != 0) || misplaced(notify, given_.notify != nullptr)) {
    refuse(
        "the options have a deadline, flag, precondition or notification that this call does not "
        "take; leave it 0");
  }
}

Precondition GivenOptions::make_precondition() const {
  void* const context = given_.precondition_context;
  if ((given_.flags & cuda_flags) != 0) {
    const bool is_stream = (given_.flags & RY_AFTER_CUDA_STREAM) != 0;
    return (is_stream ? cuda::after_stream(context) : cuda::after_event(context)).value();
  }
  if (given_.precondition == nullptr) {
    return {};
  }
  return [ask = given_.precondition, context]() -> Status {
    const ry_status answer = ask(context);
    if (answer == RY_OK) {
      return {};
    }
    return Error(answer > RY_OK && answer <= RY_TRUNCATED ? static_cast<Errc>(answer)
                                                          : Errc::application);
  };
}

Options GivenOptions::for_send(Completion on_done) const {
  return {std::move(on_done), limit(), make_precondition(), is_on_host()};
}

CallOptions GivenOptions::for_call() const { return {limit(), make_precondition(), is_on_host()}; }

TransferOptions GivenOptions::for_transfer(Completion on_done) const {
  return {std::move(on_done), limit(),
          given_.notify != nullptr ? std::optional(notification_of(*given_.notify)) : std::nullopt,
          make_precondition()};
}

}  // namespace railyard::c
