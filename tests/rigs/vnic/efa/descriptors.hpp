// What libefa and the device exchange through queue memory. All of it is little-endian. The layouts
// are those of rdma-core's providers/efa/efa_io_defs.h, which is not installed.
#pragma once

#include <bit>

#include "core/host.hpp"

namespace vnic::efa {

static_assert(std::endian::native == std::endian::little);

inline constexpr std::uint32_t max_message = 8928;
inline constexpr std::uint32_t max_rdma = 1 << 30;
inline constexpr std::uint32_t grh_size = 40;
inline constexpr std::uint16_t unknown_ah = 0xffff;
inline constexpr std::uint16_t max_inline = 32;
inline constexpr std::uint16_t max_send_sges = 2;
inline constexpr std::uint16_t max_receive_sges = 3;
inline constexpr std::uint32_t key_mask = 0xffffff;

enum class Operation : std::uint8_t { send, read, write };

/// A completion's vendor error.
enum class Status : std::uint8_t {
  ok = 0,
  flushed = 1,
  unsupported_operation = 3,
  bad_ah = 4,
  bad_lkey = 5,
  bad_length = 6,
  bad_remote_address = 7,
  remote_abort = 8,
  bad_destination_qp = 9,
  receiver_not_ready = 10,
  remote_bad_length = 11,
  unresponsive = 13,
  unknown_peer = 14,
  unreachable = 15,
  feature_mismatch = 18,
};

struct Buffer {
  std::uint32_t length;
  std::uint32_t key;
  std::uint64_t address;
};

struct SendWqe {
  std::uint16_t request_id;
  Operation operation : 4;
  bool has_immediate : 1;
  bool is_inline : 1;
  bool extension : 1;
  bool is_meta : 1;
  bool phase : 1;
  bool : 1;
  bool first : 1;
  bool last : 1;
  bool signalled : 1;
  std::uint16_t destination_qp;
  std::uint16_t count;  // of inline bytes, or of buffers
  std::uint32_t immediate;
  std::uint16_t ah;
  std::uint32_t qkey;
  std::array<std::uint8_t, 12> reserved;
  /// Or the inline bytes. RDMA has the remote buffer, then the local one.
  std::array<Buffer, max_send_sges> buffers;
};
static_assert(sizeof(SendWqe) == 64 && offsetof(SendWqe, destination_qp) == 4 &&
              offsetof(SendWqe, qkey) == 16 && offsetof(SendWqe, buffers) == 32);

struct ReceiveDescriptor {
  std::uint64_t address;
  std::uint16_t request_id;
  std::uint16_t length;
  std::uint32_t key : 24;
  std::uint32_t : 6;
  std::uint32_t first : 1;
  std::uint32_t last : 1;
};
static_assert(sizeof(ReceiveDescriptor) == 16);

enum class Queue : std::uint8_t { send = 1, receive = 2 };

/// A CQ of 16-byte entries has only the first half.
struct Cqe {
  std::uint16_t request_id;
  Status status;
  bool phase : 1;
  Queue queue : 2 {Queue::send};
  bool has_immediate : 1 = false;
  Operation operation : 3 {Operation::send};
  bool unsolicited : 1 = false;
  std::uint16_t qp = 0;
  std::uint16_t length = 0;
  std::uint16_t ah = 0;
  std::uint16_t source_qp = 0;
  std::uint32_t immediate = 0;
  /// After a write, the first two bytes are the top of its length instead.
  Gid source{};
};
static_assert(sizeof(Cqe) == 32 && offsetof(Cqe, qp) == 4 && offsetof(Cqe, source) == 16);

}  // namespace vnic::efa
