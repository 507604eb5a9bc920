#pragma once

#include <deque>
#include <string>

#include "domain.hpp"

namespace railyard::ofi {

/// Successes and errors, in the order in which they came. It grows, and so never overruns.
class CompletionQueue : public Object<CompletionQueue, fid_cq> {
 public:
  static int open(Domain& domain, fi_cq_attr* attributes, fid_cq** result, void* context);

  [[nodiscard]] const Domain& domain() const { return *domain_; }

  // These need the lock.
  void add(const fi_cq_tagged_entry& entry) {
    entries_.push_back(entry);
    domain_->progress.notify();
  }
  /// `overflow` is how many bytes of a message did not fit in its buffer.
  void add_error(const fi_cq_tagged_entry& entry, int number, std::string text,
                 std::size_t overflow);

 private:
  struct Failure {
    int number;
    std::size_t overflow;
    std::string text;
  };
  /// Marks an entry that has a `Failure`. libfabric leaves this flag to providers.
  static constexpr std::uint64_t failed = std::uint64_t{1} << 63U;

  CompletionQueue(Domain& domain, std::size_t entry_size, void* context);

  ssize_t read(void* buffer, std::size_t count, fi_addr_t* sources);
  ssize_t wait(void* buffer, std::size_t count, fi_addr_t* sources, const void* condition,
               int timeout);
  ssize_t read_error(fi_cq_err_entry* error, std::uint64_t flags);
  int signal();
  ssize_t take(void* buffer, std::size_t count, fi_addr_t* sources);

  Use<Domain> domain_;
  std::size_t entry_size_;  ///< each format is a prefix of the tagged one
  std::deque<fi_cq_tagged_entry> entries_;
  std::deque<Failure> failures_;
  std::string last_text_;  ///< which `read_error` has lent to the application
  bool signalled_ = false;
};

}  // namespace railyard::ofi
