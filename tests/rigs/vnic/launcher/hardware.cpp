#include "launcher/hardware.hpp"

#include "core/port.hpp"

namespace vnic {
namespace {

template <auto field, bool value>
constexpr HardwareOption flag(std::string_view name, std::optional<Model> only_for = {}) {
  return {name, false, only_for,
          [](Hardware& device, std::string_view, std::string_view) { device.*field = value; }};
}

template <auto field, std::uint64_t least, std::uint64_t most>
constexpr HardwareOption number(std::string_view name, std::optional<Model> only_for = {}) {
  return {name, true, only_for,
          [](Hardware& device, std::string_view option, std::string_view text) {
            using Field = std::remove_reference_t<decltype(device.*field)>;
            device.*field = number_in(option, text, Field{least}, Field{most});
          }};
}

/// The words are in the order of the field's enumeration.
template <auto field, const auto& words>
constexpr HardwareOption choice(std::string_view name, std::optional<Model> only_for = {}) {
  return {
      name, true, only_for, [](Hardware& device, std::string_view option, std::string_view text) {
        std::string all(words.front());
        for (std::size_t i = 1; i < words.size(); ++i) {
          all.append(i + 1 < words.size() ? ", " : " or ").append(words[i]);
        }
        const auto* found = std::ranges::find(words, text);
        expect(found != words.end(),
               "there is no " + std::string(option) + " '" + std::string(text) + "'; use " + all);
        using Field = std::remove_reference_t<decltype(device.*field)>;
        device.*field = static_cast<Field>(found - words.begin());
      }};
}

constexpr std::array<std::string_view, 3> generations{"send", "read", "write"};
constexpr std::array<std::string_view, 3> speeds{"edr", "hdr", "ndr"};

void set_mtu(Hardware& device, std::string_view option, std::string_view text) {
  device.mtu = number_in(option, text, 256U, 4096U);
  expect(std::has_single_bit(*device.mtu), "--mtu takes 256, 512, 1024, 2048 or 4096");
}

constexpr std::array hardware_options{
    number<&Hardware::switch_number, 0, 255>("--switch"),
    number<&Hardware::late_writes_ms, 0, 3'600'000>("--late-writes"),
    number<&Hardware::max_mr, 1, most_mrs>("--max-mr"),
    number<&Hardware::max_mr_size, 1, UINT64_MAX>("--max-mr-size"),
    number<&Hardware::max_pages, 1, most_pages>("--max-pages"),
    number<&Hardware::max_writable_pages, 1, most_pages>("--max-writable-pages"),
    number<&Hardware::mr_time_us, 0, 60'000'000>("--mr-time"),
    number<&Hardware::page_time_ns, 0, 1'000'000'000>("--page-time"),
    flag<&Hardware::touches_pages, false>("--untouched"),

    choice<&Hardware::generation, generations>("--generation", Model::efa),
    number<&Hardware::max_ah, 1, most_ahs>("--max-ah", Model::efa),
    flag<&Hardware::checks_qkeys, false>("--ignore-qkeys", Model::efa),
    flag<&Hardware::checks_rdma_qkeys, false>("--ignore-rdma-qkeys", Model::efa),

    number<&Hardware::max_qp, 1, most_qps>("--max-qp", Model::mlx5),
    flag<&Hardware::ip, false>("--no-ip", Model::mlx5),
    flag<&Hardware::xrc, false>("--no-xrc", Model::mlx5),
    flag<&Hardware::blueflame, false>("--no-blueflame", Model::mlx5),
    flag<&Hardware::thread_domains, false>("--no-thread-domains", Model::mlx5),
    flag<&Hardware::relaxed_only, true>("--relaxed-only", Model::mlx5),
    choice<&Hardware::speed, speeds>("--speed", Model::mlx5),
    HardwareOption{"--mtu", true, Model::mlx5, set_mtu},
    flag<&Hardware::grh_required, true>("--grh-required", Model::mlx5),
    flag<&Hardware::virtual_function, true>("--virtual-function", Model::mlx5),
    flag<&Hardware::one_ip_subnet, true>("--one-ip-subnet", Model::mlx5),
    flag<&Hardware::roce, true>("--roce", Model::mlx5),
    number<&Hardware::gid_holes, 0, Port::most_gid_holes>("--gid-holes", Model::mlx5),
    number<&Hardware::bond_members, 0, 8>("--bond", Model::mlx5),
};

}  // namespace

const HardwareOption* HardwareOption::find(std::string_view name) {
  const auto* found = std::ranges::find(hardware_options, name, &HardwareOption::name);
  return found == hardware_options.end() ? nullptr : found;
}

Hardware plain_device(Model model) {
  Hardware device;
  device.model = model;
  if (model == Model::efa) {
    device.max_mr_size = std::uint64_t{1} << 40;
    device.max_pages = 24 << 20;
    device.max_writable_pages = 1 << 20;
  }
  return device;
}

}  // namespace vnic
