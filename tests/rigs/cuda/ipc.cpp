// The calls that share an allocation with another process.
#include <cstring>

#include "driver.hpp"

namespace cuda_stand_in {
namespace {

struct IpcHandle {
  Block::Name block;
  std::size_t skew;
  std::size_t size;
  std::uint64_t process;
};
static_assert(sizeof(IpcHandle) <= sizeof(CUipcMemHandle));
static_assert(std::has_unique_object_representations_v<IpcHandle>, "programs compare handles");

/// Not the pid, which processes in different namespaces can share.
std::uint64_t process_token() {
  static const std::uint64_t token = std::random_device()();
  return token;
}

}  // namespace

extern "C" {

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr base) {
  return call(__func__, [&](Driver& driver) {
    driver.current();
    require(driver.settings.ipc, CUDA_ERROR_NOT_SUPPORTED);
    const Allocation* const found = driver.memory.find(base);
    require(found && found->kind == Kind::plain && found->base == base);
    driver.scheduler.settle();
    const IpcHandle content{found->block->name(), found->skew, found->size, process_token()};
    *handle = {};
    std::memcpy(handle, &content, sizeof content);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* base, CUipcMemHandle handle, unsigned flags) {
  return call(__func__, [&](Driver& driver) {
    Context& context = driver.current();
    context.check();
    require(driver.settings.ipc, CUDA_ERROR_NOT_SUPPORTED);
    require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    IpcHandle content{};
    std::memcpy(&content, &handle, sizeof content);
    require(content.process != process_token(), CUDA_ERROR_INVALID_CONTEXT);
    driver.scheduler.wait_for_kernels(context);
    auto block = std::make_shared<Block>(content.block);
    for (const auto& [address, open] : driver.memory.allocations()) {
      if (open->kind == Kind::imported && open->context == &context &&
          open->block->name().segment == content.block.segment) {
        ++open->opens;
        *base = address;
        return;
      }
    }
    *base = driver.memory.add(
        {Kind::imported, content.size, content.block.device, &context, block, content.skew});
    ++block->header().importers;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr base) {
  return call(__func__, [&](Driver& driver) {
    driver.scheduler.wait_for_kernels(driver.current());
    driver.scheduler.settle();
    Allocation* const found = driver.memory.find(base);
    driver.insist(found && found->kind == Kind::imported && found->base == base,
                  CUDA_ERROR_INVALID_VALUE, "no such mapping");
    if (--found->opens == 0) {
      if (driver.memory.under_copy(*found)) {
        driver.note_misuse("a copy of it is under way");
      }
      driver.memory.remove(*found);
    }
  });
}

}  // extern "C"
}  // namespace cuda_stand_in
