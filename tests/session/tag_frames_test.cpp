// Tagged messages frame by frame: their bytes, and what a peer that ignores the rules can do.

#include "session/rig.hpp"

namespace railyard::test {
namespace {

Buffer tagged_record(wire::RecordType type, Tag tag, Bytes body) {
  const wire::Record record{static_cast<std::uint32_t>(body.size()), 0, type, 0};
  return Encoder().put(record).put(tag).put(std::uint64_t{0}).append(body).take();
}

Config with_no_budget() {
  Config config;
  must(config.set("receive-budget", "64K"));
  must(config.set("credits", "16"));
  return config;
}

/// Sends unexpected messages until the session asks for a pause.
void flood_until_told(ScriptedSession& rig) {
  for (int count = 0; count < 100; ++count) {
    rig.say(wire::Kind::messages, tagged_record(wire::RecordType::tagged, 1, Buffer(8 * kib)));
    if (rig.heard(wire::Kind::tag_pause)) {
      return;
    }
  }
  FAIL() << "the peer was never paused";
}

TEST(TagFrames, AnEightByteMessageIsThisRecord) {
  const ScriptedSession rig;
  must(rig.session.send_tagged({0x0201, as_bytes("ABCDEFGH"), 0x0403}));
  using namespace std::string_view_literals;
  EXPECT_EQ(as_text(rig.heard(wire::Kind::messages).value_or(Buffer())),
            "\x08\0\0\0\0\0\x08\0"  // size, handler, type
            "\1\2\0\0\0\0\0\0"      // tag
            "\3\4\0\0\0\0\0\0"      // data
            "ABCDEFGH"sv);
}

TEST(TagFrames, AProbeWhoseDeadlineHasPassedMissesWhatTheNextPollBrings) {
  ScriptedSession rig;
  const auto probe = [&] {
    std::optional<Status> result;
    ReceiveHandler on_done = [&](const Status& status, const Envelope&) { result = status; };
    must(rig.host->receives().submit(
        {.kind = Receive::Kind::probe, .on_done = &on_done, .deadline = Deadline{}}));
    rig.until([&] { return result.has_value(); });
    return result.value();
  };
  rig.port->incoming.push_back(
      rig.frame(wire::Kind::messages, tagged_record(wire::RecordType::tagged, 0, {})));
  EXPECT_THAT(probe(), FailsWith(Errc::timed_out));
  EXPECT_THAT(probe(), Succeeds());
}

TEST(TagFrames, APeerThatDoesNotPauseRunsOutOfCredits) {
  ScriptedSession rig(with_no_budget());
  flood_until_told(rig);
  for (unsigned count = 0; count <= wire::base_credits; ++count) {
    rig.say(wire::Kind::messages, tagged_record(wire::RecordType::tagged, 1, {}));
  }
  EXPECT_THAT(rig.session.status(), FailsWith(Errc::protocol, "credit limit"));
}

TEST(TagFrames, APeerThatOnlySaysThatItHasPausedIsCutOff) {
  ScriptedSession rig(with_no_budget());
  flood_until_told(rig);
  rig.say(wire::Kind::tag_paused);
  for (unsigned count = 0; count <= 16; ++count) {
    EXPECT_THAT(rig.session.status(), Succeeds());
    rig.say(wire::Kind::messages, tagged_record(wire::RecordType::tagged, 1, Buffer(8 * kib)));
  }
  EXPECT_THAT(rig.session.status(), FailsWith(Errc::protocol, "had paused"));
}

TEST(TagFrames, UnexpectedOffersAreBounded) {
  ScriptedSession rig;
  const Buffer offer =
      tagged_record(wire::RecordType::tag_offer, 1, bytes_of(wire::TagOffer{1, mib, {}}));
  for (unsigned count = 0; count < wire::max_tag_offers; ++count) {
    rig.say(wire::Kind::messages, offer);
  }
  EXPECT_THAT(rig.session.status(), Succeeds());
  rig.say(wire::Kind::messages, offer);
  EXPECT_THAT(rig.session.status(), FailsWith(Errc::protocol, "one too many"));
}

TEST(TagFrames, ARecordThatIsCutShortEndsTheSession) {
  ScriptedSession rig;
  const Buffer whole = tagged_record(wire::RecordType::tagged, 1, {});
  rig.say(wire::Kind::messages, Bytes(whole).first(whole.size() - 1));
  EXPECT_THAT(rig.session.status(), FailsWith(Errc::protocol, "past the end"));
}

}  // namespace
}  // namespace railyard::test
