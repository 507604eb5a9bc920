#pragma once

// CUDA as an application uses it, on the stand-in or on a real GPU.

#include <cuda.h>

#include <functional>
#include <mutex>

#include <fmt/core.h>

#include "base/immovable.hpp"
#include "node/rig.hpp"
#include "rigs/cuda/control.hpp"

#define CU_NAME_OF(call) #call
/// Calls into whichever libcuda there is. An error ends the test.
#define CU(call, ...)         \
  railyard::test::check_cuda( \
      railyard::test::cuda_call<decltype(call)>(CU_NAME_OF(call))(__VA_ARGS__), #call)

namespace railyard::test {

void* cuda_symbol(const char* name);
template <class Call>
Call* cuda_call(const char* name) {
  return reinterpret_cast<Call*>(cuda_symbol(name));
}
void check_cuda(CUresult result, const char* call);

/// Empty on a real GPU.
const std::optional<cuda_stand_in::Control>& stand_in();

enum class Kind : std::uint8_t { host, pinned, plain, vmm, managed };
std::string_view kind_name(Kind kind);

/// The application's own memory. Its contents never pass through the library.
class Allocation : Immovable {
 public:
  Allocation(Kind kind, std::size_t size, int gpu = 0);
  Allocation(Kind kind, const Data& contents, int gpu = 0)
      : Allocation(kind, contents.size(), gpu) {
    write(contents);
  }
  ~Allocation();

  [[nodiscard]] MutableBytes bytes() const { return bytes_; }
  [[nodiscard]] CUdeviceptr address() const { return reinterpret_cast<CUdeviceptr>(bytes_.data()); }
  void write(const Data& contents, std::size_t offset = 0) const;
  [[nodiscard]] Data read() const;
  /// Gives the last chunk of VMM memory other pages, at the same address.
  void replace_last_chunk() const { replace_last_chunk_(); }

 private:
  void map_chunks(std::size_t size);

  int gpu_;
  MutableBytes bytes_;
  Data heap_;
  std::function<void()> free_;
  std::function<void()> replace_last_chunk_;
};

/// Makes the GPU's primary context the calling thread's current one.
void use_gpu(int gpu);
/// One of the stand-in's GPUs that the process has never used.
int unused_gpu();

/// A stream that does nothing until `open`, as if a kernel ran in it.
class HeldStream : Immovable {
 public:
  /// Holds a new stream, or else a default stream of the GPU.
  explicit HeldStream(int gpu = 0, std::optional<CUstream> default_stream = {});
  ~HeldStream();

  [[nodiscard]] CUstream get() const { return stream_; }
  void open() const;

 private:
  int gpu_;
  Allocation word_;
  bool is_own_;
  CUstream stream_;
};

/// The library's warnings, while it lives. Make it after the nodes, which set the level.
class Warnings : Immovable {
 public:
  Warnings();
  ~Warnings();

  [[nodiscard]] bool have(std::string_view text) const;

 private:
  mutable std::mutex mutex_;
  std::string lines_;
};

/// Two nodes. At the end, nothing that the stand-in counts may have been misused or left open.
class GpuPair : public Pair {
 protected:
  void SetUp() override;
  void TearDown() override;

  [[nodiscard]] static NodeStatus::Gpu gpu_of(const End& end) {
    const auto gpus = must(end.node.status()).gpus;
    return gpus.empty() ? NodeStatus::Gpu() : gpus.front();
  }
  /// Whether the rails' NICs map GPU memory. The guest's do not, nor the oldest EFAs.
  [[nodiscard]] static bool has_gpudirect();
};

}  // namespace railyard::test
