#include "rma/grants.hpp"

namespace railyard {

[[gnu::noinline]] void LaneGrants::look_for(const LaneState& lane) {
  last_lane_ = &lane;
  last_ = &lanes_.try_emplace(lane.id, stream_, lane).first->second;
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

bool Grants::on_grant(const wire::Grant& answer, const wire::Share* share, Bytes pieces) {
  const auto found = grants_.find(answer.key_id);
  if (found == grants_.end() || found->second.answered) {
    return false;
  }
  Grant& grant = found->second;
  grant.answered = true;
  grant.size = answer.size;
  grant.needs_flush = answer.needs_flush != 0;
  if (share != nullptr && lane_.driver->capabilities().same_host) {
    grant.shared = shared({answer.key_id, answer.size, share->handle});
    grant.size = grant.shared->size();
    grant.stamp = answer.memory.key;
  } else if (answer.memory.rights != 0) {
    grant.import = lane_.driver->import(answer.memory, answer.size).value_or(pmd::Import{});
    grant.mapped =
        lane_.same_host() ? lane_.same_host()->mapping_of(grant.import) : pmd::MappedMemory{};
    if (!pieces.empty()) {
      take_pieces(grant, Decoder(pieces));
    }
  }
  return true;
}

/// The grant ends where its keys do, so that no offset within it lacks one.
void Grants::take_pieces(Grant& grant, Decoder fields) {
  grant.pieces = fields.get<wire::GrantPieces>();
  std::uint64_t covered = std::min(grant.size, grant.pieces.first_size);
  while (fields.rest().size() >= sizeof(std::uint64_t)) {
    grant.further_keys.push_back(fields.get<std::uint64_t>());
    covered += std::min(grant.size - covered, grant.pieces.size);
  }
  grant.size = covered;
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
  std::erase_if(grants_, [groups](const auto& entry) {
    return entry.second.answered && (mask_of(group_of(entry.first)) & groups) != 0;
  });
}

}  // namespace railyard
