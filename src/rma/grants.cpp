#include "rma/grants.hpp"

namespace railyard {

[[gnu::noinline]] void LaneGrants::look_for(const LaneState& lane) {
  last_lane_ = &lane;
  last_ = &lanes_.try_emplace(lane.id, stream_, lane).first->second;
}

Grants* LaneGrants::of_open(std::uint64_t lane) {
  const LaneState* const found = stream_.lanes().find(lane);
  return found != nullptr && found->state != LaneState::State::closing ? &of(*found) : nullptr;
}

bool LaneGrants::on_extents(Decoder& body) {
  Grants* const grants = of_open(body.get<std::uint64_t>());
  return grants == nullptr || grants->on_extents(body);
}

bool LaneGrants::on_grant(Decoder& body) {
  const auto answer = body.get<wire::Grant>();
  Grants* const grants = of_open(answer.lane);
  return grants == nullptr || grants->on_grant(body, answer);
}

[[gnu::noinline]] void Grants::look_for(const KeyName& key) {
  const auto found = grants_.find(key.id);
  last_found_ = found != grants_.end() && found->second.answered ? &found->second : nullptr;
}

void Grants::ask(const Cursor& cursor) {
  // Until the lane has answered, the peer's worker may not know it.
  if (lane_.state == LaneState::State::working && ask(cursor.segment().key)) {
    for (const Segment& next : cursor.ahead(pmd::max_copies - 1)) {
      ask(next.key);
    }
  }
}

/// Returns whether it sent a question.
bool Grants::ask(const KeyName& key) {
  if (grants_.contains(key.id) ||
      !stream_.send(wire::Kind::look_up, bytes_of(wire::LookUp{key, lane_.id}))) {
    return false;
  }
  if (grants_.size() >= stream_.worker().settings().grants) {
    forget(~pmd::GroupMask{0});
  }
  grants_.emplace(key.id, Grant{.key = key});
  return true;
}

/// Only a NIC checks the addresses that a peer gives, so no other lane takes extents.
bool Grants::on_extents(Decoder& body) {
  while (!body.rest().empty()) {
    const auto extent = body.get<wire::Extent>();
    const std::uint64_t start = next_extents_.empty() ? 0 : next_extents_.back().end;
    if (!body.ok() || start + extent.size <= start || next_extents_.size() == wire::Extent::most) {
      return false;
    }
    next_extents_.push_back({start + extent.size, extent});
  }
  return lane_.port.needs_registration;
}

bool Grants::on_grant(Decoder& body, const wire::Grant& answer) {
  if (!next_extents_.empty() && extents_held_ + next_extents_.size() > wire::Extent::most) {
    forget(~pmd::GroupMask{0});
  }
  std::vector<Grant::Extent> extents = std::exchange(next_extents_, {});
  const auto found = grants_.find(answer.key_id);
  if (found == grants_.end() || found->second.answered) {
    return false;
  }
  Grant& grant = found->second;
  grant.answered = true;
  grant.size = answer.size;
  grant.needs_flush = answer.needs_flush != 0;
  if (answer.memory.rights != 0) {
    grant.extents = std::move(extents);
    extents_held_ += grant.extents.size();
    if (grant.extents_end() > grant.size) {
      return false;
    }
    grant.import = lane_.driver->import(answer.memory, grant.size - grant.extents_end())
                       .value_or(pmd::Import{});
    grant.mapped =
        lane_.same_host() ? lane_.same_host()->mapping_of(grant.import) : pmd::MappedMemory{};
  } else if (!body.rest().empty() && lane_.driver->capabilities().same_host != nullptr) {
    grant.shared = shared({answer.key_id, answer.size, body.get<wire::Share>().handle});
    grant.size = grant.shared->size();
    grant.stamp = answer.memory.key;
  }
  return true;
}

std::shared_ptr<SharedRange> Grants::shared(const wire::Share& share) {
  if (shared_.size() >= stream_.worker().settings().grants) {
    shared_.clear();
  }
  std::shared_ptr<SharedRange>& known = shared_[share.key_id];
  if (!known) {
    known = std::make_shared<SharedRange>(share.handle, share.size);
  }
  return known;
}

void Grants::forget(pmd::GroupMask groups) {
  last_found_ = nullptr;
  std::erase_if(shared_, [groups](const auto& entry) {
    return (mask_of(group_of(entry.first)) & groups) != 0;
  });
  // An answer that is still to come was made after the recall, and so stands.
  std::erase_if(grants_, [this, groups](const auto& entry) {
    const bool goes = entry.second.answered && (mask_of(group_of(entry.first)) & groups) != 0;
    extents_held_ -= goes ? entry.second.extents.size() : 0;
    return goes;
  });
}

void Grants::forget_key(std::uint64_t id) {
  last_found_ = nullptr;
  shared_.erase(id);
  if (const auto found = grants_.find(id); found != grants_.end() && found->second.answered) {
    extents_held_ -= found->second.extents.size();
    grants_.erase(found);
  }
}

}  // namespace railyard
