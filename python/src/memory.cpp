#include "memory.hpp"

#include <nanobind/ndarray.h>

#include "buffer.hpp"
#include "operation.hpp"

namespace railyard::python {
namespace {

void require_whole_pages(std::string_view what, std::uint64_t size, std::size_t page_size) {
  if (page_size == 0 || size % page_size != 0) {
    const std::string complaint = std::string(what) + " of " + std::to_string(size) +
                                  " bytes holds no whole number of pages of " +
                                  std::to_string(page_size) + " bytes; check page_size";
    throw nb::value_error(complaint.c_str());
  }
}

PageList list_local_pages(const std::vector<const OwnedRegion*>& regions, std::size_t page_size) {
  std::vector<PageRun> runs;
  for (const OwnedRegion* region : regions) {
    const std::size_t size = region->get().bytes().size();
    require_whole_pages("a region", size, page_size);
    runs.push_back({.region = &region->get(), .page_size = page_size, .count = size / page_size});
  }
  return PageList::create(runs).value();
}

RemotePageList list_remote_pages(const std::vector<nb::bytes>& encoded, std::size_t page_size) {
  std::vector<Key> keys;
  keys.reserve(encoded.size());  // The runs point into it.
  std::vector<RemotePageRun> runs;
  for (const nb::bytes& each : encoded) {
    const Key& key = keys.emplace_back(key_of(each));
    require_whole_pages("a key", key.size(), page_size);
    runs.push_back({.key = &key, .page_size = page_size, .count = key.size() / page_size});
  }
  return RemotePageList::create(runs).value();
}

/// The array keeps `owner` alive, which must keep the region open.
auto view_of(const OwnedRegion& region, std::optional<int> gpu, nb::handle owner) {
  const MutableBytes bytes = region.get().bytes();
  return nb::ndarray<nb::array_api, std::uint8_t>(
      bytes.data(), {bytes.size()}, owner, {}, nb::dtype<std::uint8_t>(),
      gpu ? nb::device::cuda::value : nb::device::cpu::value, gpu.value_or(0));
}

void revoke(const Lease& lease, const Worker& worker, Operation& operation) {
  operation.start([&](Finisher finish) {
    lease.revoke(worker, std::move(finish)).value();
    return Function<void()>();
  });
}

}  // namespace

const Region& OwnedRegion::get() const {
  if (!region_) {
    throw nb::value_error("the region is closed");
  }
  return region_;
}

void OwnedRegion::close() {
  if (!region_) {
    return;
  }
  const Reference owner = std::move(owner_);
  Region region = std::move(region_);
  const WithoutGil released;
  region = {};
}

void bind_memory(nb::module_& module) {
  nb::class_<OwnedRegion>(module, "Region")
      .def("key", [](const OwnedRegion& self) { return to_python(self.get().key().encoded()); })
      .def("view", view_of, nb::arg().none(), nb::arg())
      .def("close", &OwnedRegion::close);
  nb::class_<Lease>(module, "Lease")
      .def("key", [](const Lease& self) { return to_python(self.key().encoded()); })
      .def("revoke", revoke);
  nb::class_<PageList>(module, "PageList")
      .def_static("create", list_local_pages)
      .def("size", &PageList::size)
      .def("lease", [](const PageList& self, const Buffer& indices, std::uint8_t rights) {
        const std::vector<PageIndex> pages = indices_in(indices);
        const WithoutGil released;
        return self.lease(pages, static_cast<Rights>(rights)).value();
      });
  nb::class_<RemotePageList>(module, "RemotePageList")
      .def_static("create", list_remote_pages)
      .def("size", &RemotePageList::size);
}

}  // namespace railyard::python
