#pragma once

#include <list>

#include "info.hpp"
#include "peers.hpp"

namespace railyard::ofi {

/// A tagged or untagged receive, peek or claim.
struct Receive {
  Operation operation;
  MutableBytes buffer;
  fi_addr_t from = FI_ADDR_UNSPEC;
  std::uint64_t tag = 0;
  std::uint64_t ignore = 0;
};

/// An endpoint's receives, which its worker matches. Only the worker's thread may use it.
///
/// A multi-receive buffer is one receive after another, each into the space that is left. Later
/// untagged receives wait here meanwhile, or they would take its messages.
class Receives {
 public:
  Receives(const Worker& worker, Peers& peers, Completions& completions, std::uint64_t caps)
      : worker_(worker),
        peers_(peers),
        completions_(completions),
        is_directed_((caps & FI_DIRECTED_RECV) != 0),
        on_host_((caps & FI_HMEM) == 0) {}

  ssize_t start(const Receive& receive);
  ssize_t cancel(const void* context);

  /// A multi-receive buffer is handed back once it has less room than this.
  std::size_t min_multi_receive = inject_size;

 private:
  struct Record {
    Operation operation;
    MutableBytes buffer;  ///< what is left of it
    TagFilter filter;
    Peer* from = nullptr;
    ReceiveId id = ReceiveId::none;
    bool is_cancelled = false;
  };
  using Records = std::list<Record>;

  Records::iterator remember(const Record& record, Records& list);
  void post(Records::iterator record);
  void on_done(Records::iterator record, const Status& status, const Envelope& envelope);
  void peek(const Record& record);
  void on_peeked(const Record& record, const Status& status, const Envelope& envelope);
  ssize_t take_claimed(const Record& record);
  void fail(const Record& record, const Error& error, const fi_cq_tagged_entry& entry,
            std::size_t overflow);

  const Worker& worker_;
  Peers& peers_;
  Completions& completions_;
  const bool is_directed_;
  const bool on_host_;
  bool has_multi_receive_ = false;  ///< in `posted_`
  Records posted_;
  Records waiting_;
  Records peeks_;
  Records spare_;
  std::unordered_map<const void*, ClaimedMessage> claims_;  ///< by context
};

}  // namespace railyard::ofi
