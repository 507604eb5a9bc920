#include "base/dynamic_library.hpp"

#include <dlfcn.h>

#include "base/errors.hpp"

namespace railyard {

DynamicLibrary::DynamicLibrary(const char* name, const char* package)
    : name_(name), package_(package), handle_(::dlopen(name, RTLD_NOW)) {
  if (handle_ == nullptr) {
    note_failure();
  }
}

DynamicLibrary::Symbol DynamicLibrary::find(const char* call, const char* version) {
  void* const own = status_ ? ::dlvsym(handle_, call, version) : nullptr;
  if (own == nullptr) {
    note_failure();
    return {};
  }
  void* const first = ::dlsym(RTLD_DEFAULT, call);
  return {first != nullptr && first != ::dlsym(handle_, call) ? first : own};
}

void DynamicLibrary::note_failure() {
  if (status_) {
    status_ =
        fail(Errc::no_device, "cannot load {} ({}); install the package {}, or its equivalent",
             name_, ::dlerror(), package_);
  }
}

}  // namespace railyard
