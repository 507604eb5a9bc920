#include "base/errors.hpp"

#include <array>
#include <atomic>
#include <system_error>

namespace railyard {
namespace {

struct Description {
  std::string_view name;
  std::string_view text;
};

// These are in the order of `Errc`. The text serves errors that carry no detail.
constexpr auto descriptions = std::to_array<Description>({
    {"try_again", "the queue is full; try again after the writable event"},
    {"invalid_argument", "an argument is invalid"},
    {"bad_config", "a setting is invalid"},
    {"too_large", "the message is too large for the peer; raise its max-message-size, or use put"},
    {"no_device", "there is no such device"},
    {"in_use", "the resource is in use"},
    {"no_memory", "out of memory"},
    {"system", "the operating system refused"},
    {"unreachable", "the peer cannot be reached"},
    {"auth_failed", "the cluster keys differ; give both nodes the same key file"},
    {"incompatible", "the peer is incompatible"},
    {"peer_limit", "the peer limit is reached; raise max-peers"},
    {"rejected", "the peer rejected the session"},
    {"peer_lost", "the peer is lost; connect again"},
    {"peer_restarted", "the peer has restarted; connect again"},
    {"closed", "the session is closed; connect again"},
    {"shut_down", "the node has shut down"},
    {"timed_out", "the deadline passed"},
    {"cancelled", "the operation was cancelled"},
    {"protocol", "the peer broke the protocol"},
    {"unknown_handler", "the peer has no handler with this number; register one there"},
    {"no_reply", "the peer's handler dropped the call without replying"},
    {"application", "the peer's handler failed the call"},
    {"bad_key", "the key is revoked, or its region deregistered; ask the owner for a new key"},
    {"stale_key", "the key is from another node or an earlier run; ask the peer for a new key"},
    {"out_of_range", "the range lies outside the region or key; check its offset and size"},
    {"access_denied", "the key lacks the right to do this; ask the owner for one that has it"},
    {"would_deadlock", "a blocking call was made inside a callback; use the asynchronous form"},
    {"mapping_failed",
     "a NIC or a GPU could not reach the memory, here or at the peer; check that it is still "
     "allocated, and both nodes' gpu-memory"},
    {"handler_threw", "the peer's handler threw an exception; see the peer's log"},
    {"truncated", "the message was longer than the buffer of its receive; post a longer one"},
});
static_assert(descriptions.size() == static_cast<std::size_t>(Errc::truncated));

const Description& describe(Errc code) {
  return descriptions.at(static_cast<std::size_t>(code) - 1);
}

}  // namespace

std::string_view to_string(Errc code) { return describe(code).name; }

Errc errc_from_wire(unsigned value) {
  // A peer must not be able to make a final error look like "try again".
  const bool known = value > static_cast<unsigned>(Errc::try_again) && value <= descriptions.size();
  return known ? static_cast<Errc>(value) : Errc::protocol;
}

struct RAILYARD_LOCAL Error::Detail {
  static Detail& at(Word word) {
    static_assert(alignof(Detail) > (detail_bit | outcome_mask));
    return *reinterpret_cast<Detail*>(word & ~(detail_bit | outcome_mask));
  }

  const Errc code;
  const std::uint32_t application_code;
  const std::string text;
  std::atomic<std::size_t> references = 1;
};

Error::Error(Errc code, std::string detail, std::uint32_t application_code)
    : word_(reinterpret_cast<Word>(new Detail{code, application_code, std::move(detail)}) |
            detail_bit) {}

void Error::retain(Word word) noexcept {
  Detail::at(word).references.fetch_add(1, std::memory_order_relaxed);
}

void Error::release(Word word) noexcept {
  if (Detail::at(word).references.fetch_sub(1, std::memory_order_acq_rel) == 1) {
    delete &Detail::at(word);
  }
}

Errc Error::code_of(Word word) noexcept { return Detail::at(word).code; }

std::uint32_t Error::application_code() const noexcept {
  return has_detail() ? Detail::at(word_).application_code : 0;
}

std::string_view Error::detail() const noexcept {
  return has_detail() && !Detail::at(word_).text.empty() ? Detail::at(word_).text
                                                         : describe(code()).text;
}

std::string Error::message() const {
  switch (outcome()) {
    case Outcome::not_delivered:
      return fmt::format("{} (not delivered)", detail());
    case Outcome::unknown:
      return fmt::format("{} (outcome unknown)", detail());
    default:
      return std::string(detail());
  }
}

std::string errno_text(int number) { return std::generic_category().message(number); }

Error system_error(std::string_view action, int number) {
  const bool descriptors = number == EMFILE || number == ENFILE;
  return fail(number == ENOMEM ? Errc::no_memory : Errc::system, "cannot {}: {}{}", action,
              errno_text(number), descriptors ? "; raise the descriptor limit (ulimit -n)" : "");
}

}  // namespace railyard
