#include "messages/tag_matcher.hpp"

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

namespace railyard {
namespace {

constexpr std::size_t fewest_buckets = 64;
// Most receives take one of the first messages, and so need no index.
constexpr std::size_t longest_scan = 8;

}  // namespace

[[gnu::noinline]] TagMatcher::ShapeUse& TagMatcher::add_shape(Shape shape) {
  std::erase_if(shapes_, [](const ShapeUse& use) { return use.receives == 0; });
  return shapes_.emplace_back(ShapeUse{shape});
}

[[gnu::noinline]] void TagMatcher::hash_newest() {
  while (posted_count() > posted_.size()) {
    grow_posted();
  }
  while (Posted* const receive = newest_.pop_front()) {
    receive->serial = ++serial_;
    ++use_of(shape_of(receive->filter)).receives;
    posted_.at(key_of(receive->filter)).push_back(*receive);
  }
  hashed_count_ = posted_count();
}

[[gnu::noinline]] TagMatcher::Posted* TagMatcher::look_up(std::uint64_t tag,
                                                          const void* source) const {
  Posted* earliest = nullptr;
  for (const ShapeUse& use : shapes_) {
    if (use.receives == 0) {
      continue;
    }
    for (Posted& receive : posted_.at(use.shape.key(tag, source))) {
      if (receive.filter.matches(tag, source)) {
        earliest = earliest != nullptr && earliest->serial < receive.serial ? earliest : &receive;
        break;
      }
    }
  }
  return earliest;
}

/// A bucket splits in two, so each stays in order.
void TagMatcher::grow_posted() {
  std::vector<PostedList> larger(std::max(2 * posted_.size(), fewest_buckets));
  for (PostedList& bucket : std::exchange(posted_.buckets, std::move(larger))) {
    while (Posted* const receive = bucket.front()) {
      posted_.at(key_of(receive->filter)).push_back(*receive);
    }
  }
}

void TagMatcher::add(Unexpected& message) {
  unexpected_.push_back(message);
  unexpected_count_.add();
  for (std::size_t index = 0; index < indexes_in_use_; ++index) {
    if (unexpected_count() > indexes_[index].table.size()) {
      fill_index(index);
    } else {
      link(index, message);
    }
  }
}

void TagMatcher::remove(Unexpected& message) {
  List<Unexpected, TagMatcher>::remove(message);
  for (Link& one : std::span(message.in_index).first(indexes_in_use_)) {
    one.unlink();
  }
  unexpected_count_.subtract();
  if (unexpected_.empty()) {
    indexes_in_use_ = 0;
  }
}

[[gnu::noinline]] TagMatcher::Unexpected* TagMatcher::search(const Filter& filter) {
  Unexpected* next = unexpected_.front();
  for (std::size_t left = longest_scan; next != nullptr && left != 0; --left) {
    if (filter.matches(next->tag, next->source)) {
      return next;
    }
    next = unexpected_.next(*next);
  }
  if (next == nullptr) {
    return nullptr;
  }
  const std::size_t index = index_for(shape_of(filter));
  for (Link& one : indexes_[index].table.at(key_of(filter))) {
    auto& message = static_cast<Unexpected&>(*reinterpret_cast<Links*>(&one - index));
    if (filter.matches(message.tag, message.source)) {
      return &message;
    }
  }
  return nullptr;
}

/// Builds the index if there is none, in place of the one that has gone unused for longest.
std::size_t TagMatcher::index_for(Shape shape) {
  const auto used = std::span(indexes_).first(indexes_in_use_);
  auto found = std::ranges::find(used, shape, &Index::shape);
  const bool is_new = found == used.end();
  if (is_new && used.size() == most_indexes) {
    found = std::ranges::min_element(used, {}, &Index::used_at);
  }
  const auto index = static_cast<std::size_t>(found - used.begin());
  indexes_[index].used_at = ++serial_;
  if (is_new) {
    indexes_in_use_ = std::max(indexes_in_use_, index + 1);
    indexes_[index].shape = shape;
    fill_index(index);
  }
  return index;
}

void TagMatcher::fill_index(std::size_t index) {
  if (auto& table = indexes_[index].table; unexpected_count() > table.size()) {
    table.buckets =
        std::vector<List<Link>>(std::max(std::bit_ceil(unexpected_count()), fewest_buckets));
  }
  for (Unexpected& message : unexpected_) {
    link(index, message);
  }
}

void TagMatcher::link(std::size_t index, Unexpected& message) {
  Index& its = indexes_[index];
  its.table.at(its.shape.key(message.tag, message.source)).push_back(message.in_index[index]);
}

}  // namespace railyard
