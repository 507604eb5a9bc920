#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "base/counter.hpp"
#include "base/list.hpp"

namespace railyard {

/// Matches tagged messages with receives: a message finds the earliest receive that takes it, and a
/// receive the earliest message. It owns neither, and allocates only to grow.
///
/// A filter's *shape* is its mask, and whether it names a source. Within one shape a match is an
/// equality, which a hash table finds. So the cost grows with the shapes in use, and not with the
/// entries. Most traffic matches in the order in which it was posted, and so needs no table: the
/// newest receives enter theirs only when a message passes the first of them, or they are many.
class TagMatcher : Immovable {
 public:
  /// The messages that wait are indexed for this many shapes, the most recently used.
  static constexpr std::size_t most_indexes = 6;

  struct Filter {
    [[nodiscard]] bool matches(std::uint64_t its_tag, const void* its_source) const {
      return ((its_tag ^ tag) & mask) == 0 && (source == nullptr || source == its_source);
    }

    std::uint64_t tag = 0;
    std::uint64_t mask = 0;
    const void* source = nullptr;  ///< null for any
  };

  /// The base of a receive. Its filter must not change while it is posted.
  struct Posted : ListHook<TagMatcher> {
    Filter filter{};
    std::uint64_t serial = 0;  ///< 0 unless it is in the table
  };

  struct Link : ListHook<> {};
  struct Links {
    std::array<Link, most_indexes> in_index;
  };
  /// The base of a message that no receive has taken.
  struct Unexpected : Links, ListHook<TagMatcher> {
    std::uint64_t tag = 0;
    const void* source = nullptr;
  };

  // Any thread may ask these two.
  [[nodiscard]] std::size_t posted_count() const { return posted_count_.get(); }
  [[nodiscard]] std::size_t unexpected_count() const { return unexpected_count_.get(); }

  void add(Posted& receive) {
    newest_.push_back(receive);
    posted_count_.add();
    if (posted_count() - hashed_count_ > most_unhashed) [[unlikely]] {
      hash_newest();
    }
  }
  void remove(Posted& receive) {
    PostedList::remove(receive);
    posted_count_.subtract();
    if (receive.serial != 0) {
      receive.serial = 0;
      --hashed_count_;
      --use_of(shape_of(receive.filter)).receives;
    }
  }
  /// The earliest receive that takes such a message, or null.
  [[nodiscard]] Posted* find(std::uint64_t tag, const void* source) {
    if (Posted* const older = hashed_count_ != 0 ? look_up(tag, source) : nullptr) {
      return older;
    }
    if (Posted* const first = newest_.front();
        first == nullptr || first->filter.matches(tag, source)) [[likely]] {
      return first;
    }
    hash_newest();
    return look_up(tag, source);
  }
  /// After this every posted receive has a `serial`, which rises in the order of posting.
  void hash_newest();

  void add(Unexpected& message);
  void remove(Unexpected& message);
  /// The earliest message that the filter takes, or null.
  [[nodiscard]] Unexpected* find(const Filter& filter) {
    return unexpected_.empty() ? nullptr : search(filter);
  }

 private:
  using PostedList = List<Posted, TagMatcher>;

  /// This bounds the pause in which they enter the table.
  static constexpr std::size_t most_unhashed = 1024;
  static constexpr std::uint64_t golden = 0x9e3779b97f4a7c15;

  struct Shape {
    /// It is equal for a message and for each filter of this shape that takes it.
    [[nodiscard]] std::uint64_t key(std::uint64_t tag, const void* source) const {
      const std::uint64_t who = directed ? reinterpret_cast<std::uintptr_t>(source) : 0;
      return (tag & mask) + (who ^ mask) * golden;
    }
    bool operator==(const Shape&) const = default;

    std::uint64_t mask = 0;
    bool directed = false;
  };
  struct ShapeUse {
    Shape shape;
    std::size_t receives = 0;
  };

  /// A hash table whose buckets keep their entries in the order of arrival.
  template <class Bucket>
  struct Table {
    [[nodiscard]] std::size_t size() const { return buckets.size(); }
    Bucket& at(std::uint64_t key) { return buckets[place_of(key)]; }
    [[nodiscard]] const Bucket& at(std::uint64_t key) const { return buckets[place_of(key)]; }
    [[nodiscard]] std::size_t place_of(std::uint64_t key) const {
      return (((key ^ (key >> 32U)) * golden) >> 32U) & (size() - 1);
    }

    std::vector<Bucket> buckets;  ///< a power of two of them
  };
  struct Index {
    Shape shape;
    std::uint64_t used_at = 0;
    Table<List<Link>> table;
  };

  static Shape shape_of(const Filter& filter) { return {filter.mask, filter.source != nullptr}; }
  static std::uint64_t key_of(const Filter& filter) {
    return shape_of(filter).key(filter.tag, filter.source);
  }
  ShapeUse& use_of(Shape shape) {
    for (ShapeUse& use : shapes_) {
      if (use.shape == shape) {
        return use;
      }
    }
    return add_shape(shape);
  }
  ShapeUse& add_shape(Shape shape);
  void grow_posted();
  [[nodiscard]] Posted* look_up(std::uint64_t tag, const void* source) const;

  Unexpected* search(const Filter& filter);
  std::size_t index_for(Shape shape);
  void fill_index(std::size_t index);
  void link(std::size_t index, Unexpected& message);

  std::uint64_t serial_ = 0;
  Counter posted_count_;
  std::size_t hashed_count_ = 0;
  PostedList newest_;  ///< in order, and all later than those in the table
  std::vector<ShapeUse> shapes_;
  Table<PostedList> posted_;

  List<Unexpected, TagMatcher> unexpected_;  ///< in the order of arrival
  Counter unexpected_count_;
  std::size_t indexes_in_use_ = 0;
  std::array<Index, most_indexes> indexes_{};
};

}  // namespace railyard
