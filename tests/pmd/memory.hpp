#pragma once

// One-sided copies on the rig.

#include "base/mapping.hpp"
#include "memory/providers.hpp"
#include "pmd/rig.hpp"
#include "support/expect.hpp"

namespace railyard::test {

/// Memory that a host has registered, if its rail needs that. Then it lies on the device that
/// RAILYARD_TEST_DEVICE names, if any.
class Memory {
 public:
  enum class Kind : std::uint8_t { plain, mappable };

  Memory(Host& host, std::string_view contents, Rights rights = Rights::read_write)
      : file_(must(create_shared_memory("conformance", contents.size()))),
        mapping_(must(Mapping::of(file_, contents.size()))),
        rights_(rights) {
    copy_bytes(mapping_.bytes().data(), as_bytes(contents));
    if (const auto registrar = host.rail->registrar()) {
      const char* const device = std::getenv("RAILYARD_TEST_DEVICE");
      registration_ = device != nullptr ? move_to(device, *registrar)
                                        : must(registrar->register_memory(bytes_, rights));
      handle_ = registration_->handle();
    }
  }

  [[nodiscard]] std::string_view text() const {
    if (device_) {
      must(device_->provider->flush(device_->ordinal));
      must(copy_memory(mapping_.bytes(), bytes_));
    }
    return as_text(mapping_.bytes());
  }
  void deregister() { registration_.reset(); }

  /// Exposes it at the far end. Nothing, if the near end then lacks the `needed` right.
  std::optional<pmd::Import> share(const Link& link, Kind kind, Rights needed, unsigned group = 0) {
    const auto exposed = link.far.lane->expose(
        {bytes_, rights_, group, &handle_, kind == Kind::mappable ? file_.get() : -1});
    auto imported = exposed ? link.near.lane->import(*exposed, bytes_.size()) : std::nullopt;
    if (!imported || (imported->memory.rights & static_cast<std::uint64_t>(needed)) == 0) {
      return std::nullopt;
    }
    return imported;
  }

  [[nodiscard]] pmd::Copy copy(std::size_t offset, const pmd::Import& remote,
                               std::size_t remote_offset, std::size_t size) const {
    return {bytes_.data() + offset, handle_.local, remote.memory.address + remote_offset,
            remote.memory.key, size};
  }

 private:
  std::unique_ptr<pmd::Registration> move_to(const char* device, pmd::Registrar& registrar) {
    device_ = must(find_device(device));
    allocation_ = must(device_->provider->allocate(device_->ordinal, bytes_.size()));
    bytes_ = {allocation_.get(), bytes_.size()};
    must(copy_memory(bytes_, mapping_.bytes()));
    const DmaBuf exported = must(device_->provider->export_dma_buf(device_->ordinal, bytes_));
    const Fd file(exported.fd);
    return must(registrar.register_dma_buf(bytes_, rights_, exported));
  }

  Fd file_;
  Mapping mapping_;
  MutableBytes bytes_ = mapping_.bytes();
  Rights rights_;
  std::shared_ptr<Device> device_;
  DeviceLease allocation_;
  std::unique_ptr<pmd::Registration> registration_;
  pmd::MemoryHandle handle_;
};

/// Reads or writes one batch, and says whether it succeeded.
inline bool run(Rig& rig, End& end, Rights direction, const std::vector<pmd::Copy>& copies) {
  constexpr std::uint64_t cookie = 0xfedc'ba98'7654'3210;
  auto state = pmd::CopyState::refused;
  rig.until("room for a batch", [&] {
    if (end.closed) {
      return true;
    }
    state = direction == Rights::read ? end.lane->read(copies, cookie)
                                      : end.lane->write(copies, cookie);
    return state != pmd::CopyState::busy;
  });
  if (state != pmd::CopyState::posted) {
    return state == pmd::CopyState::done;
  }
  rig.until("the end of the batch", [&] { return !end.cookies.empty() || end.closed; });
  if (end.cookies.empty()) {
    return false;
  }
  EXPECT_THAT(std::exchange(end.cookies, {}), testing::ElementsAre(cookie));
  return true;
}

}  // namespace railyard::test
