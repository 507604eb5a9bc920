#include "completion_queue.hpp"

#include <cstdio>
#include <cstring>
#include <mutex>

namespace railyard::ofi {
namespace {

std::size_t entry_size_of(fi_cq_format format) {
  switch (format) {
    case FI_CQ_FORMAT_UNSPEC:
    case FI_CQ_FORMAT_CONTEXT:
      return sizeof(fi_cq_entry);
    case FI_CQ_FORMAT_MSG:
      return sizeof(fi_cq_msg_entry);
    case FI_CQ_FORMAT_DATA:
      return sizeof(fi_cq_data_entry);
    case FI_CQ_FORMAT_TAGGED:
      return sizeof(fi_cq_tagged_entry);
    default:
      return 0;
  }
}

/// An error's data is its text.
const char* explain(fid_cq* /*self*/, int number, const void* data, char* buffer,
                    std::size_t size) {
  const char* const text = data != nullptr ? static_cast<const char*>(data) : fi_strerror(number);
  if (buffer == nullptr || size == 0) {
    return text;
  }
  std::snprintf(buffer, size, "%s", text);
  return buffer;
}

}  // namespace

int CompletionQueue::open(Domain& domain, fi_cq_attr* attributes, fid_cq** result, void* context) {
  const std::size_t entry_size = entry_size_of(attributes->format);
  if (entry_size == 0 || !can_wait_by(attributes->wait_obj) ||
      (attributes->flags & ~FI_AFFINITY) != 0) {
    return -FI_ENOSYS;
  }
  *result = (new CompletionQueue(domain, entry_size, context))->handle();
  return 0;
}

CompletionQueue::CompletionQueue(Domain& domain, std::size_t entry_size, void* context)
    : Object(FI_CLASS_CQ, context), domain_(domain), entry_size_(entry_size) {
  static constinit auto table = table_of<fi_ops_cq>([](fi_ops_cq& ops) {
    ops.read = [](fid_cq* self, void* buffer, std::size_t count) {
      return thunk<&CompletionQueue::read, ssize_t>(self, buffer, count, nullptr);
    };
    ops.readfrom = thunk<&CompletionQueue::read>;
    ops.sread = [](fid_cq* self, void* buffer, std::size_t count, auto... rest) {
      return thunk<&CompletionQueue::wait, ssize_t>(self, buffer, count, nullptr, rest...);
    };
    ops.sreadfrom = thunk<&CompletionQueue::wait>;
    ops.readerr = thunk<&CompletionQueue::read_error>;
    ops.signal = thunk<&CompletionQueue::signal>;
    ops.strerror = explain;
  });
  handle()->ops = &table;
}

void CompletionQueue::add_error(const fi_cq_tagged_entry& entry, int number, std::string text,
                                std::size_t overflow) {
  failures_.push_back({number, overflow, std::move(text)});
  add(entry);
  entries_.back().flags |= failed;
}

ssize_t CompletionQueue::read(void* buffer, std::size_t count, fi_addr_t* sources) {
  const std::lock_guard lock(domain_->progress);
  if (entries_.empty() || count == 0) {
    domain_->progress.poll();
  }
  return take(buffer, count, sources);
}

ssize_t CompletionQueue::wait(void* buffer, std::size_t count, fi_addr_t* sources,
                              const void* /*condition*/, int timeout) {
  const std::lock_guard lock(domain_->progress);
  domain_->progress.wait(Progress::deadline_in(timeout),
                         [this] { return !entries_.empty() || signalled_; });
  signalled_ = signalled_ && !entries_.empty();
  return take(buffer, count, sources);
}

inline ssize_t CompletionQueue::take(void* buffer, std::size_t count, fi_addr_t* sources) {
  if (entries_.empty()) {
    return -FI_EAGAIN;
  }
  std::size_t taken = 0;
  for (; taken < count && !entries_.empty() && (entries_.front().flags & failed) == 0; ++taken) {
    std::memcpy(static_cast<std::byte*>(buffer) + taken * entry_size_, &entries_.front(),
                entry_size_);
    entries_.pop_front();
  }
  if (sources != nullptr) {
    std::fill_n(sources, taken, FI_ADDR_NOTAVAIL);
  }
  return taken == 0 && (entries_.front().flags & failed) != 0 ? -FI_EAVAIL
                                                              : static_cast<ssize_t>(taken);
}

ssize_t CompletionQueue::read_error(fi_cq_err_entry* error, std::uint64_t /*flags*/) {
  const std::lock_guard lock(domain_->progress);
  if (entries_.empty() || (entries_.front().flags & failed) == 0) {
    return -FI_EAGAIN;
  }
  const fi_cq_tagged_entry& first = entries_.front();
  Failure& failure = failures_.front();
  error->op_context = first.op_context;
  error->flags = first.flags & ~failed;
  error->len = first.len;
  error->buf = first.buf;
  error->data = first.data;
  error->tag = first.tag;
  error->olen = failure.overflow;
  error->err = error->prov_errno = failure.number;
  if (failure.text.empty()) {
    error->err_data = nullptr;
    error->err_data_size = 0;
  } else if (error->err_data_size != 0 && error->err_data != nullptr) {
    std::snprintf(static_cast<char*>(error->err_data), error->err_data_size, "%s",
                  failure.text.c_str());
    error->err_data_size = std::min(error->err_data_size, failure.text.size() + 1);
  } else {
    // The size stays 0, or an application that uses its entry again would seem to lend this text.
    last_text_ = std::move(failure.text);
    error->err_data = last_text_.data();
  }
  entries_.pop_front();
  failures_.pop_front();
  return 1;
}

int CompletionQueue::signal() {
  const std::lock_guard lock(domain_->progress);
  signalled_ = true;
  domain_->progress.notify();
  return 0;
}

}  // namespace railyard::ofi
