#pragma once

#include <railyard/function.hpp>

namespace railyard {

/// Runs work that may sleep in the kernel for long, such as a name look-up or a registration.
/// Nothing waits for the task, so it must own whatever it uses.
void run_in_background(Function<void()> task);

}  // namespace railyard
