// The drivers, from the most to the least preferred: each one's net, its name and its `NetTraits`.
// Its folder is `src/NAME_pmd`, and its entry `railyard::NAME::open_rails`. Meson reads this too.

RAILYARD_DRIVER(shm, shm, .by_default = true, .same_host = true, .ends_with_process = true)
RAILYARD_DRIVER(o2ib, ib, .by_default = true, .on_verbs = true)
RAILYARD_DRIVER(efa, efa, .by_default = true, .on_verbs = true)
RAILYARD_DRIVER(dpdk, eth, .on_eal_port = true)
RAILYARD_DRIVER(tcp, tcp, .ends_with_process = true, .on_interface = true)

#undef RAILYARD_DRIVER
