#pragma once

// An endpoint as an application opens it, through libfabric alone.

#include <netinet/in.h>

#include <chrono>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include "support/variable.hpp"

namespace railyard::test {

inline constexpr std::uint32_t api_version = FI_VERSION(1, 17);
inline constexpr int patience_ms = 120'000;

struct Release {
  void operator()(fi_info* info) const { fi_freeinfo(info); }
  void operator()(auto* handle) const { EXPECT_EQ(fi_close(&handle->fid), 0); }
};
template <class Handle>
using Owned = std::unique_ptr<Handle, Release>;
using Info = Owned<fi_info>;

/// An error ends the test.
inline void ok(ssize_t result) {
  if (result < 0) {
    throw std::runtime_error(fi_strerror(static_cast<int>(-result)));
  }
}

/// Repeats a call while it says `-FI_EAGAIN`.
ssize_t retried(const auto& call) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(patience_ms);
  ssize_t result = call();
  for (; result == -FI_EAGAIN && std::chrono::steady_clock::now() < deadline; result = call()) {
    std::this_thread::yield();
  }
  return result;
}

/// Sets one of Railyard's variables for as long as it lives. An empty one counts as unset.
class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name), former_(variable(name)) {
    ::setenv(name, value, 1);
  }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { ::setenv(name_, former_.c_str(), 1); }

 private:
  const char* name_;
  std::string former_;
};

inline Info hints_for(std::uint64_t caps) {
  Info hints(fi_allocinfo());
  hints->caps = caps;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->mr_mode = FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  hints->fabric_attr->prov_name = ::strdup("railyard");
  return hints;
}

/// Null if the provider has nothing for these hints.
inline Info offer_for(const Info& hints, const char* host = nullptr, const char* service = nullptr,
                      std::uint64_t flags = 0) {
  fi_info* found = nullptr;
  const int result = fi_getinfo(api_version, host, service, flags, hints.get(), &found);
  ok(result == -FI_ENODATA ? 0 : result);
  return Info(found);
}

/// A success or an error. `err` is 0 for a success.
struct Entry : fi_cq_err_entry {
  std::string text;
};

struct EndpointOptions {
  std::uint64_t caps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_RMA | FI_ATOMIC;
  std::uint64_t queue_flags = 0;
  fi_av_type av_type = FI_AV_TABLE;
};

/// It has a domain of its own, one queue for both directions, and a counter of what it starts.
struct Endpoint {
  explicit Endpoint(const EndpointOptions& options = {})
      : info(offer_for(hints_for(options.caps))) {
    ok(info ? 0 : -FI_ENODATA);
    const auto open = []<class Handle>(Owned<Handle>& owner, auto call, auto... arguments) {
      Handle* handle = nullptr;
      ok(call(arguments..., &handle, nullptr));
      owner.reset(handle);
    };
    fi_av_attr av_attributes{};
    av_attributes.type = options.av_type;
    fi_cq_attr cq_attributes{};
    cq_attributes.format = FI_CQ_FORMAT_TAGGED;
    cq_attributes.wait_obj = FI_WAIT_UNSPEC;
    fi_cntr_attr counter_attributes{};
    counter_attributes.wait_obj = FI_WAIT_UNSPEC;
    open(fabric, fi_fabric, info->fabric_attr);
    open(domain, fi_domain, fabric.get(), info.get());
    open(av, fi_av_open, domain.get(), &av_attributes);
    open(cq, fi_cq_open, domain.get(), &cq_attributes);
    open(counter, fi_cntr_open, domain.get(), &counter_attributes);
    open(ep, fi_endpoint, domain.get(), info.get());
    ok(fi_ep_bind(*this, &av->fid, 0));
    ok(fi_ep_bind(*this, &cq->fid, FI_TRANSMIT | FI_RECV | options.queue_flags));
    ok(fi_ep_bind(*this, &counter->fid, FI_SEND | FI_READ | FI_WRITE));
    ok(fi_enable(*this));
  }

  operator fid_ep*() const { return ep.get(); }

  [[nodiscard]] sockaddr_in name() const {
    sockaddr_in address{};
    std::size_t size = sizeof address;
    ok(fi_getname(&ep->fid, &address, &size));
    return address;
  }
  [[nodiscard]] fi_addr_t insert(const sockaddr_in& address) const {
    fi_addr_t index = FI_ADDR_NOTAVAIL;
    ok(fi_av_insert(av.get(), &address, 1, &index, 0, nullptr) == 1 ? 0 : -FI_EINVAL);
    return index;
  }
  [[nodiscard]] Owned<fid_mr> expose(void* memory, std::size_t size,
                                     std::uint64_t access = FI_REMOTE_READ |
                                                            FI_REMOTE_WRITE) const {
    fid_mr* region = nullptr;
    ok(fi_mr_reg(domain.get(), memory, size, access, 0, 0, 0, &region, nullptr));
    return Owned<fid_mr>(region);
  }

  /// Waits for the next entry.
  Entry next() const {
    Entry entry{};
    fi_cq_tagged_entry success{};
    const ssize_t result = fi_cq_sread(cq.get(), &success, 1, nullptr, patience_ms);
    if (result == -FI_EAVAIL) {
      ok(fi_cq_readerr(cq.get(), &entry, 0));
      entry.text = fi_cq_strerror(cq.get(), entry.prov_errno, entry.err_data, nullptr, 0);
      return entry;
    }
    ok(result);
    std::memcpy(static_cast<fi_cq_err_entry*>(&entry), &success, sizeof success);
    return entry;
  }
  /// Waits for the next entry, which must be a success.
  Entry done() const {
    Entry entry = next();
    EXPECT_EQ(entry.err, 0) << entry.text;
    return entry;
  }
  [[nodiscard]] bool has_no_entry() const { return fi_cq_read(cq.get(), nullptr, 0) == -FI_EAGAIN; }

  Info info;
  Owned<fid_fabric> fabric;
  Owned<fid_domain> domain;
  Owned<fid_av> av;
  Owned<fid_cq> cq;
  Owned<fid_cntr> counter;
  Owned<fid_ep> ep;
};

inline std::string pattern(std::size_t size) {
  std::string bytes(size, '\0');
  for (std::size_t place = 0; place < size; ++place) {
    bytes[place] = static_cast<char>((place + size) % 251);
  }
  return bytes;
}

/// Two endpoints that know each other. The parameter is the setting `net`.
class Pair : public testing::TestWithParam<const char*> {
 public:
  Variable net{"RAILYARD_NET", GetParam()};
  Endpoint near;
  Endpoint far{{.av_type = FI_AV_MAP}};
  fi_addr_t to_far = near.insert(far.name());
  fi_addr_t to_near = far.insert(near.name());
};

#define ON_EACH_NET(suite)                                              \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values("shm", "tcp0(lo)"), \
                           [](const auto& net) { return std::string(net.param, 3); })

}  // namespace railyard::test
