#include "operations.hpp"

#include <rdma/fi_tagged.h>

#include "endpoint.hpp"

namespace railyard::ofi {
namespace {

using std::size_t;
using std::uint64_t;

constexpr uint64_t injected = FI_INJECT | no_entry;
constexpr uint64_t with_data = FI_REMOTE_CQ_DATA;

/// What every form of a call comes to. `refusal` is the error number of a call that is wrong.
struct Call {
  /// A form with no flags of its own has the endpoint's, unless it injects.
  static Call plain(uint64_t flags, void* context = nullptr) { return {{context, flags}, true}; }
  static Call with_flags(uint64_t flags, uint64_t allowed, void* context) {
    return {{context, flags}, false, (flags & ~(allowed | FI_MORE)) != 0 ? FI_EBADFLAGS : 0};
  }

  /// Adds the one buffer that a call may have.
  Call& on(const void* start, size_t size, void* its_descriptor = nullptr) {
    buffer = {static_cast<std::byte*>(const_cast<void*>(start)), size};
    descriptor = its_descriptor;
    return *this;
  }
  Call& on_vector(const iovec* parts, size_t count, void* const* descriptors = nullptr) {
    refusal = count > 1 ? FI_EINVAL : refusal;
    return count == 0 ? *this
                      : on(parts->iov_base, parts->iov_len,
                           descriptors != nullptr ? *descriptors : nullptr);
  }

  [[nodiscard]] Operation as(uint64_t kind, uint64_t defaults) const {
    const bool adds = takes_defaults && !operation.has(no_entry);
    return {operation.context, operation.flags | kind | (adds ? defaults : 0)};
  }

  Operation operation;
  bool takes_defaults = false;
  int refusal = 0;
  MutableBytes buffer{};
  void* descriptor = nullptr;
};

Call transmit_message(uint64_t flags, void* context) {
  return Call::with_flags(flags, transmit_flags | with_data, context);
}

template <uint64_t Kind>
ssize_t send(fid_ep* handle, const Call& call, fi_addr_t to, uint64_t data = 0, uint64_t tag = 0) {
  Endpoint& self = Endpoint::of(handle);
  const Operation operation = call.as(Kind | FI_SEND, self.default_transmit_flags);
  return call.refusal != 0 ? -call.refusal : self.post(Send{operation, call.buffer, to, tag, data});
}

template <uint64_t Kind>
ssize_t receive(fid_ep* handle, const Call& call, fi_addr_t from, uint64_t tag = 0,
                uint64_t ignore = 0) {
  Endpoint& self = Endpoint::of(handle);
  const uint64_t defaults = self.default_receive_flags & (Kind == FI_MSG ? ~0ULL : ~FI_MULTI_RECV);
  return call.refusal != 0 ? -call.refusal
                           : self.post(Receive{call.as(Kind | FI_RECV, defaults), call.buffer, from,
                                               tag, ignore});
}

template <uint64_t Direction>
ssize_t transfer(fid_ep* handle, const Call& call, Target target, uint64_t data = 0) {
  Endpoint& self = Endpoint::of(handle);
  const Operation operation = call.as(FI_RMA | Direction, self.default_transmit_flags);
  return call.refusal != 0
             ? -call.refusal
             : self.post(Transfer{operation, call.buffer, call.descriptor, target, data});
}

/// The size of the call's buffer counts elements.
ssize_t atomic(fid_ep* handle, const Call& call, Target target, fi_datatype type, fi_op op,
               void* result = nullptr, const void* compare = nullptr) {
  Endpoint& self = Endpoint::of(handle);
  const Operation operation =
      call.as(FI_ATOMIC | (result != nullptr ? FI_READ : FI_WRITE), self.default_transmit_flags);
  return call.refusal != 0
             ? -call.refusal
             : self.post(AtomicRequest{operation, target, type, op, call.buffer.size(),
                                       call.buffer.data(), result, compare});
}

constexpr void fill(fi_ops_msg& ops) {
  ops.recv = [](fid_ep* self, void* buffer, size_t size, void* /*descriptor*/, fi_addr_t from,
                void* context) {
    return receive<FI_MSG>(self, Call::plain(0, context).on(buffer, size), from);
  };
  ops.recvv = [](fid_ep* self, const iovec* parts, void** /*descriptors*/, size_t count,
                 fi_addr_t from, void* context) {
    return receive<FI_MSG>(self, Call::plain(0, context).on_vector(parts, count), from);
  };
  ops.recvmsg = [](fid_ep* self, const fi_msg* message, uint64_t flags) {
    Call call = Call::with_flags(flags, receive_flags, message->context);
    return receive<FI_MSG>(self, call.on_vector(message->msg_iov, message->iov_count),
                           message->addr);
  };
  ops.send = [](fid_ep* self, const void* buffer, size_t size, void* /*descriptor*/, fi_addr_t to,
                void* context) {
    return send<FI_MSG>(self, Call::plain(0, context).on(buffer, size), to);
  };
  ops.sendv = [](fid_ep* self, const iovec* parts, void** /*descriptors*/, size_t count,
                 fi_addr_t to, void* context) {
    return send<FI_MSG>(self, Call::plain(0, context).on_vector(parts, count), to);
  };
  ops.sendmsg = [](fid_ep* self, const fi_msg* message, uint64_t flags) {
    Call call = transmit_message(flags, message->context);
    return send<FI_MSG>(self, call.on_vector(message->msg_iov, message->iov_count), message->addr,
                        message->data);
  };
  ops.senddata = [](fid_ep* self, const void* buffer, size_t size, void* /*descriptor*/,
                    uint64_t data, fi_addr_t to, void* context) {
    return send<FI_MSG>(self, Call::plain(with_data, context).on(buffer, size), to, data);
  };
  ops.inject = [](fid_ep* self, const void* buffer, size_t size, fi_addr_t to) {
    return send<FI_MSG>(self, Call::plain(injected).on(buffer, size), to);
  };
  ops.injectdata = [](fid_ep* self, const void* buffer, size_t size, uint64_t data, fi_addr_t to) {
    return send<FI_MSG>(self, Call::plain(injected | with_data).on(buffer, size), to, data);
  };
}

constexpr void fill(fi_ops_tagged& ops) {
  ops.recv = [](fid_ep* self, void* buffer, size_t size, void* /*descriptor*/, fi_addr_t from,
                uint64_t tag, uint64_t ignore, void* context) {
    return receive<FI_TAGGED>(self, Call::plain(0, context).on(buffer, size), from, tag, ignore);
  };
  ops.recvv = [](fid_ep* self, const iovec* parts, void** /*descriptors*/, size_t count,
                 fi_addr_t from, uint64_t tag, uint64_t ignore, void* context) {
    return receive<FI_TAGGED>(self, Call::plain(0, context).on_vector(parts, count), from, tag,
                              ignore);
  };
  ops.recvmsg = [](fid_ep* self, const fi_msg_tagged* message, uint64_t flags) {
    Call call =
        Call::with_flags(flags, FI_COMPLETION | FI_PEEK | FI_CLAIM | FI_DISCARD, message->context);
    return receive<FI_TAGGED>(self, call.on_vector(message->msg_iov, message->iov_count),
                              message->addr, message->tag, message->ignore);
  };
  ops.send = [](fid_ep* self, const void* buffer, size_t size, void* /*descriptor*/, fi_addr_t to,
                uint64_t tag, void* context) {
    return send<FI_TAGGED>(self, Call::plain(0, context).on(buffer, size), to, 0, tag);
  };
  ops.sendv = [](fid_ep* self, const iovec* parts, void** /*descriptors*/, size_t count,
                 fi_addr_t to, uint64_t tag, void* context) {
    return send<FI_TAGGED>(self, Call::plain(0, context).on_vector(parts, count), to, 0, tag);
  };
  ops.sendmsg = [](fid_ep* self, const fi_msg_tagged* message, uint64_t flags) {
    Call call = transmit_message(flags, message->context);
    return send<FI_TAGGED>(self, call.on_vector(message->msg_iov, message->iov_count),
                           message->addr, message->data, message->tag);
  };
  ops.senddata = [](fid_ep* self, const void* buffer, size_t size, void* /*descriptor*/,
                    uint64_t data, fi_addr_t to, uint64_t tag, void* context) {
    return send<FI_TAGGED>(self, Call::plain(with_data, context).on(buffer, size), to, data, tag);
  };
  ops.inject = [](fid_ep* self, const void* buffer, size_t size, fi_addr_t to, uint64_t tag) {
    return send<FI_TAGGED>(self, Call::plain(injected).on(buffer, size), to, 0, tag);
  };
  ops.injectdata = [](fid_ep* self, const void* buffer, size_t size, uint64_t data, fi_addr_t to,
                      uint64_t tag) {
    return send<FI_TAGGED>(self, Call::plain(injected | with_data).on(buffer, size), to, data, tag);
  };
}

// These are the forms that reads and writes share.

template <uint64_t Direction, class Buffer>
ssize_t transfer_buffer(fid_ep* self, Buffer* buffer, size_t size, void* descriptor, fi_addr_t peer,
                        uint64_t offset, uint64_t key, void* context) {
  return transfer<Direction>(self, Call::plain(0, context).on(buffer, size, descriptor),
                             {peer, offset, key});
}

template <uint64_t Direction>
ssize_t transfer_vector(fid_ep* self, const iovec* parts, void** descriptors, size_t count,
                        fi_addr_t peer, uint64_t offset, uint64_t key, void* context) {
  return transfer<Direction>(self, Call::plain(0, context).on_vector(parts, count, descriptors),
                             {peer, offset, key});
}

template <uint64_t Direction>
ssize_t transfer_message(fid_ep* self, const fi_msg_rma* message, uint64_t flags) {
  Call call = transmit_message(flags, message->context);
  call.on_vector(message->msg_iov, message->iov_count, message->desc);
  if (message->rma_iov_count != 1 || message->rma_iov->len < call.buffer.size()) {
    return -FI_EINVAL;
  }
  return transfer<Direction>(
      self, call, {message->addr, message->rma_iov->addr, message->rma_iov->key}, message->data);
}

constexpr void fill(fi_ops_rma& ops) {
  ops.read = transfer_buffer<FI_READ>;
  ops.readv = transfer_vector<FI_READ>;
  ops.readmsg = transfer_message<FI_READ>;
  ops.write = transfer_buffer<FI_WRITE>;
  ops.writev = transfer_vector<FI_WRITE>;
  ops.writemsg = transfer_message<FI_WRITE>;
  ops.writedata = [](fid_ep* self, const void* buffer, size_t size, void* descriptor, uint64_t data,
                     fi_addr_t peer, uint64_t offset, uint64_t key, void* context) {
    return transfer<FI_WRITE>(self, Call::plain(with_data, context).on(buffer, size, descriptor),
                              {peer, offset, key}, data);
  };
  ops.inject = [](fid_ep* self, const void* buffer, size_t size, fi_addr_t peer, uint64_t offset,
                  uint64_t key) {
    return transfer<FI_WRITE>(self, Call::plain(injected).on(buffer, size), {peer, offset, key});
  };
  ops.injectdata = [](fid_ep* self, const void* buffer, size_t size, uint64_t data, fi_addr_t peer,
                      uint64_t offset, uint64_t key) {
    return transfer<FI_WRITE>(self, Call::plain(injected | with_data).on(buffer, size),
                              {peer, offset, key}, data);
  };
}

/// A list of operands, results or comparands. It converts to false unless it has one part.
struct Words {
  explicit operator bool() const { return count == 1; }

  const fi_ioc* parts;
  size_t count;
};
constexpr fi_ioc no_part{};
constexpr Words no_words{&no_part, 1};

ssize_t atomic_vector(fid_ep* self, Call call, Target target, fi_datatype type, fi_op op,
                      Words operands, Words results = no_words, Words comparands = no_words) {
  // A read has no operand, and its list may be empty.
  const Words counted = op == FI_ATOMIC_READ ? results : operands;
  if (!counted || !results || !comparands) {
    return -FI_EINVAL;
  }
  return atomic(self, call.on(counted.parts->addr, counted.parts->count), target, type, op,
                results.parts->addr, comparands.parts->addr);
}

ssize_t atomic_message(fid_ep* self, const fi_msg_atomic* message, uint64_t flags,
                       Words results = no_words, Words comparands = no_words) {
  if (message->rma_iov_count != 1) {
    return -FI_EINVAL;
  }
  return atomic_vector(self, Call::with_flags(flags, transmit_flags, message->context),
                       {message->addr, message->rma_iov->addr, message->rma_iov->key},
                       message->datatype, message->op, {message->msg_iov, message->iov_count},
                       results, comparands);
}

template <uint64_t Flags>
int is_valid_atomic(fid_ep* /*self*/, fi_datatype type, fi_op op, size_t* count) {
  fi_atomic_attr attributes{};
  const int result = query_atomic(type, op, &attributes, Flags);
  *count = attributes.count;
  return result;
}

constexpr void fill(fi_ops_atomic& ops) {
  ops.write = [](fid_ep* self, const void* operand, size_t count, void* /*descriptor*/,
                 fi_addr_t peer, uint64_t offset, uint64_t key, fi_datatype type, fi_op op,
                 void* context) {
    return atomic(self, Call::plain(0, context).on(operand, count), {peer, offset, key}, type, op);
  };
  ops.inject = [](fid_ep* self, const void* operand, size_t count, fi_addr_t peer, uint64_t offset,
                  uint64_t key, fi_datatype type, fi_op op) {
    return atomic(self, Call::plain(injected).on(operand, count), {peer, offset, key}, type, op);
  };
  ops.readwrite = [](fid_ep* self, const void* operand, size_t count, void* /*descriptor*/,
                     void* result, void* /*descriptor*/, fi_addr_t peer, uint64_t offset,
                     uint64_t key, fi_datatype type, fi_op op, void* context) {
    return atomic(self, Call::plain(0, context).on(operand, count), {peer, offset, key}, type, op,
                  result);
  };
  ops.compwrite = [](fid_ep* self, const void* operand, size_t count, void* /*descriptor*/,
                     const void* compare, void* /*descriptor*/, void* result, void* /*descriptor*/,
                     fi_addr_t peer, uint64_t offset, uint64_t key, fi_datatype type, fi_op op,
                     void* context) {
    return atomic(self, Call::plain(0, context).on(operand, count), {peer, offset, key}, type, op,
                  result, compare);
  };
  ops.writev = [](fid_ep* self, const fi_ioc* operands, void** /*descriptors*/, size_t count,
                  fi_addr_t peer, uint64_t offset, uint64_t key, fi_datatype type, fi_op op,
                  void* context) {
    return atomic_vector(self, Call::plain(0, context), {peer, offset, key}, type, op,
                         {operands, count});
  };
  ops.readwritev = [](fid_ep* self, const fi_ioc* operands, void** /*descriptors*/, size_t count,
                      fi_ioc* results, void** /*descriptors*/, size_t result_count, fi_addr_t peer,
                      uint64_t offset, uint64_t key, fi_datatype type, fi_op op, void* context) {
    return atomic_vector(self, Call::plain(0, context), {peer, offset, key}, type, op,
                         {operands, count}, {results, result_count});
  };
  ops.compwritev = [](fid_ep* self, const fi_ioc* operands, void** /*descriptors*/, size_t count,
                      const fi_ioc* comparands, void** /*descriptors*/, size_t comparand_count,
                      fi_ioc* results, void** /*descriptors*/, size_t result_count, fi_addr_t peer,
                      uint64_t offset, uint64_t key, fi_datatype type, fi_op op, void* context) {
    return atomic_vector(self, Call::plain(0, context), {peer, offset, key}, type, op,
                         {operands, count}, {results, result_count}, {comparands, comparand_count});
  };
  ops.writemsg = [](fid_ep* self, const fi_msg_atomic* message, uint64_t flags) {
    return atomic_message(self, message, flags);
  };
  ops.readwritemsg = [](fid_ep* self, const fi_msg_atomic* message, fi_ioc* results,
                        void** /*descriptors*/, size_t result_count, uint64_t flags) {
    return atomic_message(self, message, flags, {results, result_count});
  };
  ops.compwritemsg = [](fid_ep* self, const fi_msg_atomic* message, const fi_ioc* comparands,
                        void** /*descriptors*/, size_t comparand_count, fi_ioc* results,
                        void** /*descriptors*/, size_t result_count, uint64_t flags) {
    return atomic_message(self, message, flags, {results, result_count},
                          {comparands, comparand_count});
  };
  ops.writevalid = is_valid_atomic<0>;
  ops.readwritevalid = is_valid_atomic<FI_FETCH_ATOMIC>;
  ops.compwritevalid = is_valid_atomic<FI_COMPARE_ATOMIC>;
}

template <class Table>
void add_table(Table*& place) {
  static constinit auto table = table_of<Table>([](Table& ops) { fill(ops); });
  place = &table;
}

}  // namespace

void add_operations(fid_ep& endpoint) {
  add_table(endpoint.msg);
  add_table(endpoint.tagged);
  add_table(endpoint.rma);
  add_table(endpoint.atomic);
}

}  // namespace railyard::ofi
