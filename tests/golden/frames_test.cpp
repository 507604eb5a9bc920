#include "golden/hex.hpp"
#include "stream/wire.hpp"

namespace railyard::wire {
namespace {

using test::codes_of;
using test::spells;

constexpr KeyName some_key{.id = 0xa, .secret = {0xb, 0xc}};
const std::string some_keys_bytes = "0a00000000000000 0b00000000000000 0c00000000000000";
constexpr pmd::RemoteMemory some_memory{.address = 0xd, .key = 0xe, .rights = 3};
const std::string some_memorys_bytes = "0d00000000000000 0e00000000000000 0300000000000000";

TEST(Golden, TheKindsAndFlagsOfFrames) {
  using enum Kind;
  EXPECT_TRUE(spells(codes_of({ack, close, probe, fragment}), "01 02 03 04"));
  EXPECT_TRUE(spells(codes_of({messages, offer, put, put_from, get, look_up, put_shared}),
                     "10 11 12 13 14 15 16"));
  EXPECT_TRUE(
      spells(codes_of({hello, welcome, fence, fenced, give_back, pull, withdrawn, chunk, get_data,
                       done, grant, recall, recalled, filled, lane_request, nack, draining}),
             "20 21 22 23 25 26 27 28 29 2a 2b 2c 2d 2e 2f 30 31"));
  EXPECT_TRUE(spells(
      codes_of({flag::ack_now, flag::credit_request, flag::last, flag::tombstone, flag::by_put}),
      "01 02 04 08 10"));
}

TEST(Golden, WhatBothSidesCountBy) {
  EXPECT_EQ(oldest_version, 2);
  EXPECT_EQ(credit_size, 8232);
  EXPECT_EQ(base_credits, 8);
  EXPECT_EQ(max_credits, 16384);
  EXPECT_EQ(max_open_calls, 8192);
  EXPECT_EQ(fragment_size, 8192);
  EXPECT_EQ(std::pair(surcharge(32768), surcharge(32769)), std::pair(0U, 1U));
  EXPECT_EQ(std::pair(group_of(62), group_of(63)), std::pair(63U, 1U));
}

TEST(Golden, TheHeaderAndTheFramesThatKeepLanes) {
  const Header header{
      .number = 1, .received = 2, .delivered = 3, .credits = 4, .kind = Kind::put, .flags = 5};
  EXPECT_TRUE(spells(bytes_of(header), "01000000 02000000 03000000 0400 12 05"));
  EXPECT_TRUE(spells(bytes_of(Probe{.serial = 2, .suspect = 3, .drained = 1}),
                     "02000000 03000000 01000000"));
  EXPECT_TRUE(spells(bytes_of(Ack{.answers = 1, .serial = 2, .bitmap_size = 3}),
                     "01000000 02000000 03000000"));
  EXPECT_TRUE(spells(bytes_of(Fence{.lane = 2, .excused = 1}), "02000000 01000000"));
  EXPECT_TRUE(spells(bytes_of(Fragment{.size = 1, .index = 2, .kind = Kind::put, .reserved = 0}),
                     "01000000 0200 12 00"));
  EXPECT_TRUE(
      spells(bytes_of(LaneRequest{.senders_gpu = 1, .receivers_gpu = 2}), "01000000 02000000"));
  EXPECT_TRUE(spells(bytes_of(Close{.error = 16}), "10000000"));
}

TEST(Golden, TheFramesOfMessages) {
  using enum RecordType;
  EXPECT_TRUE(spells(codes_of({message, barrier, call, reply, cancel}), "01 02 03 04 05"));
  EXPECT_EQ(Record::watched, 0x80);
  EXPECT_TRUE(
      spells(bytes_of(Nack{.frame = 1, .index = 2, .handler = 3, .type = barrier, .error = 21}),
             "01000000 0200 0300 02 15 0000"));
  const Record record{.size = 1, .handler = 2, .type = reply, .status = 5};
  EXPECT_TRUE(
      spells(bytes_of(Offer{.record = record, .call = 6, .source = some_memory, .lane = 7}),
             "01000000 0200 04 05 0600000000000000" + some_memorys_bytes + "0700000000000000"));
  EXPECT_TRUE(spells(bytes_of(Withdrawn{.number = 1, .error = 2}), "01000000 02000000"));
  EXPECT_TRUE(spells(bytes_of(Data{.id = 1, .offset = 2, .segment = 3, .key = some_key}),
                     "0100000000000000 0200000000000000 0300000000000000" + some_keys_bytes));
}

TEST(Golden, TheFramesOfTaggedMessages) {
  using enum RecordType;
  EXPECT_TRUE(spells(codes_of({tag_taken, tag_withdrawn, tagged, tag_offer}), "06 07 08 09"));
  EXPECT_TRUE(spells(codes_of({Kind::tag_pause, Kind::tag_paused, Kind::tag_ask, Kind::tag_permit}),
                     "32 33 34 35"));
  EXPECT_TRUE(spells(bytes_of(TagOffer{.operation = 1, .size = 2, .key = {std::byte{3}}}),
                     "0100000000000000 0200000000000000 03" + std::string(2 * 47, '0')));
  EXPECT_EQ(max_tag_offers, 16384);
}

TEST(Golden, TheFramesOfPutsAndGets) {
  using enum Done::Verdict;
  EXPECT_TRUE(
      spells(bytes_of(Request{.operation = 1, .lane = 2}), "0100000000000000 0200000000000000"));
  EXPECT_TRUE(spells(
      bytes_of(Piece{.key = some_key, .offset = 1, .size = 2, .place = 3, .place_offset = 4}),
      some_keys_bytes + "0100000000000000 0200000000000000 0300000000000000 0400000000000000"));
  EXPECT_TRUE(spells(codes_of({complete, failed, resend, stale}), "00 01 02 03"));
  EXPECT_TRUE(spells(
      bytes_of(Done{.operation = 4, .verdict = resend, .began = 1, .reserved = 0, .error = 5}),
      "0400000000000000 02 01 0000 05000000"));
  EXPECT_TRUE(
      spells(bytes_of(LookUp{.key = some_key, .lane = 1}), some_keys_bytes + "0100000000000000"));
  EXPECT_TRUE(spells(
      bytes_of(Grant{.key_id = 2, .size = 3, .memory = some_memory, .lane = 4, .needs_flush = 1}),
      "0200000000000000 0300000000000000" + some_memorys_bytes + "04000000 01000000"));
  EXPECT_TRUE(spells(bytes_of(Share{.key_id = 1, .size = 2, .handle = {}}),
                     "0100000000000000 0200000000000000" + std::string(2 * 112, '0')));
}

TEST(Golden, TheFramesOfAtomicsAndLeases) {
  using enum AtomicOp;
  EXPECT_TRUE(spells(codes_of({Kind::atomics, Kind::fetched, Kind::extents}), "1b 36 37"));
  EXPECT_TRUE(
      spells(codes_of({add, swap, compare_swap, bit_and, bit_or, bit_xor}), "00 01 02 03 04 05"));
  const Atomic atomic{.operation = 1,
                      .key = some_key,
                      .offset = 2,
                      .operand = 3,
                      .expected = 6,
                      .op = bit_xor,
                      .size = 4};
  EXPECT_TRUE(spells(bytes_of(atomic),
                     "0100000000000000" + some_keys_bytes +
                         "0200000000000000 0300000000000000 0600000000000000 05 04 000000000000"));
  EXPECT_TRUE(spells(bytes_of(Fetched{.operation = 1, .old_value = 2, .error = 3}),
                     "0100000000000000 0200000000000000 03000000 00000000"));
  EXPECT_TRUE(spells(bytes_of(Extent{.size = 1, .address = 2, .key = 3}),
                     "0100000000000000 0200000000000000 0300000000000000"));
  EXPECT_EQ(Atomic::most_in_frame, 128);
  EXPECT_EQ(Extent::most, 1048576);
}

}  // namespace
}  // namespace railyard::wire
