#include "efa_pmd/buffers.hpp"

#include "base/cpu.hpp"
#include "base/errors.hpp"
#include "verbs/memory.hpp"

namespace railyard::efa {

Result<std::unique_ptr<Buffers>> Buffers::create(std::shared_ptr<const Nic> nic,
                                                 const Shape& shape) {
  const std::size_t total = (shape.sends + shape.receives) * shape.size + cache_line;
  auto memory = allocate_numa_memory(total, shape.numa_node, "an EFA queue pair's buffers");
  auto region =
      memory ? verbs::pin(*nic->device, {memory->get(), total}, Rights::none) : memory.error();
  if (!region) {
    return region.error();
  }
  std::unique_ptr<Buffers> self(new Buffers);
  self->nic_ = std::move(nic);
  self->memory_ = std::move(*memory);
  self->region_ = std::move(*region);
  self->lkey_ = self->region_->lkey;
  self->size_ = shape.size;
  self->scratch_ = self->memory_.get() + total - cache_line;
  self->receives_.resize(shape.receives);
  for (const std::byte* place = self->memory_.get(); Receive & receive : self->receives_) {
    receive.sge = {.addr = reinterpret_cast<std::uintptr_t>(place),
                   .length = static_cast<std::uint32_t>(shape.size),
                   .lkey = self->lkey_};
    receive.request.wr_id = reinterpret_cast<std::uintptr_t>(&receive) + receive_flag;
    receive.request.sg_list = &receive.sge;
    receive.request.num_sge = 1;
    self->give_back(receive);
    place += shape.size;
  }
  return self;
}

Result<MessageQueue> MessageQueue::create(const std::shared_ptr<const Nic>& nic,
                                          const Buffers::Shape& shape,
                                          std::optional<std::uint32_t> qkey) {
  auto buffers = Buffers::create(nic, shape);
  auto srd =
      buffers ? Srd::create(nic, {shape.sends, shape.receives, false, qkey}) : buffers.error();
  if (!srd) {
    return srd.error();
  }
  if (const int error = (*buffers)->repost(**srd); error != 0) {
    return system_error("fill a receive queue on " + nic->name, error);
  }
  return MessageQueue{std::move(*buffers), std::move(*srd)};
}

}  // namespace railyard::efa
