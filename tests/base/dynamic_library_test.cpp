#include "base/dynamic_library.hpp"

#include <infiniband/mlx5dv.h>

#include "support/expect.hpp"

namespace railyard::test {
namespace {

/// libmlx5 has two versions of this call, which fill in different structures.
struct OneCall final : DynamicLibrary {
  OneCall(const char* library, const char* version)
      : DynamicLibrary(library, "its-package"), call(find("mlx5dv_init_obj", version)) {}

  decltype(&mlx5dv_init_obj) call;
};

TEST(DynamicLibrary, BindsTheVersionThatIsNamed) {
  const OneCall older("libmlx5.so.1", "MLX5_1.0");
  const OneCall newer("libmlx5.so.1", "MLX5_1.2");
  EXPECT_THAT(older.status(), Succeeds());
  EXPECT_THAT(newer.status(), Succeeds());
  EXPECT_NE(older.call, newer.call);
}

TEST(DynamicLibrary, NamesThePackageOfWhatIsMissing) {
  for (const char* const library : {"libmlx5.so.1", "libabsent.so.1"}) {
    const OneCall missing(library, "MLX5_99.0");
    EXPECT_THAT(missing.status(), FailsWith(Errc::no_device, library));
    EXPECT_THAT(missing.status(), FailsWith(Errc::no_device, "install the package its-package"));
  }
}

}  // namespace
}  // namespace railyard::test
