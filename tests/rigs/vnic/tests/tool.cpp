#include "tests/tool.hpp"

#include <sstream>

#include <gtest/gtest.h>

namespace vnic::test {

std::string tool(const std::string& arguments) {
  const std::string command = R"("$VNIC" --fabric "$VNIC_FABRIC" --host 0 )" + arguments;
  FILE* pipe = popen(command.c_str(), "r");
  std::string output(1 << 16, '\0');
  output.resize(std::fread(output.data(), 1, output.size(), pipe));
  EXPECT_EQ(pclose(pipe), 0) << command;
  return output;
}

std::uint64_t figure(int device, const std::string& name) {
  std::istringstream lines(tool("--stats"));
  std::string line;
  for (int i = -1; i <= device; ++i) {  // the first has only a brace
    std::getline(lines, line);
  }
  const std::string key = '"' + name + "\": ";
  if (std::isdigit(name[0]) != 0 && line.find(key) == std::string::npos) {
    return 0;
  }
  return std::stoull(line.substr(line.find(key)).substr(key.size()));
}

}  // namespace vnic::test
