#include "files/memory.hpp"

#include <ctime>

#include "base/text.hpp"

namespace railyard::files {
namespace {

class MemorySource final : public Source {
 public:
  MemorySource(Listing listing, const Memory& memory, std::uint64_t version, std::string name)
      : Source(std::move(listing)), memory_(memory), version_(version), name_(std::move(name)) {}

  Status read(const Extent& extent, MutableBytes into) override {
    const std::lock_guard lock(memory_.mutex);
    if (memory_.version != version_) {
      return fail(Errc::system, "the export {} was written during the copy; copy it again",
                  quote(name_));
    }
    copy_bytes(into.data(), memory_.bytes.subspan(extent.offset, extent.size));
    return {};
  }

 private:
  const Memory& memory_;
  std::uint64_t version_;
  std::string name_;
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
    mode_ = entry.mode | S_IRUSR | S_IWUSR;
    gathered_.reserve(entry.size);
    return 0;
  }

  Status append(Bytes bytes) override {
    gathered_.insert(gathered_.end(), bytes.begin(), bytes.end());
    return {};
  }

  Status end_copy() override {
    const std::lock_guard lock(memory_.mutex);
    copy_bytes(memory_.bytes.data(), gathered_);
    const bool replaces_all = gathered_.size() == memory_.bytes.size();
    memory_.mode = mode_ & (replaces_all ? Memory::widest_mode : memory_.mode);
    ++memory_.version;
    return {};
  }

  Memory& memory_;
  std::string name_;
  std::uint32_t mode_ = 0;
  Buffer gathered_;
};

}  // namespace

Result<std::unique_ptr<Source>> open_memory_source(const Memory& memory, const Begin& begin) {
  const std::lock_guard lock(memory.mutex);
  Listing listing;
  if (auto added =
          listing.add({Kind::file, memory.mode, memory.bytes.size(), {std::time(nullptr)}});
      !added) {
    return added.error();
  }
  return std::make_unique<MemorySource>(std::move(listing), memory, memory.version,
                                        begin.export_name);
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
