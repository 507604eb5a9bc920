#include "files/memory.hpp"

#include <ctime>

#include "base/text.hpp"

namespace railyard::files {
namespace {

constexpr std::uint32_t memory_mode = 0644;

class MemorySource final : public Source {
 public:
  MemorySource(Listing listing, Bytes bytes) : Source(std::move(listing)), bytes_(bytes) {}

  Status read(const Extent& extent, MutableBytes into) override {
    copy_bytes(into.data(), bytes_.subspan(extent.offset, extent.size));
    return {};
  }

 private:
  Bytes bytes_;
};

class MemorySink final : public Sink {
 public:
  MemorySink(Memory& memory, const Begin& begin)
      : Sink(begin.recursive), memory_(memory), name_(begin.export_name) {}
  ~MemorySink() override { memory_.being_written.clear(); }

 private:
  Result<std::uint64_t> admit(std::uint32_t index) override {
    const Entry& entry = page()[index];
    if (entry.kind != Kind::file) {
      return fail(Errc::invalid_argument, "the export {} is memory; copy one file to it",
                  quote(name_));
    }
    if (entry.size > memory_.bytes.size()) {
      return fail(Errc::too_large,
                  "{} bytes do not fit the {} of the export {}; export more memory", entry.size,
                  memory_.bytes.size(), quote(name_));
    }
    return 0;
  }
  Status append(std::uint64_t offset, Bytes bytes) override {
    copy_bytes(memory_.bytes.data() + offset, bytes);
    return {};
  }

  Memory& memory_;
  std::string name_;
};

}  // namespace

Result<std::unique_ptr<Source>> open_memory_source(const Memory& memory) {
  Listing listing;
  if (auto added =
          listing.add({Kind::file, memory_mode, memory.bytes.size(), {std::time(nullptr)}});
      !added) {
    return added.error();
  }
  return std::make_unique<MemorySource>(std::move(listing), memory.bytes);
}

Result<std::unique_ptr<Sink>> open_memory_sink(Memory& memory, const Begin& begin,
                                               const std::stop_token& stop) {
  const Status alone = wait_for_other_copy(begin.export_name, stop, [&memory] {
    return memory.being_written.test_and_set() ? Error(Errc::try_again) : Status();
  });
  if (!alone) {
    return alone.error();
  }
  return std::make_unique<MemorySink>(memory, begin);
}

}  // namespace railyard::files
