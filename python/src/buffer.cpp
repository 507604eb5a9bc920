#include "buffer.hpp"

#include <cstring>
#include <limits>

#include <nanobind/ndarray.h>

namespace railyard::python {
namespace {

/// DLPack's `DLManagedTensorVersioned`. The older `DLManagedTensor` begins with its tensor.
struct VersionedTensor {
  static constexpr std::uint64_t read_only = 1;
  static constexpr std::uint64_t copied = 2;

  std::uint32_t major;
  std::uint32_t minor;
  void* context;
  void (*deleter)(VersionedTensor*);
  std::uint64_t flags;
  nb::dlpack::dltensor tensor;
};

Buffer of_memoryview(nb::handle object) {
  if (PyMemoryView_Check(object.ptr()) == 0) {
    throw nb::type_error("expected a memoryview");
  }
  const Py_buffer& view = *PyMemoryView_GET_BUFFER(object.ptr());
  std::string_view format = view.format;
  if (format.find_first_of("@=<") == 0) {
    format.remove_prefix(1);
  }
  const auto is_one_of = [format](std::string_view codes) {
    return format.size() == 1 && codes.find(format) != std::string_view::npos;
  };
  return {.owner = Reference(object),
          .bytes = {static_cast<std::byte*>(view.buf), static_cast<std::size_t>(view.len)},
          .item_size = static_cast<std::size_t>(view.itemsize),
          .signed_items = is_one_of("bhilqn"),
          .integer_items = is_one_of("bhilqnBHILQN"),
          .contiguous = PyBuffer_IsContiguous(&view, 'C') != 0,
          .read_only = view.readonly != 0};
}

bool is_on_device(const nb::dlpack::device& device) {
  switch (device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return false;
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      // This fails where CUDA cannot be used, and the pointer would be taken for the host's.
      cuda::after_event(nullptr).value();
      return true;
    default:
      throw nb::value_error("the array is on neither the CPU nor a CUDA device; move it to one");
  }
}

Buffer of_tensor(nb::handle owner, const nb::dlpack::dltensor& tensor, bool read_only) {
  constexpr std::size_t bits_per_byte = 8;
  std::int64_t count = 1;
  bool contiguous = true;
  for (std::int32_t axis = tensor.ndim - 1; axis >= 0; --axis) {
    contiguous = contiguous && (tensor.strides == nullptr || tensor.shape[axis] == 1 ||
                                tensor.strides[axis] == count);
    count *= tensor.shape[axis];
  }
  const std::size_t item_bits = std::size_t{tensor.dtype.bits} * tensor.dtype.lanes;
  const std::size_t bits = static_cast<std::size_t>(count) * item_bits;
  const auto code = static_cast<nb::dlpack::dtype_code>(tensor.dtype.code);
  return {
      .owner = Reference(owner),
      .bytes = {static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                (bits + bits_per_byte - 1) / bits_per_byte},
      .item_size = item_bits / bits_per_byte,
      .signed_items = code == nb::dlpack::dtype_code::Int,
      .integer_items = code == nb::dlpack::dtype_code::Int || code == nb::dlpack::dtype_code::UInt,
      .contiguous = contiguous || count == 0,
      .read_only = read_only,
      .on_device = is_on_device(tensor.device)};
}

/// The capsule is kept rather than consumed, so its own destructor frees the tensor. That may wait
/// for the GIL, which `nb::ndarray` could not survive at exit.
Buffer of_capsule(nb::handle capsule) {
  const auto contents = [capsule](const char* name) {
    return PyCapsule_IsValid(capsule.ptr(), name) != 0 ? PyCapsule_GetPointer(capsule.ptr(), name)
                                                       : nullptr;
  };
  if (const auto* const plain = static_cast<nb::dlpack::dltensor*>(contents("dltensor"))) {
    return of_tensor(capsule, *plain, false);
  }
  const auto* const versioned = static_cast<VersionedTensor*>(contents("dltensor_versioned"));
  if (versioned == nullptr || versioned->major != 1) {
    throw nb::type_error("__dlpack__ returned no unused capsule of DLPack 0 or 1");
  }
  // What is written to a copy would never reach the array.
  const std::uint64_t unwritable = VersionedTensor::read_only | VersionedTensor::copied;
  return of_tensor(capsule, versioned->tensor, (versioned->flags & unwritable) != 0);
}

bool holds_indices(const Buffer& buffer) {
  return buffer.integer_items &&
         (buffer.item_size == sizeof(std::int32_t) || buffer.item_size == sizeof(std::int64_t));
}

template <class Integer>
std::vector<PageIndex> narrowed(Bytes bytes) {
  std::vector<PageIndex> indices(bytes.size() / sizeof(Integer));
  for (std::size_t at = 0; at < indices.size(); ++at) {
    Integer index = 0;
    std::memcpy(&index, &bytes[at * sizeof index], sizeof index);
    if (!std::in_range<PageIndex>(index)) {
      throw BadResultAccess(Error(Errc::out_of_range, "no list has a page " + std::to_string(index))
                                .with(Outcome::not_delivered));
    }
    indices[at] = static_cast<PageIndex>(index);
  }
  return indices;
}

}  // namespace

Precondition precondition_for(Stream stream) {
  return stream ? cuda::after_stream(reinterpret_cast<void*>(*stream)).value() : Precondition();
}

std::vector<PageIndex> indices_in(const Buffer& buffer) {
  if (buffer.item_size == sizeof(std::int32_t)) {
    return buffer.signed_items ? narrowed<std::int32_t>(buffer.bytes)
                               : narrowed<std::uint32_t>(buffer.bytes);
  }
  return buffer.signed_items ? narrowed<std::int64_t>(buffer.bytes)
                             : narrowed<std::uint64_t>(buffer.bytes);
}

void bind_buffers(nb::module_& module) {
  nb::class_<Buffer>(module, "Buffer")
      .def_static("of_memoryview", of_memoryview)
      .def_static("of_capsule", of_capsule, nb::arg().none())
      .def_prop_ro("size", [](const Buffer& self) { return self.bytes.size(); })
      .def_prop_ro("holds_indices", holds_indices)
      .def_ro("contiguous", &Buffer::contiguous)
      .def_ro("read_only", &Buffer::read_only)
      .def_ro("on_device", &Buffer::on_device);
  module.def("copy", [](const Buffer& to, const Buffer& from) {
    const WithoutGil released;
    copy_memory(to.bytes, from.bytes).value();
  });
}

}  // namespace railyard::python
