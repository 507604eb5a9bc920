// The ends of a copy, given requests that `railyard cp` would never make, and the client, given a
// listing that railyardd would never send.

#include <filesystem>
#include <fstream>
#include <functional>

#include <railyard/railyard.hpp>

#include "files/client.hpp"
#include "files/server.hpp"
#include "support/expect.hpp"
#include "support/scratch.hpp"

namespace railyard::files {
namespace {

namespace fs = std::filesystem;
using test::FailsWith;
using test::must;
using test::Succeeds;

auto refused(const char* text) { return FailsWith(Errc::application, text); }

Node start_node() {
  Config config;
  must(config.set("no-auth", "true"));
  must(config.set("net", "tcp0(lo)"));
  return must(Node::start(config));
}

Entry file(std::string path, std::uint64_t size = 0) {
  return {.kind = Kind::file, .mode = 0644, .size = size, .path = std::move(path)};
}
Entry directory(std::string path) {
  return {.kind = Kind::directory, .mode = 0755, .path = std::move(path)};
}
Entry link(std::string path, std::string target) {
  return {.kind = Kind::link, .path = std::move(path), .text = std::move(target)};
}

Buffer encoded(const Page& page) {
  Encoder entries;
  for (const Entry& entry : page) {
    append_entry(entries, entry);
  }
  return encode_page(page.size(), entries.bytes());
}

Buffer with_data(const Extent& extent, std::string_view data) {
  return Encoder().append(encode(Extents{extent})).append(as_bytes(data)).take();
}

class Files : public testing::Test {
 protected:
  Files() {
    fs::create_directory(top);
    std::ofstream(top / "old") << "0123456789";
    must(exports.add("dir=" + top.string() + ",rw"));
    must(exports.add("ram=mem:4K"));
    must(exports.allocate(server));
    must(server.launch([this](const Worker& launched) { file_server.install(launched); }));
  }
  void TearDown() override {
    (void)client.shutdown(Clock::now());
    (void)server.shutdown(Clock::now());
  }

  Result<Payload> call(HandlerId handler, Bytes body = {}) const {
    return session.call_and_wait(handler, seal(body).bytes, after(std::chrono::minutes(1)));
  }
  /// Calls all but the last, which must succeed, and returns what the last gives.
  using Calls = std::vector<std::pair<HandlerId, Buffer>>;
  Result<Payload> last_of(const Calls& calls) const {
    for (const auto& [handler, body] : std::span(calls).first(calls.size() - 1)) {
      must(call(handler, body));
    }
    return call(calls.back().first, calls.back().second);
  }
  Result<Payload> after_listing_old(HandlerId handler, const Buffer& body) const {
    return last_of({{handler::begin, encode(Begin{false, false, "dir", "old"})},
                    {handler::list, {}},
                    {handler, body}});
  }
  Result<Payload> after_offering(const Page& page, const Calls& more = {},
                                 const char* path = "new") const {
    Calls calls = {{handler::begin, encode(Begin{true, true, "dir", path, "name"})},
                   {handler::offer, encoded(page)}};
    calls.insert(calls.end(), more.begin(), more.end());
    return last_of(calls);
  }

  test::Scratch scratch;
  fs::path top = scratch.path() + "/export";
  Exports exports;
  Node server = start_node();
  Server file_server{exports};
  Node client = start_node();
  Worker worker = must(client.attach(Pinning::leave));
  Session session = must(worker.connect(server.address()));
};

TEST_F(Files, RefuseEveryRequestThatIsCutShort) {
  const Calls writing = {{handler::begin, encode(Begin{true, false, "dir", "new", "name"})},
                         {handler::offer, encoded({file("", 2)})},
                         {handler::write, with_data({0, 2, 0}, "ab")}};
  const Calls reading = {{handler::begin, encode(Begin{false, false, "dir", "old"})},
                         {handler::list, {}},
                         {handler::digest, encode(Extents{{0, 2, 0}})},
                         {handler::read, encode(Extents{{0, 2, 0}})}};
  for (const Calls& whole : {writing, reading}) {
    for (auto last = whole.begin(); last != whole.end(); ++last) {
      Calls calls(whole.begin(), last + 1);
      for (Buffer& body = calls.back().second; !body.empty();) {
        body.pop_back();
        ASSERT_THAT(last_of(calls), refused("malformed")) << last->first;
      }
    }
    for (auto [handler, body] : whole) {
      body.resize(body.size() + 5);  // the fields of a later release
      EXPECT_THAT(call(handler, body), Succeeds()) << handler;
    }
    must(call(handler::finish));
  }
}

TEST_F(Files, RefuseALaterRelease) {
  EXPECT_THAT(call(handler::begin, bytes_of(protocol_version + 1)), refused("upgrade"));
  EXPECT_THAT(call(handler::begin, Encoder().put(protocol_version).put(0x100U).bytes()),
              refused("upgrade"));
}

TEST_F(Files, RefuseEveryDamagedByte) {
  const Packet packet = seal(encode(Begin{false, false, "dir", "old"}));
  for (std::size_t place = 0; place < packet.bytes.size(); ++place) {
    Buffer damaged(packet.bytes.begin(), packet.bytes.end());
    damaged[place] ^= std::byte{1};
    ASSERT_THAT(session.call_and_wait(handler::begin, damaged), refused("checksum"));
  }
  EXPECT_THAT(call(handler::write, Buffer(max_packet_size)), refused("size of a packet"));
}

TEST_F(Files, RefuseCallsOutOfTurn) {
  for (HandlerId id = handler::list; id <= handler::finish; ++id) {
    EXPECT_THAT(call(id), refused("no copy")) << id;
  }
  EXPECT_THAT(after_listing_old(handler::write, with_data({0, 1, 0}, "x")), refused("no copy"));
  EXPECT_THAT(after_offering({file("")}, {{handler::read, {}}}), refused("no copy"));
  EXPECT_THAT(after_offering({}, {{handler::finish, {}}}), refused("nothing was listed"));
}

TEST_F(Files, RefuseOddNames) {
  EXPECT_THAT(call(handler::begin, encode(Begin{false, false, "dir", std::string("old\0er", 6)})),
              refused("malformed"));
  for (const char* const name : {"../new", "", "..", "a/b"}) {
    EXPECT_THAT(call(handler::begin, encode(Begin{true, false, "dir", "", name})),
                refused("malformed"));
  }
  EXPECT_THAT(after_offering({file("")}, {}, ".railyard-0123456789abcdef.part"),
              refused("unfinished"));
}

TEST_F(Files, RefuseAListingThatLeadsOut) {
  for (const Entry& entry :
       {file(".."), file("../x"), file("/x"), file("a/../../x"), file("a//x"), file("a/"),
        file("."), file(std::string("x\0y", 3)), file(".railyard-0123456789abcdef.part"),
        file("x", UINT64_MAX), link("", "x"), link("x", ""), link("x", "/etc"), link("x", ".."),
        link("a/x", "../.."), link("a/x", "y/.."), Entry{.kind = Kind{9}, .path = "x"}}) {
    EXPECT_THAT(after_offering({directory(""), directory("a"), entry}), refused("malformed"))
        << entry.path << " " << entry.text;
  }
}

TEST_F(Files, RefuseAListingOutOfOrder) {
  const Entry root = directory("");
  for (const Page& page : std::vector<Page>{{file("a")},
                                            {file(""), file("a")},
                                            {root, root},
                                            {root, file("b"), file("a")},
                                            {root, link("a", "b"), directory("a")},
                                            {root, link("a", "b"), file("a/x")},
                                            {root, directory("a"), file("b/x")}}) {
    EXPECT_THAT(after_offering(page), refused("out of place")) << page.back().path;
  }
}

TEST_F(Files, KeepReadsWithinTheFile) {
  const auto read = [&](const Extents& extents) {
    return after_listing_old(handler::read, encode(extents));
  };
  EXPECT_THAT(read({{0, 4, 7}}), refused("outside"));
  EXPECT_THAT(read({{0, 2, UINT64_MAX}}), refused("outside"));
  EXPECT_THAT(read({{1, 0, 0}}), refused("outside"));
  EXPECT_THAT(read({{0, UINT32_MAX, 0}}), refused("malformed"));
  EXPECT_THAT(read(Extents(max_batch_extents + 1)), refused("malformed"));
  EXPECT_TRUE(must(read({{0, 3, 7}})).text().ends_with("789"));
}

TEST_F(Files, ReadBeyondFourGibibytes) {
  constexpr std::uint64_t far = 5ULL << 30U;
  fs::resize_file(top / "old", far);
  std::ofstream(top / "old", std::ios::app) << "end";
  const Payload reply = must(after_listing_old(handler::read, encode(Extents{{0, 3, far}})));
  EXPECT_TRUE(reply.text().ends_with("end"));
}

TEST_F(Files, KeepTheOldFileUnlessTheNewOneIsWhole) {
  const auto after_half = [&](HandlerId handler, const Buffer& body) {
    return after_offering({file("", 4)},
                          {{handler::write, with_data({0, 2, 0}, "ab")}, {handler, body}}, "old");
  };
  EXPECT_THAT(after_half(handler::write, with_data({0, 1, 3}, "d")), refused("out of order"));
  EXPECT_THAT(after_half(handler::write, with_data({0, 3, 2}, "cde")), refused("outside"));
  EXPECT_THAT(after_half(handler::digest, encode(Extents{{0, 1, 0}})), refused("outside"));
  EXPECT_THAT(after_half(handler::offer, encoded({})), refused("only 2 of the 4"));
  EXPECT_THAT(after_half(handler::finish, {}), refused("only 2 of the 4"));
  EXPECT_THAT(after_offering({file("", 4)}, {{handler::write, with_data({0, 0, 4}, "")}}, "old"),
              refused("out of order"))
      << "it keeps bytes that were never held";
  EXPECT_EQ(fs::file_size(top / "old"), 10);
  EXPECT_EQ(std::distance(fs::directory_iterator(top), {}), 1);
}

TEST_F(Files, DropSetUserId) {
  must(after_offering({{.mode = 06755}},
                      {{handler::write, with_data({}, "")}, {handler::finish, {}}}));
  EXPECT_EQ(static_cast<int>(fs::status(top / "new").permissions()), 0755);
}

TEST_F(Files, GiveMemoryToOneWriterAtATime) {
  const Packet begin = seal(encode(Begin{true, false, "ram", "", "name"}));
  must(session.call_and_wait(handler::begin, begin.bytes));
  const Session other = must(worker.connect(server.address()));
  must(other.flush_and_wait());
  EXPECT_THAT(
      other.call_and_wait(handler::begin, begin.bytes, after(std::chrono::milliseconds(100))),
      FailsWith(Errc::timed_out));
  session.close();
  EXPECT_THAT(other.call_and_wait(handler::offer, seal(encoded({file("")})).bytes), Succeeds());
}

TEST_F(Files, LetOneCopyAtATimeKeepAFinishedFile) {
  struct stat found{};
  ASSERT_EQ(::stat((top / "old").c_str(), &found), 0);
  Entry alike = file("", 10);
  alike.modified = FileStamp::of(found).modified;
  const auto held_of = [](Result<Payload> reply) {
    const Payload packet = must(std::move(reply));
    return Decoder(must(unseal(packet.bytes()))).get<std::uint64_t>();
  };
  EXPECT_EQ(held_of(after_offering({alike}, {}, "old")), 10);

  const Session other = must(worker.connect(server.address()));
  must(other.call_and_wait(handler::begin,
                           seal(encode(Begin{true, false, "dir", "old", "name"})).bytes));
  EXPECT_EQ(held_of(other.call_and_wait(handler::offer, seal(encoded({alike})).bytes)), 0)
      << "it would compare a file that the first is about to change";
  must(last_of({{handler::write, with_data({0, 0, 10}, "")}, {handler::finish, {}}}));
  must(other.call_and_wait(handler::write, seal(with_data({0, 10, 0}, "abcdefghij")).bytes));
  must(other.call_and_wait(handler::finish, seal({}).bytes));
  EXPECT_EQ(std::distance(fs::directory_iterator(top), {}), 1);
}

TEST_F(Files, ReadMemoryOldOrNewButNeverMixed) {
  const Session writer = must(worker.connect(server.address()));
  const auto ask_writer = [&](HandlerId handler, const Buffer& body) {
    return writer.call_and_wait(handler, seal(body).bytes);
  };
  const auto write_half = [&](std::string_view half) {
    must(ask_writer(handler::begin, encode(Begin{true, false, "ram", "", "name"})));
    must(ask_writer(handler::offer, encoded({file("", 4)})));
    must(ask_writer(handler::write, with_data({0, 2, 0}, half)));
  };
  const auto write_rest = [&](std::string_view half) {
    must(ask_writer(handler::write, with_data({0, 2, 2}, half)));
    must(ask_writer(handler::finish, {}));
  };
  const auto begin_reading = [&] {
    must(last_of({{handler::begin, encode(Begin{false, false, "ram"})}, {handler::list, {}}}));
  };
  const auto read = [&] { return call(handler::read, encode(Extents{{0, 4, 0}})); };

  write_half("ol");
  write_rest("d.");
  write_half("ba");
  EXPECT_THAT(ask_writer(handler::finish, {}), refused("only 2 of the 4"));
  begin_reading();
  EXPECT_TRUE(must(read()).text().ends_with("old.")) << "a failed write has left a part";
  write_half("ne");
  EXPECT_TRUE(must(read()).text().ends_with("old.")) << "an unfinished write shows";
  write_rest("w.");
  EXPECT_THAT(read(), refused("was written during the copy"));
  begin_reading();
  EXPECT_TRUE(must(read()).text().ends_with("new."));
}

TEST_F(Files, TellANewHardLinkFromAChange) {
  const auto read_after = [&](const std::function<void()>& action) {
    must(after_listing_old(handler::digest, encode(Extents{{0, 5, 0}})));
    action();
    auto rest = call(handler::read, encode(Extents{{0, 5, 5}}));
    (void)call(handler::finish);
    return rest;
  };
  const auto modified = fs::last_write_time(top / "old");
  const auto change_time = [&] {
    struct stat found{};
    ::stat((top / "old").c_str(), &found);
    return FileStamp::of(found).inode.changed;
  };
  const auto rewrite_in_secret = [&] {
    // The clock of a file system can be coarse.
    for (const Time before = change_time(); change_time() == before;) {
      std::ofstream(top / "old") << "9876543210";
      fs::last_write_time(top / "old", modified);
    }
  };
  const auto replace_by_a_twin_with_two_names = [&] {
    std::ofstream(top / "twin") << "abcdefghij";
    fs::last_write_time(top / "twin", modified);
    fs::create_hard_link(top / "twin", top / "spare");
    fs::rename(top / "twin", top / "old");
  };
  EXPECT_THAT(read_after([&] { fs::create_hard_link(top / "old", top / "link"); }), Succeeds());
  EXPECT_THAT(read_after(rewrite_in_secret), refused("changed during"));
  EXPECT_THAT(read_after([&] { fs::remove(top / "link"); }), Succeeds());
  must(last_of({{handler::begin, encode(Begin{false, false, "dir", "old"})}, {handler::list, {}}}));
  replace_by_a_twin_with_two_names();
  EXPECT_THAT(call(handler::read, encode(Extents{{0, 5, 0}})), refused("changed during"));
}

TEST_F(Files, LeaveNoDirectoryTooOpenOrTooClosedWhenACopyIsCutShort) {
  const auto mode_of = [&](const char* path) {
    return static_cast<int>(fs::status(top / "name" / path).permissions());
  };
  fs::create_directories(top / "name/private");
  fs::permissions(top / "name/private", fs::perms::all);
  Entry closed = directory("private");
  closed.mode = 0700;
  must(after_offering({directory(""), directory("new"), closed, file("private/a", 1)}, {}, ""));
  EXPECT_EQ(mode_of("private"), 0700);
  EXPECT_EQ(mode_of("new"), 0755) << "a resumed copy would take it for a private one";
}

TEST_F(Files, TheClientTrustsNoListing) {
  const auto download = [&](const Page& page, bool recursive) {
    Node liar = start_node();
    must(liar.launch([&](const Worker& launched) {
      apps::serve_echo(launched);
      for (const auto& [id, body] :
           Calls{{handler::begin, Buffer(sizeof(Totals))}, {handler::list, encoded(page)}}) {
        launched.on_call(id, [packet = seal(body)](const Message&, Responder responder) {
          must(responder.reply(packet.bytes));
        });
      }
    }));
    const Job job{{false, recursive, "dir"},
                  {true, recursive, "", top / "new", "name"},
                  [](const Progress&) { return Status(); }};
    const auto outcome = copy(worker, must(worker.connect(liar.address())), job);
    (void)liar.shutdown(Clock::now());
    return outcome;
  };
  EXPECT_THAT(download({directory(""), directory("../../x")}, true),
              FailsWith(Errc::protocol, "malformed"));
  EXPECT_THAT(download({directory(""), link("x", "../..")}, true),
              FailsWith(Errc::protocol, "malformed"));
  EXPECT_THAT(download({directory("")}, false), FailsWith(Errc::protocol, "out of place"));
  EXPECT_EQ(std::distance(fs::recursive_directory_iterator(scratch.path()), {}), 2);
}

}  // namespace
}  // namespace railyard::files
