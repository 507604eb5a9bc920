// Railyard for C99, and for any language that calls C. Each function does what its namesake in the
// C++ headers does, under the same rules about threads and buffers. docs/c.md has the conventions:
//
// - A failure returns its code, leaves results untouched, and sets `ry_last_error`.
// - A result comes through a pointer, which may be NULL if it is not wanted.
// - A handle that comes as a result is yours to release or destroy, in any order. NULL is ignored.
// - A structure that begins with `struct_size` may grow. Zero it, and set that to its `sizeof`.

#ifndef RAILYARD_RAILYARD_H
#define RAILYARD_RAILYARD_H

// NOLINTBEGIN(modernize-*, readability-identifier-naming, performance-enum-size): this is C

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct ry_batch ry_batch;
typedef struct ry_claim ry_claim;
typedef struct ry_config ry_config;
typedef struct ry_error ry_error;
typedef struct ry_lease ry_lease;
typedef struct ry_node ry_node;
typedef struct ry_page_list ry_page_list;
typedef struct ry_payload ry_payload;
typedef struct ry_queue ry_queue;
typedef struct ry_region ry_region;
typedef struct ry_remote_page_list ry_remote_page_list;
typedef struct ry_responder ry_responder;
typedef struct ry_session ry_session;
typedef struct ry_worker ry_worker;

enum { RY_SMALL_MESSAGE_SIZE = 8192, RY_MAX_MESSAGE_SIZE = 1 << 30, RY_MAX_GREETING_SIZE = 1024 };

/// Frees a text, a `ry_session_info` or a `ry_peer_info` that came as a result.
void ry_free(void* result);

// Errors.

/// `RY_OK`, or a `railyard::Errc`. Later releases may add codes.
typedef int ry_status;
enum {
  RY_OK,
  RY_TRY_AGAIN,
  RY_INVALID_ARGUMENT,
  RY_BAD_CONFIG,
  RY_TOO_LARGE,
  RY_NO_DEVICE,
  RY_IN_USE,
  RY_NO_MEMORY,
  RY_SYSTEM,
  RY_UNREACHABLE,
  RY_AUTH_FAILED,
  RY_INCOMPATIBLE,
  RY_PEER_LIMIT,
  RY_REJECTED,
  RY_PEER_LOST,
  RY_PEER_RESTARTED,
  RY_CLOSED,
  RY_SHUT_DOWN,
  RY_TIMED_OUT,
  RY_CANCELLED,
  RY_PROTOCOL,
  RY_UNKNOWN_HANDLER,
  RY_NO_REPLY,
  RY_APPLICATION,
  RY_BAD_KEY,
  RY_STALE_KEY,
  RY_OUT_OF_RANGE,
  RY_ACCESS_DENIED,
  RY_WOULD_DEADLOCK,
  RY_MAPPING_FAILED,
  RY_HANDLER_THREW,
  RY_TRUNCATED
};

/// What a failed operation did at the peer.
typedef int ry_outcome;
enum { RY_OUTCOME_NONE, RY_OUTCOME_NOT_DELIVERED, RY_OUTCOME_UNKNOWN, RY_OUTCOME_DELIVERED };

/// A name such as `timed_out`, which is never freed.
const char* ry_status_name(ry_status status);
/// The calling thread's latest failure, until its next. NULL if it has had none.
const ry_error* ry_last_error(void);
// These take NULL for a success.
ry_status ry_error_code(const ry_error* error);
ry_outcome ry_error_outcome(const ry_error* error);
uint32_t ry_error_application_code(const ry_error* error);
/// The cause and the remedy, for as long as the error is valid.
const char* ry_error_detail(const ry_error* error);

// Time and the log.

/// Nanoseconds of `CLOCK_MONOTONIC`. 0 means that there is no deadline.
typedef int64_t ry_deadline;
#define RY_NO_DEADLINE INT64_MAX
/// The time so many nanoseconds from now.
ry_deadline ry_after(int64_t nanoseconds);

enum { RY_LOG_DEBUG, RY_LOG_INFO, RY_LOG_WARNING, RY_LOG_ERROR };
ry_status ry_set_log_level(int level);
/// NULL restores the default, which is standard error.
ry_status ry_set_log_sink(void (*sink)(void* context, int level, const char* line), void* context);

// Events, which reach a callback or a completion queue.

enum {
  RY_EVENT_DONE,     ///< a send, reply, put, get, flush, timer or revocation has ended
  RY_EVENT_REPLY,    ///< a call has ended: `session`, `data` and `size`, if it succeeded
  RY_EVENT_ATOMIC,   ///< an atomic has ended: `value`, if it succeeded
  RY_EVENT_RECEIVE,  ///< a receive or probe has ended: `session`, `source`, `tag`, `value`, `size`
  RY_EVENT_CLAIM,    ///< a claim has ended: the same and `claim`, if it succeeded
  RY_EVENT_MESSAGE,  ///< a message or notification has come: `session`, `data` and `size`
  RY_EVENT_CALL,     ///< a call has come: the same, and `responder`
  RY_EVENT_ACCEPT,   ///< a new `session` brings the greeting in `data` and `size`

  // These are what has happened to `session`.
  RY_EVENT_UP,
  RY_EVENT_WRITABLE,
  RY_EVENT_RESTARTED,
  RY_EVENT_DOWN
};

/// Only the library makes an event. It, and all that it points to, is lent until the callback
/// returns or the batch is reused. The fields that its kind does not name are 0.
typedef struct ry_event {
  size_t struct_size;
  int kind;
  ry_status status;       ///< how the operation ended, or why the session is down
  const ry_error* error;  ///< the same in full; NULL for a success
  void* context;
  ry_session* session;
  const void* data;
  size_t size;
  uint64_t value;  ///< an atomic's old value, or a tagged message's `data`
  uint64_t tag;
  uint32_t source;
  bool has_source;
  ry_responder* responder;
  ry_claim* claim;
  const struct ry_event* next;  ///< in a batch
} ry_event;

/// It runs on the worker, and must not leave by `longjmp`.
typedef void (*ry_callback)(const ry_event* event);

/// Keeps the payload of a message, call or reply. From then on, read it only through `payload`.
ry_status ry_event_keep_payload(const ry_event* event, ry_payload** payload);
/// Keeps the duty to answer a call. Otherwise, a call that is not answered while its event is lent
/// fails with `RY_NO_REPLY`.
ry_status ry_event_keep_responder(const ry_event* event, ry_responder** responder);
/// Keeps a claimed message. Otherwise, one that is not received while its event is lent is dropped.
ry_status ry_event_keep_claim(const ry_event* event, ry_claim** claim);
/// Refuses the session of a `RY_EVENT_ACCEPT`, and tells the peer why.
ry_status ry_event_reject(const ry_event* event, const char* reason);

const void* ry_payload_data(const ry_payload* payload);
size_t ry_payload_size(const ry_payload* payload);
void ry_payload_destroy(ry_payload* payload);

/// A capacity of 0 is the default.
ry_status ry_queue_create(size_t capacity, ry_queue** queue);
void ry_queue_release(ry_queue* queue);
/// Clears the batch, and fills it with the oldest events. Returns the first, or NULL if there is
/// none. It neither waits nor polls.
const ry_event* ry_queue_take(ry_queue* queue, ry_batch* batch);
ry_status ry_queue_wait(ry_queue* queue, ry_deadline deadline);
int ry_queue_fd(ry_queue* queue);
/// Adds a `RY_EVENT_DONE` of your own: to wake the thread that waits, say.
ry_status ry_queue_post(ry_queue* queue, void* context);

/// Makes room for 1 to 65,536 events. One thread at a time may use a batch.
ry_status ry_batch_create(size_t capacity, ry_batch** batch);
/// Gives back what the batch's events hold. Do so before you sleep, since peers may wait for that.
void ry_batch_clear(ry_batch* batch);
void ry_batch_destroy(ry_batch* batch);

/// Says where the events of a handler go: to `callback`, or else to `queue`.
typedef struct ry_handler {
  size_t struct_size;
  ry_callback callback;
  ry_queue* queue;
  void* context;
  /// If it is set, and the handler is accepted, it runs once, on any thread, after the last
  /// callback. It does not go with `queue`, whose events may outlive their handler.
  void (*release)(void* context);
} ry_handler;

typedef struct ry_bytes {
  const void* data;
  size_t size;
} ry_bytes;

typedef struct ry_message {
  uint16_t handler;
  const void* data;
  size_t size;
} ry_message;

enum {
  RY_ON_HOST = 1,            ///< promises that the payload or buffer lies in host memory
  RY_AFTER_CUDA_STREAM = 2,  ///< waits for the work in the stream `precondition_context`
  RY_AFTER_CUDA_EVENT = 4    ///< waits for the CUDA event `precondition_context`
};

/// The options of any operation, or NULL for none. They are read during the call, which refuses
/// those that do not apply. If it succeeds, exactly one event goes to `callback` or `queue`.
typedef struct ry_options {
  size_t struct_size;
  ry_callback callback;
  ry_queue* queue;
  void* context;
  ry_deadline deadline;
  uint64_t flags;
  /// Holds the operation back while it returns `RY_TRY_AGAIN`. Any other error fails it.
  ry_status (*precondition)(void* precondition_context);
  void* precondition_context;
  const ry_message* notify;  ///< follows the bytes of a put or get
} ry_options;

// Settings.

typedef struct ry_setting {
  size_t struct_size;
  const char* name;
  const char* placeholder;
  const char* default_value;
  const char* help;
} ry_setting;

/// Describes a setting, counting from 0, in texts that are never freed. It gives `RY_OUT_OF_RANGE`
/// after the last.
ry_status ry_describe_setting(size_t index, ry_setting* setting);

ry_status ry_config_create(ry_config** config);
ry_status ry_config_from_arguments(int argc, char* const* argv, ry_config** config);
void ry_config_destroy(ry_config* config);
/// A NULL value unsets the setting.
ry_status ry_config_set(ry_config* config, const char* name, const char* value);
ry_status ry_config_set_eal_arguments(ry_config* config, int count, char* const* arguments);
ry_status ry_config_load(ry_config* config, const char* yaml_file);
ry_status ry_config_complete(ry_config* config);
bool ry_config_is_set(const ry_config* config, const char* name);
ry_status ry_config_get(const ry_config* config, const char* name, char** value);
ry_status ry_config_origin(const ry_config* config, const char* name, char** origin);
ry_status ry_config_to_yaml(const ry_config* config, char** yaml);

// Nodes.

enum { RY_PIN, RY_LEAVE_UNPINNED };

typedef struct ry_peer_rail {
  size_t struct_size;
  const char* nid;
  const char* driver;
  bool up;
  const struct ry_peer_rail* next;
} ry_peer_rail;

typedef struct ry_peer_info {
  size_t struct_size;
  uint64_t incarnation;
  const char* name;
  const char* address;
  unsigned oldest_version;
  unsigned newest_version;
  unsigned workers;
  const ry_peer_rail* rails;
} ry_peer_info;

enum {
  RY_RAILS_ADD,
  RY_RAILS_REMOVE,
  RY_RAILS_SET_PRIORITY,
  RY_RAILS_SET_HEALTH,
  RY_RAILS_DROP,
  RY_RAILS_DELAY,
  RY_RAILS_FAIL,
  RY_RAILS_CLEAR
};

typedef struct ry_rail_change {
  size_t struct_size;
  int kind;
  unsigned value;
  const char* rails;
  double share;  ///< 0 means all
  int64_t delay_ns;
  int64_t duration_ns;
} ry_rail_change;

/// A NULL `config` leaves all to the environment and the defaults.
ry_status ry_node_start(const ry_config* config, ry_node** node);
ry_status ry_node_shutdown(ry_node* node, ry_deadline deadline);
/// Shuts the node down, with one second to drain.
void ry_node_destroy(ry_node* node);
/// The address and the name last as long as the node.
const char* ry_node_address(const ry_node* node);
const char* ry_node_name(const ry_node* node);
uint64_t ry_node_incarnation(const ry_node* node);
unsigned ry_node_worker_count(const ry_node* node);
ry_status ry_node_worker(const ry_node* node, unsigned index, ry_worker** worker);
ry_status ry_node_attach(ry_node* node, int pinning, ry_worker** worker);
/// `setup` may be NULL, and is lent its worker.
ry_status ry_node_launch(ry_node* node, int pinning,
                         void (*setup)(void* context, ry_worker* worker), void* context);
ry_status ry_node_discover(ry_node* node, const char* address, ry_peer_info** info);
/// The JSON that `railyard status --json` prints.
ry_status ry_node_status(const ry_node* node, char** json);
ry_status ry_node_config(const ry_node* node, ry_config** config);
ry_status ry_node_reload_cluster_keys(ry_node* node);
ry_status ry_node_change_rails(ry_node* node, const ry_rail_change* change);

// These reach another node of this host, by its name.
ry_status ry_query_status(const char* name, char** json);
ry_status ry_query_config(const char* name, char** yaml);
ry_status ry_change_rails(const char* name, const ry_rail_change* change);

// InfiniBand paths.

typedef struct ry_gid {
  uint8_t bytes[16];
} ry_gid;

typedef struct ry_path_record {
  ry_gid sgid, dgid;
  uint32_t flow_label;
  uint16_t slid, dlid, pkey, qos_class, mtu;
  uint8_t sl, rate, lifetime, hop_limit, traffic_class, preference;
} ry_path_record;

/// A `pkey` of 0 stands for every partition.
ry_status ry_path_find(const ry_node* node, const ry_gid* source, const ry_gid* destination,
                       uint16_t pkey, ry_path_record* path);
ry_status ry_path_for_each(const ry_node* node, const ry_gid* source, const ry_gid* destination,
                           void (*visit)(void* context, const ry_path_record* path), void* context);
ry_status ry_path_report_failure(const ry_node* node, const ry_path_record* path);

// Workers.

typedef struct ry_connect_options {
  size_t struct_size;
  bool has_worker;
  unsigned worker;
  const void* greeting;
  size_t greeting_size;
  const char* local_nid;
  const char* peer_nid;
  /// Waits until then for a peer that has not started. With 0, the first failure is final.
  ry_deadline retry_until;
} ry_connect_options;

/// Returns its argument, which must then be released once more.
ry_worker* ry_worker_retain(ry_worker* worker);
void ry_worker_release(ry_worker* worker);
unsigned ry_worker_index(ry_worker* worker);

// A NULL handler removes the one that was set. An accept handler must be a callback.
ry_status ry_worker_on_message(ry_worker* worker, uint16_t id, const ry_handler* handler);
ry_status ry_worker_on_call(ry_worker* worker, uint16_t id, const ry_handler* handler);
ry_status ry_worker_on_session(ry_worker* worker, const ry_handler* handler);
ry_status ry_worker_on_accept(ry_worker* worker, const ry_handler* handler);

ry_status ry_worker_connect(ry_worker* worker, const char* address,
                            const ry_connect_options* options, ry_session** session);
ry_status ry_worker_post(ry_worker* worker, void (*task)(void* context), void* context);
/// The timer ends with success at the deadline in `options`.
ry_status ry_worker_start_timer(ry_worker* worker, const ry_options* options, uint64_t* timer);
void ry_worker_cancel_timer(ry_worker* worker, uint64_t timer);

ry_status ry_worker_attach(ry_worker* worker);
ry_status ry_worker_detach(ry_worker* worker);
bool ry_worker_attached(ry_worker* worker);
size_t ry_worker_poll(ry_worker* worker);
size_t ry_worker_poll_or_sleep(ry_worker* worker, ry_deadline deadline);
int ry_worker_fd(ry_worker* worker);
bool ry_worker_prepare_wait(ry_worker* worker);

// Sessions. A session has one pointer for all its life, so pointers can be compared.

typedef struct ry_session_info {
  size_t struct_size;
  const char* peer;
  const char* peer_name;
  uint64_t peer_incarnation;
  unsigned peer_worker;
  unsigned peer_workers;
  const char* local_nid;
  const char* peer_nid;
  const char* driver;
  bool encrypted;
} ry_session_info;

/// Returns its argument, which must then be released once more.
ry_session* ry_session_retain(ry_session* session);
/// The side that connected closes the session with its last release.
void ry_session_release(ry_session* session);
/// With a deadline of 0, the limit is `peer-timeout`.
void ry_session_close(ry_session* session, ry_deadline deadline);
ry_status ry_session_status(ry_session* session);
ry_status ry_session_describe(ry_session* session, ry_session_info** info);
/// `release` may be NULL. It runs when the data is replaced, after the session's last event, or at
/// once if this fails.
ry_status ry_session_set_user_data(ry_session* session, void* data, void (*release)(void* data));
void* ry_session_user_data(ry_session* session);
ry_status ry_session_set_source(ry_session* session, uint32_t source);
void ry_session_cancel(ry_session* session, uint64_t operation);

// Messages and calls.

/// Copies the payload. Nothing reports on this one message.
ry_status ry_send(ry_session* session, uint16_t handler, const void* data, size_t size);
/// With a callback or queue, a payload longer than `RY_SMALL_MESSAGE_SIZE` is borrowed until the
/// event.
ry_status ry_send_with(ry_session* session, uint16_t handler, const void* data, size_t size,
                       const ry_options* options, uint64_t* operation);
ry_status ry_send_gather(ry_session* session, uint16_t handler, const ry_bytes* parts, size_t count,
                         const ry_options* options, uint64_t* operation);
ry_status ry_send_in_place(ry_session* session, uint16_t handler, size_t size,
                           void (*fill)(void* context, void* payload, size_t size), void* context,
                           const ry_options* options, uint64_t* operation);
/// `flags` is 0 or `RY_ON_HOST`.
ry_status ry_send_burst(ry_session* session, const ry_message* messages, size_t count,
                        uint64_t flags, size_t* taken);
ry_status ry_call(ry_session* session, uint16_t handler, const void* data, size_t size,
                  const ry_options* options, uint64_t* operation);
ry_status ry_flush(ry_session* session, const ry_options* options, uint64_t* operation);

ry_status ry_send_and_wait(ry_session* session, uint16_t handler, const void* data, size_t size,
                           ry_deadline deadline);
ry_status ry_call_and_wait(ry_session* session, uint16_t handler, const void* data, size_t size,
                           ry_deadline deadline, ry_payload** reply);
ry_status ry_flush_and_wait(ry_session* session, ry_deadline deadline);

ry_status ry_reply(ry_responder* responder, const void* data, size_t size,
                   const ry_options* options, uint64_t* operation);
ry_status ry_fail(ry_responder* responder, uint32_t application_code, const char* text);
bool ry_responder_abandoned(const ry_responder* responder);
/// Only for one that was kept, answered or not.
void ry_responder_destroy(ry_responder* responder);

// Tagged messages.

typedef struct ry_tagged_message {
  size_t struct_size;
  uint64_t tag;
  const void* data;
  size_t size;
  uint64_t value;  ///< reaches the receiver, and takes no part in matching
  bool synchronous;
} ry_tagged_message;

typedef struct ry_tag_filter {
  size_t struct_size;
  uint64_t tag;
  /// The bits in which a message's tag may differ. With 0, only `tag` matches.
  uint64_t ignore;
  ry_session* from;
  uint32_t source;
  bool has_source;
} ry_tag_filter;

typedef struct ry_envelope {
  size_t struct_size;
  ry_session* session;  ///< yours to release
  uint64_t tag;
  uint64_t value;
  size_t size;
  uint32_t source;
  bool has_source;
} ry_envelope;

ry_status ry_send_tagged(ry_session* session, uint64_t tag, const void* data, size_t size);
ry_status ry_send_tagged_with(ry_session* session, const ry_tagged_message* message,
                              const ry_options* options, uint64_t* operation);
ry_status ry_send_tagged_and_wait(ry_session* session, const ry_tagged_message* message,
                                  ry_deadline deadline);

ry_status ry_worker_receive(ry_worker* worker, const ry_tag_filter* filter, void* buffer,
                            size_t size, const ry_options* options, uint64_t* receive);
ry_status ry_worker_probe(ry_worker* worker, const ry_tag_filter* filter, const ry_options* options,
                          uint64_t* receive);
ry_status ry_worker_claim(ry_worker* worker, const ry_tag_filter* filter, const ry_options* options,
                          uint64_t* receive);
void ry_worker_cancel_receive(ry_worker* worker, uint64_t receive);
ry_status ry_worker_receive_and_wait(ry_worker* worker, const ry_tag_filter* filter, void* buffer,
                                     size_t size, ry_deadline deadline, ry_envelope* envelope);
ry_status ry_worker_probe_and_wait(ry_worker* worker, const ry_tag_filter* filter,
                                   ry_deadline deadline, ry_envelope* envelope);
ry_status ry_worker_claim_and_wait(ry_worker* worker, const ry_tag_filter* filter,
                                   ry_deadline deadline, ry_envelope* envelope, ry_claim** claim);

ry_status ry_claim_receive(ry_claim* claim, void* buffer, size_t size, const ry_options* options,
                           uint64_t* receive);
ry_status ry_claim_receive_and_wait(ry_claim* claim, void* buffer, size_t size,
                                    ry_deadline deadline);
/// Only for one that was kept or waited for, received or not.
void ry_claim_destroy(ry_claim* claim);

// Memory.

enum { RY_READ = 1, RY_WRITE = 2, RY_READ_WRITE = 3 };

/// A plain value. Send its 48 bytes as they are, and read them back with `ry_key_decode`.
typedef struct ry_key {
  uint64_t opaque[6];
} ry_key;

typedef struct ry_range {
  const ry_region* local;
  size_t local_offset;
  const ry_key* remote;
  uint64_t remote_offset;
  size_t size;
} ry_range;

ry_status ry_key_decode(const void* data, size_t size, ry_key* key);
uint64_t ry_key_size(const ry_key* key);
int ry_key_rights(const ry_key* key);

ry_status ry_region_register(ry_node* node, void* memory, size_t size, int rights,
                             ry_region** region);
/// Registers on a helper thread. There `on_done` is lent an error, or else given the region.
ry_status ry_region_register_async(ry_node* node, void* memory, size_t size, int rights,
                                   void (*on_done)(void* context, const ry_error* error,
                                                   ry_region* region),
                                   void* context);
/// `device` is NULL for zeroed host memory, or a name such as `cuda:0`.
ry_status ry_region_allocate(ry_node* node, const char* device, size_t size, int rights,
                             ry_region** region);
void ry_region_destroy(ry_region* region);
void* ry_region_data(const ry_region* region);
size_t ry_region_size(const ry_region* region);
ry_status ry_region_key(const ry_region* region, ry_key* key);
ry_status ry_region_issue_key(const ry_region* region, size_t offset, size_t size, int rights,
                              ry_key* key);
/// A callback runs on the slow-path thread, and must not block.
ry_status ry_region_revoke(const ry_region* region, const ry_key* key, const ry_options* options);
ry_status ry_region_revoke_and_wait(const ry_region* region, const ry_key* key);
/// Copies between any two kinds of memory, and waits for that.
ry_status ry_copy_memory(void* to, const void* from, size_t size);

ry_status ry_put(ry_session* session, const ry_range* ranges, size_t count,
                 const ry_options* options, uint64_t* operation);
ry_status ry_get(ry_session* session, const ry_range* ranges, size_t count,
                 const ry_options* options, uint64_t* operation);
// `notify` may be NULL.
ry_status ry_put_and_wait(ry_session* session, const ry_range* ranges, size_t count,
                          const ry_message* notify, ry_deadline deadline);
ry_status ry_get_and_wait(ry_session* session, const ry_range* ranges, size_t count,
                          const ry_message* notify, ry_deadline deadline);

// Atomics.

enum {
  RY_ATOMIC_ADD,
  RY_ATOMIC_SWAP,
  RY_ATOMIC_COMPARE_SWAP,
  RY_ATOMIC_AND,
  RY_ATOMIC_OR,
  RY_ATOMIC_XOR
};

typedef struct ry_atomic_request {
  size_t struct_size;
  int op;
  const ry_key* remote;
  uint64_t remote_offset;
  uint64_t operand;
  uint64_t expected;
  size_t size;  ///< 4 or 8; 0 means 8
} ry_atomic_request;

ry_status ry_atomic(ry_session* session, const ry_atomic_request* request,
                    const ry_options* options, uint64_t* operation);
ry_status ry_atomic_and_wait(ry_session* session, const ry_atomic_request* request,
                             ry_deadline deadline, uint64_t* old_value);

// Page lists and leases.

typedef struct ry_page_run {
  const ry_region* region;
  size_t offset;
  size_t page_size;
  size_t count;
} ry_page_run;

typedef struct ry_remote_page_run {
  const ry_key* key;
  uint64_t offset;
  size_t page_size;
  size_t count;
} ry_remote_page_run;

typedef struct ry_page_pairs {
  size_t struct_size;
  const ry_page_list* local;
  const uint32_t* local_indices;
  const ry_remote_page_list* remote;
  const uint32_t* remote_indices;
  size_t count;
} ry_page_pairs;

ry_status ry_page_list_create(const ry_page_run* runs, size_t count, ry_page_list** list);
size_t ry_page_list_size(const ry_page_list* list);
void ry_page_list_destroy(ry_page_list* list);
ry_status ry_remote_page_list_create(const ry_remote_page_run* runs, size_t count,
                                     ry_remote_page_list** list);
size_t ry_remote_page_list_size(const ry_remote_page_list* list);
void ry_remote_page_list_destroy(ry_remote_page_list* list);

ry_status ry_put_pages(ry_session* session, const ry_page_pairs* pages, const ry_options* options,
                       uint64_t* operation);
ry_status ry_get_pages(ry_session* session, const ry_page_pairs* pages, const ry_options* options,
                       uint64_t* operation);
// `notify` may be NULL.
ry_status ry_put_pages_and_wait(ry_session* session, const ry_page_pairs* pages,
                                const ry_message* notify, ry_deadline deadline);
ry_status ry_get_pages_and_wait(ry_session* session, const ry_page_pairs* pages,
                                const ry_message* notify, ry_deadline deadline);

ry_status ry_lease_create(const ry_page_list* list, const uint32_t* indices, size_t count,
                          int rights, ry_lease** lease);
ry_status ry_lease_key(const ry_lease* lease, ry_key* key);
ry_status ry_lease_revoke(const ry_lease* lease, ry_worker* worker, const ry_options* options);
ry_status ry_lease_revoke_and_wait(const ry_lease* lease);
void ry_lease_destroy(ry_lease* lease);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

// NOLINTEND(modernize-*, readability-identifier-naming, performance-enum-size)

#endif
