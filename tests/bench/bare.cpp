// For tools/compare: what two cores do with no library, in the fastest of a few ways. A receiver
// reads every cache line of every payload. Each direction of a ping-pong counts as a message.
//
//   bare line|memcpy|ring-lat|ring-stream|socket-lat|socket-stream BYTES SECONDS

#include <arpa/inet.h>
#include <netinet/tcp.h>

#include <map>

#include "base/cpu.hpp"
#include "bench/process_pair.hpp"

namespace railyard::bench {
namespace {

using Stamp = std::atomic_ref<std::uint64_t>;

constexpr std::size_t kib = 1024;
constexpr std::size_t prefetch_distance = 12 * line_size;

Stamp stamp_at(std::byte* address) { return Stamp(*reinterpret_cast<std::uint64_t*>(address)); }

/// A constant size makes the copy of a word one instruction.
void copy(std::byte* to, std::span<const std::byte> from) {
  if (from.size() == sizeof(std::uint64_t)) {
    std::memcpy(to, from.data(), sizeof(std::uint64_t));
  } else {
    std::memcpy(to, from.data(), from.size());
  }
}

/// `channel` has `send()` and `receive()`, each for one message.
template <class Channel>
void repeat(Channel& channel, bool is_client, bool echoes, std::uint64_t count) {
  for (; count > 0; --count) {
    is_client ? channel.send() : channel.receive();
    if (echoes) {
      is_client ? channel.receive() : channel.send();
    }
  }
}

[[noreturn]] void line(std::size_t /*size*/, double seconds) {
  std::byte* const lines = map_memory(2 * false_sharing_range, MAP_SHARED).data();
  ProcessPair pair;
  struct {
    Stamp ours;
    Stamp theirs;
    std::uint64_t sent = 0;
    std::uint64_t received = 0;

    void send() { ours.store(++sent, std::memory_order_release); }
    void receive() {
      for (++received; theirs.load(std::memory_order_acquire) != received;) {
      }
    }
  } channel{stamp_at(lines + (pair.is_client() ? 0 : false_sharing_range)),
            stamp_at(lines + (pair.is_client() ? false_sharing_range : 0))};
  const auto run = [&](std::uint64_t count) { repeat(channel, pair.is_client(), true, count); };
  pair.report_best({{"a line each way", run}}, seconds, 2);
  pair.exit();
}

/// The limit of a put into mapped memory, which nobody reads.
[[noreturn]] void one_copy(std::size_t size, double seconds) {
  const std::span to = map_memory(size, MAP_SHARED);
  ProcessPair pair;
  const std::span from = map_memory(size, MAP_PRIVATE);
  const auto run = [&](std::uint64_t count) {
    for (; pair.is_client() && count > 0; --count) {
      copy(to.data(), from);
      asm volatile("" : : : "memory");
    }
  };
  pair.report_best({{"memcpy", run}}, seconds, 1);
  pair.exit();
}

enum class Stores : std::uint8_t { memcpy, by_line, streaming };
constexpr std::array store_names{"memcpy", "plain stores", "streaming stores"};

struct RingShape {
  std::size_t capacity = 0;
  std::size_t header = 0;  ///< The bytes before a slot's payload, which begin with its stamp.
  std::size_t piece = 0;   ///< A longer message takes several slots, and is read as they arrive.
  std::size_t slot = 0;
  Stores stores = Stores::memcpy;
  /// The reader stays well behind the writer, so that both can fetch lines ahead of time.
  bool backs_off = false;

  [[nodiscard]] std::size_t slots() const { return capacity / slot; }
  [[nodiscard]] std::string name() const {
    return std::to_string(capacity / kib) + " KiB in slots of " + std::to_string(slot) + " B, " +
           store_names.at(static_cast<std::size_t>(stores)) + (backs_off ? ", backing off" : "");
  }
};

std::vector<RingShape> shapes_for(std::size_t size, bool echoes) {
  const auto round_up = [](std::size_t bytes, std::size_t unit) {
    return (bytes + unit - 1) / unit * unit;
  };
  std::vector<RingShape> shapes;
  const auto add = [&](RingShape shape) {
    shapes.push_back(shape);
    if (!echoes && size <= 4 * kib && shape.stores != Stores::streaming) {
      shape.backs_off = true;
      shapes.push_back(shape);
    }
  };
  constexpr std::size_t word = sizeof(std::uint64_t);
  if (size < 4 * line_size) {
    add({256 * kib, word, size, round_up(word + size, 2 * word)});
    add({256 * kib, word, size, round_up(word + size, line_size)});
    return shapes;
  }
  for (const std::size_t longest : {4 * kib, 64 * kib}) {
    const std::size_t piece = std::min(size, longest);
    const std::size_t slot = line_size + round_up(piece, line_size);
    add({256 * kib, line_size, piece, slot});
    add({4096 * kib, line_size, piece, slot});
    if (size % line_size == 0) {
      add({4096 * kib, line_size, piece, slot, Stores::by_line});
      add({4096 * kib, line_size, piece, slot, Stores::streaming});
    }
    if (piece == size) {
      break;
    }
  }
  return shapes;
}

/// One process's view of a ring in each direction.
class Rings {
 public:
  static std::size_t footprint(const RingShape& shape) {
    return 2 * (false_sharing_range + shape.capacity + prefetch_distance);
  }

  Rings(const RingShape& shape, std::span<std::byte> memory, bool is_client,
        std::span<const std::byte> payload)
      : shape_(shape),
        slots_(shape.slots()),
        payload_(payload),
        out_(memory.data() + (is_client ? 0 : memory.size() / 2), shape),
        in_(memory.data() + (is_client ? memory.size() / 2 : 0), shape) {}

  void send() {
    for (std::size_t offset = 0; offset < payload_.size(); offset += shape_.piece) {
      while (out_.count - out_.freed == slots_) {
        out_.freed = stamp_at(out_.shared_freed).load(std::memory_order_acquire);
      }
      std::byte* const slot = out_.advance(shape_.slot);
      if (shape_.backs_off) {
        for_each_line_ahead(slot, prefetch_for_write);
      }
      fill(slot + shape_.header, piece_at(offset));
      stamp_at(slot).store(out_.count, std::memory_order_release);
    }
  }

  void receive() {
    for (std::size_t offset = 0; offset < payload_.size(); offset += shape_.piece) {
      std::byte* const slot = in_.advance(shape_.slot);
      while (stamp_at(slot).load(std::memory_order_acquire) != in_.count) {
      }
      if (shape_.backs_off) {
        keep_distance();
        for_each_line_ahead(slot, [](const void* line) { __builtin_prefetch(line); });
      }
      read_every_line({slot + shape_.header, piece_at(offset).size()});
      if (in_.count - in_.freed > slots_ / 4) {
        in_.freed = in_.count;
        stamp_at(in_.shared_freed).store(in_.freed, std::memory_order_release);
      }
    }
  }

 private:
  struct Cursor {
    Cursor(std::byte* memory, const RingShape& shape)
        : shared_freed(memory),
          first(memory + false_sharing_range),
          end(first + shape.slots() * shape.slot),
          next(first) {}

    std::byte* advance(std::size_t slot_size) {
      std::byte* const slot = next;
      next = slot + slot_size == end ? first : slot + slot_size;
      ++count;
      return slot;
    }

    std::byte* shared_freed;
    std::byte* first;
    std::byte* end;
    std::byte* next;
    std::uint64_t count = 0;
    std::uint64_t freed = 0;
  };

  /// Now and then the reader looks ahead, and pauses if the writer has not got that far.
  void keep_distance() {
    if (in_.count < next_look_ahead_) [[likely]] {
      return;
    }
    const std::size_t stride = 16 * kib / shape_.slot;
    next_look_ahead_ = in_.count + stride;
    const std::uint64_t ahead = in_.count + 2 * stride;
    if (stamp_at(in_.first + (ahead - 1) % slots_ * shape_.slot) != ahead) {
      const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(10);
      while (std::chrono::steady_clock::now() < end) {
      }
    }
  }

  template <class Prefetch>
  void for_each_line_ahead(const std::byte* slot, Prefetch prefetch) const {
    for (std::size_t offset = 0; offset < shape_.slot; offset += line_size) {
      prefetch(slot + prefetch_distance + offset);
    }
  }

  void fill(std::byte* to, std::span<const std::byte> piece) const {
    if (shape_.stores == Stores::memcpy) {
      copy(to, piece);
    } else if (shape_.stores == Stores::by_line) {
      for (std::size_t done = 0; done < piece.size(); done += line_size) {
        std::memcpy(to + done, &piece[done], line_size);
        asm volatile("");  // The compiler must not turn the loop back into one memcpy.
      }
    } else {
      for (std::size_t done = 0; done < piece.size(); done += line_size) {
        stream_line(to + done, &piece[done]);
      }
      flush_device_writes();
    }
  }

  [[nodiscard]] std::span<const std::byte> piece_at(std::size_t offset) const {
    return payload_.subspan(offset, std::min(shape_.piece, payload_.size() - offset));
  }

  RingShape shape_;
  std::size_t slots_;
  std::span<const std::byte> payload_;
  Cursor out_;
  Cursor in_;
  std::uint64_t next_look_ahead_ = 0;
};

template <bool echoes>
[[noreturn]] void on_rings(std::size_t size, double seconds) {
  std::vector<std::pair<RingShape, std::span<std::byte>>> layouts;
  for (const RingShape& shape : shapes_for(size, echoes)) {
    layouts.emplace_back(shape, map_memory(Rings::footprint(shape), MAP_SHARED));
  }
  ProcessPair pair;
  const std::span payload = map_memory(size, MAP_PRIVATE);
  const bool is_client = pair.is_client();
  std::vector<Method> methods;
  methods.reserve(layouts.size());
  for (const auto& [shape, memory] : layouts) {
    read_every_line(memory);  // A fork does not copy the page tables of shared memory.
    methods.push_back({shape.name(), [is_client, rings = Rings(shape, memory, is_client, payload)](
                                         std::uint64_t count) mutable {
                         Rings local = rings;  // The compiler can keep a local one in registers.
                         repeat(local, is_client, echoes, count);
                         rings = local;
                       }});
  }
  pair.report_best(methods, seconds, echoes ? 2 : 1);
  pair.exit();
}

/// Both ends of a connection over loopback.
std::array<int, 2> connected_sockets() {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* const name = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const int listener = ::socket(AF_INET, SOCK_STREAM, 0);
  const int client = ::socket(AF_INET, SOCK_STREAM, 0);
  check_system(::bind(listener, name, length) == 0 && ::listen(listener, 1) == 0 &&
                   ::getsockname(listener, name, &length) == 0 &&
                   ::connect(client, name, length) == 0,
               "connect over loopback");
  const std::array ends{client, ::accept(listener, nullptr, nullptr)};
  for (const int end : ends) {
    const int on = 1;
    check_system(::setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "setsockopt");
  }
  return ends;
}

/// One end of a connection, which spins instead of sleeping.
struct Socket {
  int descriptor = -1;
  std::span<std::byte> outgoing;
  std::span<std::byte> incoming;  ///< Room for many short messages, or for one long one.
  std::size_t unread = 0;         ///< The bytes of later messages that the last call brought.

  static std::size_t moved(ssize_t result) {
    check_system(result > 0 || (result < 0 && errno == EAGAIN), "use the socket");
    return static_cast<std::size_t>(std::max<ssize_t>(result, 0));
  }

  void send() const {
    for (std::size_t done = 0; done < outgoing.size();) {
      done += moved(::send(descriptor, &outgoing[done], outgoing.size() - done, MSG_DONTWAIT));
    }
  }

  void receive() {
    if (unread < outgoing.size()) {
      const std::size_t start = unread;
      while (unread < outgoing.size()) {
        unread +=
            moved(::recv(descriptor, &incoming[unread], incoming.size() - unread, MSG_DONTWAIT));
      }
      read_every_line(incoming.subspan(start, unread - start));
    }
    unread -= outgoing.size();
  }
};

template <bool echoes>
[[noreturn]] void on_sockets(std::size_t size, double seconds) {
  const std::array ends = connected_sockets();
  ProcessPair pair;
  Socket socket{.descriptor = ends.at(pair.is_client() ? 0 : 1),
                .outgoing = map_memory(size, MAP_PRIVATE),
                .incoming = map_memory(std::max(size, 64 * kib), MAP_PRIVATE)};
  const auto run = [&](std::uint64_t count) { repeat(socket, pair.is_client(), echoes, count); };
  pair.report_best({{"send and recv", run}}, seconds, echoes ? 2 : 1);
  pair.exit();
}

}  // namespace
}  // namespace railyard::bench

int main(int argc, char** argv) try {
  using namespace railyard::bench;
  const std::map<std::string_view, void (*)(std::size_t, double)> tests{
      {"line", line},
      {"memcpy", one_copy},
      {"ring-lat", on_rings<true>},
      {"ring-stream", on_rings<false>},
      {"socket-lat", on_sockets<true>},
      {"socket-stream", on_sockets<false>}};
  if (argc != 4 || !tests.contains(argv[1]) || std::stoul(argv[2]) == 0) {
    throw std::runtime_error(
        "usage: bare line|memcpy|ring-lat|ring-stream|socket-lat|socket-stream BYTES SECONDS");
  }
  tests.at(argv[1])(std::stoul(argv[2]), std::stod(argv[3]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
