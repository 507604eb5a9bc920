#pragma once

// NIXL's headers for back ends include this name. NIXL's own file needs Abseil, whose copy in a
// wheel has no headers and no stable names. With this one, the plug-in imports no symbol of NIXL's,
// so it loads far enough under any release to refuse the wrong ones.

#include <cassert>
#include <iostream>

#define NIXL_ASSERT(condition) assert(condition)
#define NIXL_ERROR std::cerr
