#pragma once

#include <string_view>

namespace railyard::apps {

/// Tells the service manager of a state such as `READY=1`, if `$NOTIFY_SOCKET` names one.
void notify_systemd(std::string_view state);

}  // namespace railyard::apps
