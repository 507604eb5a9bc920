#include "efa_pmd/qkey_check.hpp"

#include <thread>

#include "efa_pmd/address_handles.hpp"
#include "efa_pmd/srd.hpp"
#include "rings/numa_memory.hpp"
#include "verbs/memory.hpp"

namespace railyard::efa {

bool ignores_qkeys(const std::shared_ptr<const Nic>& nic) {
  // A device may refuse by silence. One that serves the read does so in microseconds.
  constexpr auto timeout = std::chrono::milliseconds(20);
  constexpr std::size_t size = 8;
  const auto memory = allocate_numa_memory(2 * size, -1, "a test of an EFA device");
  const auto region =
      memory ? verbs::pin(*nic->device, {memory->get(), 2 * size}, Rights::read) : memory.error();
  const AddressHandle self = create_handle(*nic, nic->gid).value_or(AddressHandle());
  const auto queue = Srd::create(nic, {.copies = true});
  if (!region || !self || !queue) {
    return false;
  }
  Srd& srd = **queue;
  const QueueAddress wrong{srd.address().qkey ^ 1U, srd.address().number};
  srd.begin_batch();
  srd.add_copy(0, {self.get(), wrong}, false, {memory->get(), size}, (*region)->lkey,
               reinterpret_cast<std::uintptr_t>(memory->get() + size), (*region)->rkey);
  const bool posted = srd.end_batch() == 0;
  Completions room;
  for (const Deadline deadline = after(timeout); posted && Clock::now() < deadline;) {
    if (const auto completions = srd.poll(room); !completions.empty()) {
      return completions.front().error == VendorError::none;
    }
    std::this_thread::yield();
  }
  return false;
}

}  // namespace railyard::efa
