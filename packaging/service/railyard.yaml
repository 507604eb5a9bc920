# The settings of railyardd.service. `man railyard.yaml` lists them all.
# After a change:
#   railyard config check --config /etc/railyard/railyard.yaml
#   sudo systemctl restart railyardd

# Only this host can connect, until this is an address that others reach.
listen: 127.0.0.1:7988

# All hosts of a cluster need the same key. After a change: sudo systemctl reload railyardd
key-file: /etc/railyard/key

# The rails. By default: shared memory, every RDMA port, and TCP.
#net: [shm, o2ib0(mlx5_0), tcp0(eth0)]

# Every holder of the cluster key can use these, with the rights of the user railyard.
#export:
#  - models=/srv/models
#  - inbox=/var/lib/railyard,rw

# A worker on each of these lcores, and huge pages. By default: one worker, and ordinary pages.
#eal: [-l, 2-5, --in-memory]

# For Prometheus. It answers anyone who can reach it.
#metrics: 127.0.0.1:9988
