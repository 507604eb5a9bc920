#pragma once

#include <atomic>
#include <initializer_list>

namespace railyard::apps {

/// The first of these signals only sets the flag. A second of the same kind ends the process.
const std::atomic<bool>& catch_interrupts(std::initializer_list<int> signals);

}  // namespace railyard::apps
