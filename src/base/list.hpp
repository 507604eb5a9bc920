#pragma once

#include "base/immovable.hpp"

namespace railyard {

/// Inherit one per `Tag` to be in one `List` of that tag at a time. Leaves its list when destroyed.
template <class Tag = void>
class ListHook : Immovable {
 public:
  ListHook() = default;
  ~ListHook() { unlink(); }

  [[nodiscard]] bool linked() const { return next_ != this; }
  void unlink() {
    if (linked()) {
      previous_->next_ = next_;
      next_->previous_ = previous_;
      previous_ = next_ = this;
    }
  }

 private:
  template <class, class>
  friend class List;

  ListHook* previous_ = this;
  ListHook* next_ = this;
};

/// An intrusive, doubly linked list. It owns nothing and never allocates.
template <class T, class Tag = void>
class List : Immovable {
 public:
  List() = default;
  ~List() {
    while (pop_front() != nullptr) {
    }
  }

  [[nodiscard]] bool empty() const { return !head_.linked(); }
  [[nodiscard]] T* front() const { return item(head_.next_); }
  [[nodiscard]] T* next(const T& current) const {
    return item(static_cast<const Hook&>(current).next_);
  }

  /// An item must stay in the list while an iterator is at it.
  class Iterator {
   public:
    T& operator*() const { return static_cast<T&>(*hook_); }
    Iterator& operator++() {
      hook_ = hook_->next_;
      return *this;
    }
    bool operator==(const Iterator&) const = default;

   private:
    friend class List;
    explicit Iterator(ListHook<Tag>* hook) : hook_(hook) {}

    ListHook<Tag>* hook_;
  };
  [[nodiscard]] Iterator begin() const { return Iterator(head_.next_); }
  [[nodiscard]] Iterator end() const { return Iterator(const_cast<Hook*>(&head_)); }

  [[nodiscard]] T* back() const { return item(head_.previous_); }
  [[nodiscard]] T* previous(const T& current) const {
    return item(static_cast<const Hook&>(current).previous_);
  }

  /// At the front if `place` is null. Takes `added` out of the list it is in, if any.
  void insert_after(T* place, T& added) {
    Hook& hook = added;
    hook.unlink();
    hook.previous_ = place != nullptr ? place : &head_;
    hook.next_ = hook.previous_->next_;
    hook.previous_->next_ = hook.next_->previous_ = &hook;
  }

  /// Takes `added` out of the list it is in, if any.
  void push_back(T& added) {
    Hook& hook = added;
    hook.unlink();
    hook.previous_ = head_.previous_;
    hook.next_ = &head_;
    head_.previous_->next_ = &hook;
    head_.previous_ = &hook;
  }

  T* pop_front() {
    T* first = front();
    if (first != nullptr) {
      remove(*first);
    }
    return first;
  }

  /// Moves everything in `other` to the back of this list.
  void take_all(List& other) {
    if (!other.empty()) {
      other.head_.next_->previous_ = head_.previous_;
      head_.previous_->next_ = other.head_.next_;
      other.head_.previous_->next_ = &head_;
      head_.previous_ = other.head_.previous_;
      other.head_.previous_ = other.head_.next_ = &other.head_;
    }
  }

  static void remove(T& removed) { static_cast<Hook&>(removed).unlink(); }
  static bool is_listed(const T& candidate) { return static_cast<const Hook&>(candidate).linked(); }

 private:
  using Hook = ListHook<Tag>;

  T* item(Hook* hook) const { return hook == &head_ ? nullptr : static_cast<T*>(hook); }

  Hook head_;
};

}  // namespace railyard
