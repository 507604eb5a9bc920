// The layouts that programs are compiled against. A change that fails here needs a new soname,
// unless it only moves `reserved` or `extension` up to make room for a new field.

#include <gtest/gtest.h>

#include <railyard/railyard.hpp>

namespace railyard::test {
namespace {

/// `offsetof`, which is not defined for a structure that has a base with fields.
template <class Whole, class Field>
std::ptrdiff_t offset_of(Field Whole::* field) {
  const Whole whole{};
  return reinterpret_cast<const char*>(&(whole.*field)) - reinterpret_cast<const char*>(&whole);
}

TEST(Layout, HandlesAndResultsAreAWordOrTwo) {
  EXPECT_EQ(sizeof(Error), 8U);
  EXPECT_EQ(sizeof(Status), 8U);
  EXPECT_EQ(sizeof(Result<OperationId>), 16U);
  EXPECT_EQ(sizeof(Node), 8U);
  EXPECT_EQ(sizeof(Config), 8U);
  EXPECT_EQ(sizeof(Worker), 8U);
  EXPECT_EQ(sizeof(Session), 8U);
  EXPECT_EQ(sizeof(Region), 8U);
  EXPECT_EQ(sizeof(Lease), 8U);
  EXPECT_EQ(sizeof(PageList), 8U);
  EXPECT_EQ(sizeof(RemotePageList), 8U);
  EXPECT_EQ(sizeof(Payload), 8U);
  EXPECT_EQ(sizeof(PathCache), 8U);
  EXPECT_EQ(sizeof(Responder), 16U);
  EXPECT_EQ(sizeof(CompletionQueue), 8U);
  EXPECT_EQ(sizeof(CompletionQueue::Slot), 16U);
}

TEST(Layout, AnErrorWithNoDetailHasFixedBits) {
  const auto word_of = [](const Status& status) {
    return *reinterpret_cast<const std::uintptr_t*>(&status);
  };
  EXPECT_EQ(word_of({}), 0U);
  EXPECT_EQ(word_of(Error(Errc::try_again)), 0x100U);
  EXPECT_EQ(word_of(Error(Errc::peer_lost, Outcome::unknown)), 0xe04U);
  EXPECT_EQ(word_of(Error(Errc::peer_lost, "why").with(Outcome::unknown)) & 7U, 5U);
}

TEST(Layout, ValuesNeverGrow) {
  EXPECT_EQ(sizeof(Completion), 56U);
  EXPECT_EQ(sizeof(Message), 32U);
  EXPECT_EQ(sizeof(Key), 48U);
  EXPECT_EQ(sizeof(Range), 40U);
  EXPECT_EQ(sizeof(Atomic), 48U);
  EXPECT_EQ(sizeof(PageRun), 32U);
  EXPECT_EQ(sizeof(RemotePageRun), 32U);
  EXPECT_EQ(sizeof(PagePairs), 48U);
  EXPECT_EQ(sizeof(OutgoingMessage), 24U);
  EXPECT_EQ(sizeof(TagFilter), 32U);
  EXPECT_EQ(sizeof(ClaimedMessage), 64U);
  EXPECT_EQ(sizeof(Notification), 24U);
  EXPECT_EQ(sizeof(PathRecord), 52U);
  EXPECT_EQ(sizeof(DeviceCopy), 24U);
  EXPECT_EQ(sizeof(DmaBuf), 16U);
}

/// Pins a structure's size and where its last field lies, and so all that lies between.
#define EXPECT_LAYOUT(Type, size, last_field, offset) \
  EXPECT_EQ(sizeof(Type), std::size_t{size});         \
  EXPECT_EQ(offset_of(&Type::last_field), offset)  // NOLINT(bugprone-macro-parentheses)

TEST(Layout, OptionsAndProviderTablesGrowIntoTheirReserve) {
  EXPECT_LAYOUT(Options, 144, on_host, 120);
  EXPECT_LAYOUT(CallOptions, 88, on_host, 64);
  EXPECT_LAYOUT(TransferOptions, 168, precondition, 96);
  EXPECT_LAYOUT(TaggedMessage, 48, synchronous, 32);
  EXPECT_LAYOUT(ReceiveOptions, 48, on_host, 8);
  EXPECT_LAYOUT(Envelope, 56, size, 32);
  EXPECT_LAYOUT(CompletionQueue::Entry, 168, claimed, 88);
  EXPECT_LAYOUT(ConnectOptions, 120, retry_until, 56);
  EXPECT_LAYOUT(RailChange, 104, duration, 64);
  EXPECT_LAYOUT(PathCacheRequest, 48, with_records, 12);
  EXPECT_LAYOUT(Setting, 88, separator, 65);
  EXPECT_LAYOUT(DeviceAllocation, 72, nic_can_map, 32);
  EXPECT_LAYOUT(DeviceProvider::Capabilities, 32, peer_memory, 7);
}

TEST(Layout, StatusesGrowIntoTheirExtension) {
  EXPECT_LAYOUT(Counters, 192, rejected_records, 120);
  EXPECT_LAYOUT(SessionInfo, 272, peer_name, 152);
  EXPECT_LAYOUT(PeerInfo, 240, rails, 88);
  EXPECT_LAYOUT(PeerInfo::Rail, 136, up, 64);
  EXPECT_LAYOUT(NodeStatus, 560, leases, 296);
  EXPECT_LAYOUT(NodeStatus::Rail, 560, missed_packets, 424);
  EXPECT_LAYOUT(NodeStatus::PeerRail, 200, reason, 104);
  EXPECT_LAYOUT(NodeStatus::Path, 232, lanes, 164);
  EXPECT_LAYOUT(NodeStatus::Peer, 456, paths, 304);
  EXPECT_LAYOUT(NodeStatus::Lane, 408, encrypted, 344);
  EXPECT_LAYOUT(NodeStatus::Worker, 552, handlers, 400);
  EXPECT_LAYOUT(NodeStatus::Handler, 112, runs, 40);
  EXPECT_LAYOUT(NodeStatus::Region, 160, leases, 88);
  EXPECT_LAYOUT(NodeStatus::Gpu, 168, rails, 80);
  EXPECT_LAYOUT(NodeStatus::Gpu::Rail, 128, mapping, 32);
  EXPECT_LAYOUT(PathCacheReport, 96, ports, 8);
  EXPECT_LAYOUT(PathCacheReport::Port, 216, paths, 128);
}

// No program can make a handle from the library's internals.
static_assert(!std::is_constructible_v<Session, SessionCore&>);
static_assert(!std::is_constructible_v<Responder, SessionCore&, std::uint64_t>);
static_assert(!std::is_constructible_v<Message, const Session&, Bytes, Block*>);
static_assert(!std::is_constructible_v<Payload, Block*>);
static_assert(!std::is_constructible_v<Region, RegionCore*>);
static_assert(!std::is_constructible_v<Lease, LeaseCore*>);
static_assert(!std::is_constructible_v<Worker, detail::Reference>);

// Empty braces are options, and not the promise `on_host`.
static_assert(std::is_same_v<decltype(Session().send(0, {}, {})), Result<OperationId>>);

}  // namespace
}  // namespace railyard::test
