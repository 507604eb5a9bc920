#pragma once

namespace railyard {

/// A word that is null until the process loads a further shared library: the link from the last one
/// in the loader's list, which from now on is never unloaded. Null if that one has just gone.
void* const* next_library_link();

}  // namespace railyard
