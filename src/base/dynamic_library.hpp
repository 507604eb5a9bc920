#pragma once

#include <railyard/result.hpp>

#include "base/immovable.hpp"

namespace railyard {

/// The base of a table of calls into a library that is loaded at first need, and never unloaded.
/// If the process has a library of that name already, wherever from, it is the one that is used.
class DynamicLibrary : Immovable {
 public:
  /// The calls may be used only if this is a success.
  [[nodiscard]] const Status& status() const { return status_; }

 protected:
  struct Symbol {
    template <class Call>
    operator Call*() const {
      return reinterpret_cast<Call*>(address);
    }

    void* address;
  };

  /// `package` is Debian's.
  DynamicLibrary(const char* name, const char* package);
  ~DynamicLibrary() = default;

  /// Binds as the linker would have: to `version`, which is the one that the call's declaration
  /// describes, unless another library has put a call of that name in front.
  Symbol find(const char* call, const char* version);

 private:
  void note_failure();

  const char* name_;
  const char* package_;
  void* handle_;
  Status status_;
};

}  // namespace railyard
