#pragma once

#include <list>
#include <map>

#include "base/list.hpp"
#include "efa_pmd/nic.hpp"
#include "slowpath/event_loop.hpp"

namespace railyard::efa {

/// An address handle. Destroying one fails the requests that use it, so they keep it alive.
using AddressHandle = std::shared_ptr<ibv_ah>;

/// Creates a handle, which sleeps on the firmware. Gives null if the device's table is full.
Result<AddressHandle> create_handle(const Nic& nic, const Gid& gid);

/// A rail's address handles, one for each remote device. The device's table is small, and other
/// processes use it too. When it is full, peers queue for the place of the one that has been idle
/// longest; if none is idle, they take turns. The slow path owns it.
class AddressHandleTable : Immovable {
  struct Entry;

 public:
  /// One user's request for a handle, and its hold on that once it is granted.
  class Claim : public ListHook<> {
   public:
    struct Callbacks {
      /// The answer to a `request` that had to wait.
      Function<void(const Status&)> on_answer;
      /// Asks for a `release`, soon. A claim without this is brief: it is never recalled, may share
      /// a handle that is on its way out, and does not count as use.
      Function<void()> on_recall{};
      Function<Deadline()> last_use{};
    };

    Claim(AddressHandleTable& table, const Gid& gid, Callbacks callbacks)
        : table_(table), gid_(gid), callbacks_(std::move(callbacks)) {}
    ~Claim() { release(); }

    /// Returns true if the handle is granted at once. Otherwise `on_answer` follows.
    bool request();
    /// Takes the handle if that needs no wait, and says whether it has it.
    bool take_if_ready();
    void release();
    /// Null unless it has been granted.
    [[nodiscard]] const AddressHandle& handle() const { return handle_; }

   private:
    friend class AddressHandleTable;

    AddressHandleTable& table_;
    Gid gid_;
    Callbacks callbacks_;
    AddressHandle handle_;
    bool recalled_ = false;
  };

  AddressHandleTable(EventLoop& loop, std::shared_ptr<const Nic> nic, unsigned limit)
      : loop_(loop), nic_(std::move(nic)), limit_(limit) {}

 private:
  struct Entry {
    AddressHandle handle;
    List<Claim> holders;
    List<Claim> waiters;
    bool queued = false;
    Deadline made{};
    Deadline last_use{};      ///< the last use by claims that have ended
    Deadline last_release{};  ///< the last release by any claim
    std::optional<Deadline> recalled{};
  };

  void review_within(Duration wait);
  void review();
  void drop_unheld();
  /// Creates the entry's handle and answers its waiters. Returns false if the table is full.
  bool serve(const Gid& gid, Entry& entry);
  static void grant(Entry& entry, const Status& answer);
  void make_room();
  static Deadline last_use_of(const Entry& entry);
  /// Gives idle handles back if the device is full, for the sake of other processes.
  void look_for_shortage_later();
  static void recall(Entry& entry, Deadline now);

  EventLoop& loop_;
  std::shared_ptr<const Nic> nic_;
  unsigned limit_;
  unsigned count_ = 0;
  std::map<Gid, Entry> entries_;
  std::list<Gid> queue_;
  Deadline review_due_ = no_deadline;
  Subscription timer_;
  Subscription shortage_timer_;
  bool warned_ = false;
};

}  // namespace railyard::efa
