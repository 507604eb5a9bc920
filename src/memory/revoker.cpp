#include "memory/revoker.hpp"

#include <algorithm>

#include "base/guarded.hpp"

namespace railyard {
namespace {

constexpr auto review_interval = std::chrono::milliseconds(1);

}  // namespace

Revocation::~Revocation() {
  for (const PendingRevocation& pending : pending_) {
    if (!*pending.confirmation) {
      pending.gate->fence();
    }
  }
  if (on_done_) {
    run_guarded(on_done_);
  }
}

void Revocation::recall(const KeyEntry& entry) {
  const pmd::GroupMask group = mask_of(group_of(entry.name.id));
  for (const auto& known : entry.importers) {
    const auto importer = known.lock();
    if (importer && importer->gate()->withdraw(group)) {
      importer->recall({.groups = group}, nullptr);
    } else if (importer) {
      // Nothing was withdrawn, so the peer may keep the other keys of the group.
      pending_.push_back({importer->gate(), std::make_shared<std::atomic<bool>>(false)});
      importer->recall({.id = entry.name.id}, pending_.back().confirmation);
    }
  }
}

bool Revocation::confirmed() const {
  return std::ranges::all_of(
      pending_, [](const PendingRevocation& pending) { return pending.confirmation->load(); });
}

void Revoker::add(std::unique_ptr<Revocation> revocation) {
  if (revocation->confirmed()) {
    return;
  }
  pending_.push_back({std::move(revocation), loop_.now() + timeout_});
  if (pending_.size() == 1) {
    review();
  }
}

void Revoker::review() {
  pending_.remove_if([this](const Entry& pending) {
    return pending.revocation->confirmed() || pending.deadline <= loop_.now();
  });
  if (!pending_.empty()) {
    timer_ = loop_.after(review_interval, [this] { review(); });
  }
}

}  // namespace railyard
