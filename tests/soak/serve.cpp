#include "soak/serve.hpp"

#include <array>

#include "soak/slots.hpp"

namespace railyard::soak {
namespace {

struct Guest {
  Guest(Node& node, std::uint64_t first) : slots(node, (first & 2U) != 0), next(first) {}

  Slots slots;
  std::uint64_t next;
  std::array<std::uint64_t, slot_count> puts{};
};

Guest& guest_of(const Message& message) {
  auto* const guest = static_cast<Guest*>(message.session().user_data());
  require(guest != nullptr, "a message came before its session's first, or after its end");
  return *guest;
}

std::uint64_t take_numbered(const Message& message) {
  Guest& guest = guest_of(message);
  require(holds(message.payload(), guest.next), "a message was lost, repeated, moved or changed");
  return guest.next++;
}

}  // namespace

void serve(Node& node, const Worker& worker) {
  // A reply can fail only with its session, and tools/soak judges those at the caller.
  worker.on_call(open_id, [&node](const Message& request, Responder responder) {
    require(request.session().user_data() == nullptr, "a session's first call came twice");
    const auto guest = std::make_shared<Guest>(node, value_in<std::uint64_t>(request.payload()));
    request.session().set_user_data(guest);
    std::ignore = responder.reply(guest->slots.region().key().encoded());
  });
  worker.on_call(numbered_id, [room = std::vector<std::byte>(slot_size)](
                                  const Message& request, Responder responder) mutable {
    std::ignore = responder.reply(fill(room, ~take_numbered(request)));
  });
  worker.on_message(numbered_id, [](const Message& message) { take_numbered(message); });
  worker.on_message(written_id, [](const Message& message) {
    Guest& guest = guest_of(message);
    const auto written = value_in<Written>(message.payload());
    require(guest.puts.at(written.slot)++ == written.earlier_puts,
            "a notification was lost or repeated");
    require(holds(guest.slots[written.slot].first(size_for(written.number)), written.number),
            "a put's bytes were wrong at its notification");
  });
}

}  // namespace railyard::soak
