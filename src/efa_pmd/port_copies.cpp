// The port's side of one-sided copies: its door, and the fence that replaces it.

#include "base/errors.hpp"
#include "efa_pmd/port.hpp"

namespace railyard::efa {
namespace {

// How long the copies of healthy lanes may hold up a fence.
constexpr auto time_to_finish_copies = std::chrono::milliseconds(20);

}  // namespace

void Port::catch_up(const Door::Access& access) {
  if (std::exchange(door_generation_, access.generation()) == access.generation()) [[likely]] {
    return;
  }
  // Those that were fetched ended before the old door did.
  List<CopyRequest> ended;
  for (const Completion& completion : fetched_copies_) {
    ended.push_back(*reinterpret_cast<CopyRequest*>(completion.id));
  }
  while (CopyRequest* const request = copies_in_flight_.front()) {
    ++door_places_;
    request->lane->on_copy_lost(*request);
  }
  copies_in_flight_.take_all(ended);
  replace_door_by_ = no_deadline;
  attend_all();
}

std::size_t Port::poll_copies(Deadline now) {
  if (fetched_copies_.empty()) {
    const Door::Access access(*door_);
    catch_up(access);
    if (copies_in_flight_.empty()) {
      return 0;
    }
    fetched_copies_ = access.srd()->poll(copy_completions_);
  }
  const std::size_t count = fetched_copies_.size();
  bool failed_here = false;
  // One at a time, since a callback may post a copy, and so catch up.
  while (!fetched_copies_.empty()) {
    const Completion completion = fetched_copies_.front();
    fetched_copies_ = fetched_copies_.subspan(1);
    auto& request = *reinterpret_cast<CopyRequest*>(completion.id);
    ++door_places_;
    failed_here = failed_here || is_local(completion.error);
    request.lane->on_copy_done(request, completion.error, now);
  }
  if (failed_here) [[unlikely]] {
    Door::Access access(*door_);
    if (access.srd() != nullptr && !access.srd()->works()) {
      access.replace();
    }
    catch_up(access);
  }
  if (count != 0 && (std::exchange(short_of_places_, false) || replace_door_by_ != no_deadline)) {
    attend_all();
  }
  return count;
}

void Port::replace_door_soon(Deadline now) {
  if (replace_door_by_ == no_deadline) {
    replace_door_by_ = now + time_to_finish_copies;
    tend_at_ = {};
  }
}

void Port::replace_door_if_ready(Deadline now) {
  const CopyRequest* healthy = copies_in_flight_.front();
  while (healthy != nullptr && !healthy->lane->is_open()) {
    healthy = copies_in_flight_.next(*healthy);
  }
  if (healthy == nullptr || now >= replace_door_by_) {
    Door::Access access(*door_);
    access.replace();
    catch_up(access);
  }
}

}  // namespace railyard::efa
