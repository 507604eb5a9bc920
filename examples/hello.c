// A server and a client in one process, in C. Options choose the rail: try `--net 'tcp0(lo)'`.

#include <stdio.h>
#include <stdlib.h>

#include <railyard/railyard.h>

enum { GREET = 1 };

static void check(ry_status status) {
  if (status != RY_OK) {
    fprintf(stderr, "hello: %s\n", ry_error_detail(ry_last_error()));
    exit(1);
  }
}

static void greet(const ry_event* call) {
  char answer[64];
  const int shown = call->size < 50 ? (int)call->size : 50;
  const int size = snprintf(answer, sizeof answer, "hello, %.*s", shown, (const char*)call->data);
  check(ry_reply(call->responder, answer, (size_t)size, NULL, NULL));
}

static void serve(void* context, ry_worker* worker) {
  const ry_handler handler = {.struct_size = sizeof handler, .callback = greet, .context = context};
  check(ry_worker_on_call(worker, GREET, &handler));
}

int main(int argc, char** argv) {
  ry_config* config;
  ry_node* server;
  ry_node* client;
  check(ry_config_from_arguments(argc, argv, &config));
  check(ry_node_start(config, &server));
  check(ry_node_launch(server, RY_PIN, serve, NULL));
  check(ry_node_start(config, &client));
  ry_config_destroy(config);

  ry_worker* worker;
  ry_session* session;
  ry_payload* reply;
  ry_session_info* info;
  check(ry_node_attach(client, RY_PIN, &worker));
  check(ry_worker_connect(worker, ry_node_address(server), NULL, &session));
  check(ry_call_and_wait(session, GREET, "world", 5, RY_NO_DEADLINE, &reply));
  check(ry_session_describe(session, &info));
  printf("%.*s (over %s)\n", (int)ry_payload_size(reply), (const char*)ry_payload_data(reply),
         info->driver);

  ry_free(info);
  ry_payload_destroy(reply);
  ry_session_release(session);
  ry_worker_release(worker);
  ry_node_destroy(client);
  ry_node_destroy(server);
  return 0;
}
