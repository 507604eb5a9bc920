#include "ib_pmd/lane.hpp"

#include "base/errors.hpp"

namespace railyard::ib {
namespace {

constexpr pmd::Capabilities rc_capabilities{.frame_size = pmd::standard_frame_size,
                                            .ordered = true,
                                            .lossless = true,
                                            .checked = true,
                                            .reads = true,
                                            .writes = true};

class Gate final : public pmd::Gate {
 public:
  explicit Gate(const std::shared_ptr<Link>& link) : link_(link) {}

  /// An rkey serves every peer, and lasts as long as its registration.
  bool withdraw(pmd::GroupMask /*groups*/) override { return false; }

  void fence() override {
    // A link is stopped before its lane lets go of it.
    if (const auto link = link_.lock()) {
      link->fail(
          {Errc::closed, "the lane was fenced, to take back memory that the peer could reach"});
    }
  }

 private:
  std::weak_ptr<Link> link_;
};

Error completion_error(ibv_wc_status status, const std::string& device) {
  switch (status) {
    case IBV_WC_REM_ACCESS_ERR:
      return {Errc::bad_key,
              "the peer's NIC refused a copy: a key was used after deregistration, or beyond its "
              "range or rights; revoke keys before destroying their region"};
    case IBV_WC_RETRY_EXC_ERR:
      return fail(Errc::unreachable,
                  "the peer stopped answering on {}; check the link, or raise timeout or "
                  "retry_count in --net",
                  device);
    case IBV_WC_LOC_PROT_ERR:
      return fail(Errc::mapping_failed,
                  "{} could not reach the local memory of a copy; it must stay registered, and be "
                  "writable for a get",
                  device);
    case IBV_WC_LOC_LEN_ERR:
    case IBV_WC_REM_INV_REQ_ERR:
      return fail(Errc::protocol, "a request on {} was invalid: {}", device,
                  ibv_wc_status_str(status));
    default:
      return fail(Errc::unreachable, "the RDMA connection on {} failed: {}; check the link", device,
                  ibv_wc_status_str(status));
  }
}

}  // namespace

Lane::Lane(std::shared_ptr<Link> link)
    : pmd::Lane(rc_capabilities),
      pair_(link->pair().get()),
      inline_size_(link->pair().inline_size()),
      link_(std::move(link)),
      gate_(std::make_shared<Gate>(link_)) {}

Lane::~Lane() { link_->abandon(); }

void Lane::start(SendPool& pool, pmd::LaneUser& user) {
  pool_ = &pool;
  user_ = &user;
  posting_ = true;
}

std::optional<pmd::RemoteMemory> Lane::expose(const pmd::LocalMemory& memory) {
  if (memory.handle == nullptr) {
    return {};
  }
  return pmd::RemoteMemory{.address = reinterpret_cast<std::uintptr_t>(memory.bytes.data()),
                           .key = memory.handle->remote,
                           .rights = static_cast<std::uint64_t>(memory.rights)};
}

std::optional<pmd::Import> Lane::import(const pmd::RemoteMemory& memory, std::size_t /*size*/) {
  if (memory.key > UINT32_MAX) {
    return {};
  }
  return pmd::Import{.memory = memory};
}

void Lane::close() {
  closed_ = true;
  posting_ = false;
  link_->stop();
}

void Lane::on_post_refused(int number) {
  posting_ = false;
  link_->fail(system_error("post to a queue pair", number));
}

void Lane::finish(ibv_wc_status status) {
  if (claimed_ != nullptr) {
    give_back(*std::exchange(claimed_, nullptr));
  }
  for (SendList* const list : {&unposted_, &in_flight_}) {
    while (list->front() != nullptr) {
      give_back(list->pop_front());
    }
  }
  set_progress(issued_, issued_);
  if (status == IBV_WC_RETRY_EXC_ERR) {
    link_->blame_path();
  }
  user_->on_closed(closing_reason(status));
}

Error Lane::closing_reason(ibv_wc_status status) const {
  if (closed_) {
    return Errc::closed;
  }
  // A completion knows best: the peer's disconnection may be only its consequence.
  const std::string device = link_->pair().queues().device->name();
  if (status != IBV_WC_SUCCESS) {
    return completion_error(status, device);
  }
  return link_->reason().value_or(completion_error(IBV_WC_WR_FLUSH_ERR, device));
}

}  // namespace railyard::ib
