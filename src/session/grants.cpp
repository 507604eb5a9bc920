#include "session/grants.hpp"

#include "session/link.hpp"

namespace railyard {
namespace {

constexpr std::size_t most_grants = 4096;

}  // namespace

void Grants::ask(const KeyName& key, LaneId lane, Link& link) {
  if (link.send(wire::Kind::look_up, bytes_of(wire::LookUp{key, lane}))) {
    if (grants_.size() >= most_grants) {
      forget(~pmd::GroupMask{0});
    }
    grants_.emplace(key.id, Grant{.key = key});
  }
}

bool Grants::on_grant(const wire::Grant& answer, pmd::Lane& lane) {
  const auto found = grants_.find(answer.key_id);
  if (found == grants_.end() || found->second.answered) {
    return false;
  }
  Grant& grant = found->second;
  grant.answered = true;
  grant.size = answer.size;
  if (answer.memory.rights != 0) {
    grant.import = lane.import(answer.memory, answer.size).value_or(pmd::Import{});
  }
  return true;
}

void Grants::forget(pmd::GroupMask groups) {
  // An answer that is still to come was made after the recall, and so stands.
  std::erase_if(grants_, [groups](const auto& entry) {
    return entry.second.answered && (mask_of(group_of(entry.first)) & groups) != 0;
  });
}

}  // namespace railyard
