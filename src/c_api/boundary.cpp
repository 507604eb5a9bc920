#include "c_api/boundary.hpp"

#include <cstdlib>

namespace railyard::c {
namespace {

static_assert(RY_TRUNCATED == static_cast<int>(Errc::truncated));
static_assert(RY_OUTCOME_DELIVERED == static_cast<int>(Outcome::delivered));
static_assert(RY_SMALL_MESSAGE_SIZE == small_message_size &&
              RY_MAX_MESSAGE_SIZE == max_message_size && RY_MAX_GREETING_SIZE == max_greeting_size);

/// Holds a `Status`, whose zero is a success. It has no destructor, since an exit handler may fail
/// a call after the thread's destructors have run.
alignas(Status) constinit thread_local std::array<std::byte, sizeof(Status)> last_error{};

Status& last_status() { return *std::launder(reinterpret_cast<Status*>(last_error.data())); }

struct LastErrorCleaner {
  LastErrorCleaner() = default;
  LastErrorCleaner(const LastErrorCleaner&) = delete;
  LastErrorCleaner& operator=(const LastErrorCleaner&) = delete;
  ~LastErrorCleaner() { last_status() = Status(); }
};

/// One allocation for a result and all that it points to, so that `ry_free` frees any kind.
class ResultBlock {
 public:
  explicit ResultBlock(std::size_t size) : next_(static_cast<char*>(std::calloc(size, 1))) {
    if (next_ == nullptr) {
      throw std::bad_alloc();
    }
  }

  /// Structures come first, to stay aligned.
  template <class Struct>
  Struct* add(std::size_t count = 1) {
    return reinterpret_cast<Struct*>(std::exchange(next_, next_ + count * sizeof(Struct)));
  }
  char* add(std::string_view text) {
    std::ranges::copy(text, next_);
    return std::exchange(next_, next_ + text.size() + 1);
  }

 private:
  char* next_;
};

std::size_t room_for(std::initializer_list<std::string_view> texts) {
  std::size_t size = 0;
  for (const std::string_view text : texts) {
    size += text.size() + 1;
  }
  return size;
}

}  // namespace

[[gnu::noinline]] ry_status record(const Error& error) noexcept {
  thread_local const LastErrorCleaner cleaner;
  last_status() = error;
  return static_cast<ry_status>(error.code());
}

[[gnu::noinline]] ry_status record_exception() noexcept {
  try {
    try {
      throw;
    } catch (const BadResultAccess& failure) {
      return record(failure.error());
    } catch (const std::bad_alloc&) {
      return record(Errc::no_memory);
    } catch (const std::logic_error& failure) {
      return record(Error(Errc::invalid_argument, failure.what()));
    } catch (const std::exception& failure) {
      return record(Error(Errc::system, failure.what()));
    }
  } catch (...) {
    return record(Errc::system);
  }
}

[[gnu::noinline]] void refuse(const char* complaint) {
  throw BadResultAccess(Error(Errc::invalid_argument, complaint));
}

std::size_t size_of_struct(const void* given) {
  constexpr std::size_t largest = 4096;
  const std::size_t size = *static_cast<const std::size_t*>(require(given));
  if (size < sizeof size || size > largest || size % sizeof size != 0) {
    refuse("a structure's struct_size is wrong; zero the structure, and set that to its sizeof");
  }
  return size;
}

void refuse_unknown_fields(const void* given, std::size_t known) {
  const Bytes bytes = bytes_at(given, size_of_struct(given));
  if (std::ranges::any_of(bytes.subspan(std::min(known, bytes.size())),
                          [](std::byte byte) { return byte != std::byte{0}; })) {
    refuse("a structure uses a field that this release lacks; upgrade the library");
  }
}

void put(char** to, std::string_view text) { *to = ResultBlock(text.size() + 1).add(text); }

void put(ry_session_info** to, const SessionInfo& info) {
  ResultBlock block(sizeof **to + room_for({info.peer, info.peer_name, info.local_nid,
                                            info.peer_nid, info.driver}));
  *to = block.add<ry_session_info>();
  **to = {.struct_size = sizeof **to,
          .peer = block.add(info.peer),
          .peer_name = block.add(info.peer_name),
          .peer_incarnation = info.peer_incarnation,
          .peer_worker = info.peer_worker,
          .peer_workers = info.peer_workers,
          .local_nid = block.add(info.local_nid),
          .peer_nid = block.add(info.peer_nid),
          .driver = block.add(info.driver),
          .encrypted = info.encrypted};
}

void put(ry_peer_info** to, const PeerInfo& info) {
  std::size_t size = sizeof **to + room_for({info.name, info.address});
  for (const PeerInfo::Rail& rail : info.rails) {
    size += sizeof(ry_peer_rail) + room_for({rail.nid, rail.driver});
  }
  ResultBlock block(size);
  *to = block.add<ry_peer_info>();
  auto* next = block.add<ry_peer_rail>(info.rails.size());
  **to = {.struct_size = sizeof **to,
          .incarnation = info.incarnation,
          .name = block.add(info.name),
          .address = block.add(info.address),
          .oldest_version = info.oldest_version,
          .newest_version = info.newest_version,
          .workers = info.workers,
          .rails = info.rails.empty() ? nullptr : next};
  for (const PeerInfo::Rail& rail : info.rails) {
    *next = {.struct_size = sizeof *next,
             .nid = block.add(rail.nid),
             .driver = block.add(rail.driver),
             .up = rail.up,
             .next = &rail == &info.rails.back() ? nullptr : next + 1};
    ++next;
  }
}

}  // namespace railyard::c

using namespace railyard;
using namespace railyard::c;

extern "C" {

void ry_free(void* result) { std::free(result); }

const char* ry_status_name(ry_status status) {
  if (status <= RY_OK || status > RY_TRUNCATED) {
    return status == RY_OK ? "ok" : "unknown";
  }
  return to_string(static_cast<Errc>(status)).begin();  // The names are literals.
}

const ry_error* ry_last_error() {
  return last_status() ? nullptr : handle_to(last_status().error());
}

ry_status ry_error_code(const ry_error* error) {
  return error != nullptr ? static_cast<ry_status>(pointer_to(error)->code()) : RY_OK;
}

ry_outcome ry_error_outcome(const ry_error* error) {
  return error != nullptr ? static_cast<ry_outcome>(pointer_to(error)->outcome()) : RY_OUTCOME_NONE;
}

uint32_t ry_error_application_code(const ry_error* error) {
  return error != nullptr ? pointer_to(error)->application_code() : 0;
}

const char* ry_error_detail(const ry_error* error) {
  return error != nullptr ? pointer_to(error)->detail().begin() : "";  // A NUL always follows it.
}

ry_deadline ry_after(int64_t nanoseconds) {
  const ry_deadline now = Clock::now().time_since_epoch().count();
  return now + std::clamp<ry_deadline>(nanoseconds, 0, RY_NO_DEADLINE - now);
}

ry_status ry_set_log_level(int level) {
  return guard([&] { set_log_level(enumerator(level, LogLevel::error)); });
}

ry_status ry_set_log_sink(void (*sink)(void*, int, const char*), void* context) {
  const auto forward = [sink, context](LogLevel level, std::string_view line) {
    sink(context, static_cast<int>(level), std::string(line).c_str());
  };
  return guard([&] { set_log_sink(sink != nullptr ? LogSink(forward) : LogSink()); });
}

}  // extern "C"
