// Stands in for the library of NIXL's that logs its release.

extern "C" const char* release_to_log(bool with_label) {
  return with_label ? "NIXL version: " : "7.10.2";
}
