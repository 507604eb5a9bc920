#include "common/interrupts.hpp"

#include <csignal>

namespace railyard::apps {

const std::atomic<bool>& catch_interrupts(std::initializer_list<int> signals) {
  static std::atomic<bool> interrupted;
  for (const int number : signals) {
    struct sigaction action{};
    ::sigaction(number, nullptr, &action);
    if (number != SIGHUP || action.sa_handler != SIG_IGN) {  // as under nohup
      action.sa_handler = [](int) { interrupted = true; };
      action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
      ::sigaction(number, &action, nullptr);
    }
  }
  return interrupted;
}

}  // namespace railyard::apps
