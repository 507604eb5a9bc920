// What the provider offers, and the calls that move no data.

#include <array>
#include <filesystem>

#include "endpoint.hpp"

namespace railyard::test {
namespace {

std::ptrdiff_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

TEST(Offer, StartsNoNode) {
  const Variable net("RAILYARD_NET", "tcp0(no-such-interface)");
  const std::ptrdiff_t threads = entries_in("/proc/self/task");
  EXPECT_TRUE(offer_for(hints_for(FI_TAGGED)));
  EXPECT_LE(entries_in("/proc/self/task"), threads);
  EXPECT_THAT([] { Endpoint(); }, testing::Throws<std::runtime_error>());
}

TEST(Offer, HasOnlyThePrimaryCapabilitiesThatWereAskedFor) {
  const Info offer = offer_for(hints_for(FI_TAGGED));
  ASSERT_TRUE(offer);
  EXPECT_EQ(offer->caps, FI_TAGGED | FI_SEND | FI_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM);
  EXPECT_EQ(offer->domain_attr->mr_mode, 0);
}

TEST(Offer, RepeatsTheThreadingThatWasAskedFor) {
  for (const fi_threading threading : {FI_THREAD_DOMAIN, FI_THREAD_SAFE}) {
    const Info hints = hints_for(FI_MSG);
    hints->domain_attr->threading = threading;
    EXPECT_EQ(offer_for(hints)->domain_attr->threading, threading);
  }
}

TEST(Offer, IsWithheldIfItLacksAnything) {
  using Change = void (*)(fi_info&);
  for (const Change change : std::initializer_list<Change>{
           [](fi_info& hints) { hints.ep_attr->type = FI_EP_MSG; },
           [](fi_info& hints) { hints.caps |= FI_RMA_EVENT; },
           [](fi_info& hints) { hints.caps |= FI_SOURCE; },
           [](fi_info& hints) { hints.addr_format = FI_ADDR_STR; },
           [](fi_info& hints) { hints.tx_attr->iov_limit = 2; },
           [](fi_info& hints) { hints.tx_attr->msg_order = FI_ORDER_RMA_WAW; },
           [](fi_info& hints) { hints.ep_attr->mem_tag_format = ~std::uint64_t{0}; },
           [](fi_info& hints) { hints.domain_attr->cq_data_size = 8; },
           [](fi_info& hints) { hints.domain_attr->mr_mode = FI_MR_ALLOCATED; }}) {
    const Info hints = hints_for(FI_TAGGED | FI_RMA);
    ASSERT_TRUE(offer_for(hints));
    change(*hints);
    EXPECT_FALSE(offer_for(hints)) << fi_tostr(hints.get(), FI_TYPE_INFO);
  }
}

TEST(Offer, ResolvesAHostAndAPort) {
  const auto port_of = [](const void* address) {
    return ntohs(static_cast<const sockaddr_in*>(address)->sin_port);
  };
  EXPECT_EQ(port_of(offer_for(hints_for(FI_MSG), "127.0.0.1", "7")->dest_addr), 7);
  EXPECT_EQ(port_of(offer_for(hints_for(FI_MSG), "127.0.0.1", "9", FI_SOURCE)->src_addr), 9);
  EXPECT_EQ(offer_for(hints_for(FI_MSG), "::1", "7")->addr_format, FI_SOCKADDR_IN6);
}

TEST(AddressVector, ReusesItsLowestGapAndRefusesWhatIsNoName) {
  const Endpoint self;
  const sockaddr_in name = self.name();
  std::array<fi_addr_t, 3> indexes{self.insert(name), self.insert(name), self.insert(name)};
  EXPECT_THAT(indexes, testing::ElementsAre(0, 1, 2));
  ok(fi_av_remove(self.av.get(), &indexes[1], 2, 0));
  EXPECT_EQ(fi_inject(self, "", 0, 1), -FI_EINVAL);
  EXPECT_EQ(self.insert(name), 1);

  sockaddr_in found{};
  std::size_t size = sizeof found;
  EXPECT_EQ(fi_av_lookup(self.av.get(), 2, &found, &size), -FI_EINVAL);
  ok(fi_av_lookup(self.av.get(), 1, &found, &size));
  EXPECT_EQ(found.sin_port, name.sin_port);
  found = {};
  EXPECT_EQ(fi_av_insert(self.av.get(), &found, 1, indexes.data(), 0, nullptr), 0);
  EXPECT_EQ(indexes[0], FI_ADDR_NOTAVAIL);
}

TEST(Objects, CannotBeClosedWhileOthersUseThem) {
  const Endpoint self;
  for (fid* const used :
       {&self.fabric->fid, &self.domain->fid, &self.av->fid, &self.cq->fid, &self.counter->fid}) {
    EXPECT_EQ(fi_close(used), -FI_EBUSY);
  }
}

TEST(Waits, EndAtTheirTimeOutOrAtASignal) {
  const Endpoint self;
  fi_cq_tagged_entry entry{};
  EXPECT_EQ(fi_cq_sread(self.cq.get(), &entry, 1, nullptr, 1), -FI_EAGAIN);
  EXPECT_EQ(fi_cntr_wait(self.counter.get(), 1, 1), -FI_ETIMEDOUT);
  const std::jthread other([&] {
    ok(fi_cq_signal(self.cq.get()));
    ok(fi_cntr_add(self.counter.get(), 2));
  });
  EXPECT_EQ(fi_cq_sread(self.cq.get(), &entry, 1, nullptr, -1), -FI_EAGAIN);
  EXPECT_EQ(fi_cntr_wait(self.counter.get(), 2, -1), 0);
}

}  // namespace
}  // namespace railyard::test
