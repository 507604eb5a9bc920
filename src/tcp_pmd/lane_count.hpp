#pragma once

#include "base/interfaces.hpp"

namespace railyard::tcp {

/// How many connections one worker needs in order to fill a link, for `pmd::RailInfo::lanes`.
unsigned lanes_for(const LinkInfo& link);

}  // namespace railyard::tcp
