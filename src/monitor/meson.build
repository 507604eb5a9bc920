sources = files(
  'control_address.cpp',
  'control_socket.cpp',
  'counter_sum.cpp',
  'figures.cpp',
  'metrics_endpoint.cpp',
  'prometheus.cpp',
  'status_json.cpp',
  'telemetry.cpp',
)
