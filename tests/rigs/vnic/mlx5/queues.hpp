// The queues that an mlx5 device shares with a program. They are in the program's memory, and
// every field is big-endian.
#pragma once

#include <infiniband/mlx5dv.h>

#include "core/context.hpp"

namespace vnic::mlx5 {

class Adapters;

/// Real numbers need more than 16 bits too.
inline constexpr std::uint32_t first_qp = 0x1'0100;
inline constexpr std::uint32_t first_srq = 0x2'0100;
inline constexpr std::uint32_t mask_24 = 0xff'ffff;
inline constexpr std::uint32_t max_message = 1 << 30;
inline constexpr std::uint32_t max_reads = 16;

enum class Syndrome : std::uint8_t {
  none = 0,
  length = MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR,
  operation = MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR,
  protection = MLX5_CQE_SYNDROME_LOCAL_PROT_ERR,
  flushed = MLX5_CQE_SYNDROME_WR_FLUSH_ERR,
  remote_request = MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR,
  remote_access = MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR,
  remote_operation = MLX5_CQE_SYNDROME_REMOTE_OP_ERR,
  no_answer = MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR,
  not_ready = MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR,
};

/// A word of a doorbell record. Acquiring it orders the descriptors behind it.
inline std::uint32_t read_record(std::uint64_t record, unsigned word) {
  return be32toh(std::atomic_ref(reinterpret_cast<std::uint32_t*>(record)[word])
                     .load(std::memory_order_acquire));
}

/// One of a device's numbers, or ENOMEM.
Claims::Claim claim_one(const Context& context, Resource resource, std::uint32_t limit = 1 << 16);

/// The buffers of a work request.
struct Buffers {
  [[nodiscard]] std::uint64_t length() const;
  // False if a key does not grant the part that is touched.
  [[nodiscard]] bool read(const Pd& pd, std::uint64_t offset, std::span<std::byte> into) const;
  [[nodiscard]] bool write(const Pd& pd, std::uint64_t offset, Bytes data) const;
  [[nodiscard]] bool writable(const Pd& pd, std::uint64_t size) const;

  std::vector<mlx5_wqe_data_seg> segments;
};

/// The events of one object. The library waits for as many acknowledgements as were read.
class Events {
 public:
  Events(std::shared_ptr<Channel> channel, std::uint64_t object)
      : channel_(std::move(channel)), object_(object) {}

  void raise(std::uint32_t type = 0) {
    raised_ += channel_ && channel_->post(object_, type) ? 1 : 0;
  }
  /// Takes back those that are unread, and counts the rest.
  std::uint32_t retire() { return raised_ == 0 ? 0 : raised_ - channel_->withdraw(object_); }

 private:
  std::shared_ptr<Channel> channel_;
  std::uint64_t object_;
  std::uint32_t raised_ = 0;
};

class Cq : public Object {
 public:
  struct Shape {
    std::uint64_t address;  // of the program's ibv_cq
    std::uint64_t ring;
    std::uint64_t record;
    std::uint32_t depth;
    std::uint32_t entry_size;
    bool ignores_overrun;
  };

  Cq(Context& context, Shape wanted, std::shared_ptr<Channel> channel);

  /// The most data that an entry can carry.
  [[nodiscard]] std::uint32_t scatter_room() const { return shape.entry_size / 2; }
  void push(mlx5_cqe64 entry, std::uint8_t opcode, bool solicited = false, Bytes scattered = {});
  void push_error(mlx5_cqe64 entry, std::uint8_t opcode, Syndrome syndrome);
  /// Takes a request to arm from the doorbell record, if it has a new one.
  void take_arm();

  const Shape shape;
  const Claims::Claim claim;
  Trap trap;
  Events events;

 private:
  enum class Armed : std::uint8_t { no, for_solicited, for_any };

  [[nodiscard]] std::atomic_ref<std::uint32_t> arm_word() const;
  void fire();

  Counters& counters_;
  std::uint32_t produced_ = 0;
  std::uint32_t solicited_until_ = 0;
  std::uint32_t fired_ = 0;
  Armed armed_ = Armed::no;
};

struct Receive {
  std::uint16_t index;
  Buffers buffers;
};

/// A QP's own ring of receives, or the linked list of an SRQ.
class ReceiveQueue {
 public:
  struct Shape {
    std::uint64_t ring;
    std::uint64_t record;
    std::uint32_t depth;
    std::uint32_t stride;
    bool linked;
  };

  explicit ReceiveQueue(Shape wanted) : shape(wanted) {}

  [[nodiscard]] std::uint16_t posted() const;
  std::optional<Receive> take();
  void reset() { taken_ = next_ = 0; }

  const Shape shape;

 private:
  std::uint16_t taken_ = 0;
  std::uint16_t next_ = 0;
};

/// Domains that were opened by the same file are the same.
class Xrcd : public Object {
 public:
  using File = std::pair<dev_t, ino_t>;

  explicit Xrcd(std::optional<File> file) : file_(std::move(file)) {}
  [[nodiscard]] bool same_as(const Xrcd& other) const {
    return this == &other || (file_ && file_ == other.file_);
  }

 private:
  std::optional<File> file_;
};

class Srq : public Object {
 public:
  struct Shape {
    std::uint64_t address;
    ReceiveQueue::Shape queue;
    std::uint32_t user_index;
    std::shared_ptr<Pd> pd;
    // Only for XRC.
    std::shared_ptr<Xrcd> xrcd;
    std::shared_ptr<Cq> cq;
  };

  Srq(Context& context, Adapters& adapters, Shape wanted);
  ~Srq() override;

  [[nodiscard]] std::uint32_t number() const { return first_srq + claim_.number(); }
  std::optional<Receive> take();

  const Shape shape;
  const Place place;
  Events events;
  std::uint32_t limit = 0;

 private:
  Adapters& adapters_;
  Claims::Claim claim_;
  ReceiveQueue queue_;
};

}  // namespace vnic::mlx5
