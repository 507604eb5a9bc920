#pragma once

#include <railyard/function.hpp>

namespace railyard {

/// For work that may sleep in the kernel for long: name look-ups and registration. Nothing waits
/// for it, so the task must own whatever it uses.
void run_in_background(Function<void()> task);

}  // namespace railyard
