// A command that libibverbs writes to its device file.
#pragma once

#include <rdma/ib_user_verbs.h>

#include "core/system.hpp"

namespace vnic {

/// In both the request and the response, the driver's structure follows the core one.
class Command {
 public:
  static constexpr std::uint32_t extended = IB_USER_VERBS_CMD_FLAG_EXTENDED;

  explicit Command(Bytes written) {
    require(written.size() >= sizeof(ib_uverbs_cmd_hdr));
    const auto header = read_as<ib_uverbs_cmd_hdr>(written);
    opcode_ = header.command;
    request_ = written.subspan(sizeof header);
    // Both forms begin with the address of the response, if there is one.
    const auto more = read_as<ib_uverbs_ex_cmd_hdr>(request_);
    std::size_t room = header.out_words * std::size_t{4};
    if ((opcode_ & extended) != 0) {
      require(request_.size() >= sizeof more);
      request_ = request_.subspan(sizeof more);
      core_room_ = header.out_words * std::size_t{8};
      room = core_room_ + more.provider_out_words * std::size_t{8};
    }
    response_ = {reinterpret_cast<std::byte*>(more.response), room};
  }

  [[nodiscard]] std::uint32_t opcode() const { return opcode_; }
  /// Of an extended command, whose core response grows with the library's version.
  [[nodiscard]] std::size_t core_room() const { return core_room_; }

  template <class Core>
  [[nodiscard]] Core request() const {
    require(request_.size() >= sizeof(Core));
    return read_as<Core>(request_);
  }

  template <class Core, class Driver>
  [[nodiscard]] Driver driver_request() const {
    require(request_.size() >= sizeof(Core));
    return read_as<Driver>(request_.subspan(sizeof(Core)));
  }

  template <class Core>
  void respond(const Core& core, Bytes driver = {}) const {
    const std::size_t split = std::min(core_room_ ? core_room_ : sizeof core, response_.size());
    fill(response_.first(split), bytes_of(core));
    fill(response_.subspan(split), driver);
  }

 private:
  std::uint32_t opcode_;
  Bytes request_;
  std::span<std::byte> response_;
  std::size_t core_room_ = 0;
};

}  // namespace vnic
