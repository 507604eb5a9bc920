#pragma once

#include <cstdlib>
#include <string>

#include <gtest/gtest.h>

#include "base/immovable.hpp"

namespace railyard::test {

/// Changes the guest's network until it is destroyed.
class Fault : Immovable {
 public:
  Fault(const std::string& command, std::string undo) : undo_(std::move(undo)) { run(command); }
  ~Fault() { run(undo_); }

 private:
  static void run(const std::string& command) {
    EXPECT_EQ(std::system(command.c_str()), 0) << command;
  }

  std::string undo_;
};

}  // namespace railyard::test
