#include "block.hpp"

#include <sys/shm.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>

namespace cuda_stand_in {
namespace {

Block::Header* attach(int segment) {
  void* const memory = shmat(segment, nullptr, 0);
  return reinterpret_cast<std::intptr_t>(memory) == -1 ? nullptr
                                                       : static_cast<Block::Header*>(memory);
}

/// Visits what each of the runs has in common with a range, and where in the range that begins.
template <class Runs, class Visit>
void for_overlaps(Runs& runs, std::size_t offset, std::size_t size, Visit visit) {
  auto run = runs.upper_bound(offset);
  for (run = run == runs.begin() ? run : std::prev(run);
       run != runs.end() && run->first < offset + size; ++run) {
    const std::size_t begin = std::max(offset, run->first);
    const std::size_t end = std::min(offset + size, run->first + run->second.size());
    if (begin < end) {
      visit(std::span(run->second).subspan(begin - run->first, end - begin), begin - offset);
    }
  }
}

}  // namespace

std::size_t page_size() { return static_cast<std::size_t>(getpagesize()); }

Block::Block(int device, std::size_t size)
    : name_{shmget(IPC_PRIVATE, page_size() + size, 0600), device, size, std::random_device()()},
      header_(attach(name_.segment)) {
  shmctl(name_.segment, IPC_RMID, nullptr);  // Linux still lets others attach
  require(header_ != nullptr, CUDA_ERROR_OUT_OF_MEMORY);
  header_->token = name_.token;
  std::memset(data(), static_cast<int>(0x80 | name_.token % 0x7f), size);
}

Block::Block(const Name& name) : name_(name), header_(attach(name.segment)) {
  require(header_ != nullptr, CUDA_ERROR_INVALID_HANDLE);
  if (header_->token != name.token || header_->freed) {
    shmdt(header_);
    throw Refusal{CUDA_ERROR_INVALID_HANDLE};
  }
}

Block::~Block() { shmdt(header_); }

std::byte* Block::data() const { return reinterpret_cast<std::byte*>(header_) + page_size(); }

void Block::read(std::size_t offset, std::span<std::byte> into) const {
  std::memcpy(into.data(), data() + offset, into.size());
  for_overlaps(stale_, offset, into.size(),
               [&](auto run, std::size_t at) { std::memcpy(&into[at], run.data(), run.size()); });
}

void Block::write(std::size_t offset, std::span<const std::byte> bytes) {
  std::memcpy(data() + offset, bytes.data(), bytes.size());
  for_overlaps(stale_, offset, bytes.size(),
               [&](auto run, std::size_t at) { std::memcpy(run.data(), &bytes[at], run.size()); });
}

void Block::freeze(std::size_t offset, std::size_t size) {
  std::size_t done = 0;
  const auto keep_up_to = [&](std::size_t end) {
    if (done < end) {
      stale_.try_emplace(offset + done, data() + offset + done, data() + offset + end);
    }
  };
  for_overlaps(stale_, offset, size, [&](auto run, std::size_t at) {
    keep_up_to(at);
    done = at + run.size();
  });
  keep_up_to(size);
}

}  // namespace cuda_stand_in
