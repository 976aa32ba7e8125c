/* Loaded into a program built on ggml, this sends each tensor of each graph to `native.py`.
 *
 * It includes no header of ggml's, so that one build serves any program's. Every graph, file and
 * refusal is one connection to the socket that TRACEDIFF_GGML_SOCKET names.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { SOURCES = 10, NO_OPERATION = 0, IS_INPUT = 1, OVERHEAD = 368, MOST_WATCHERS = 64 };

/* As `Tensor` in snapshots.py. */
struct tensor {
    int type;
    void *buffer;
    int64_t sizes[4];
    size_t strides[4];
    int operation;
    int32_t parameters[16];
    int32_t flags;
    struct tensor *sources[SOURCES];
    struct tensor *view_of;
    size_t view_offset;
    void *data;
    char name[64];
    void *extra;
    char padding[8];
};

/* As `_Header` in native.py. `size` bytes of data follow it. */
struct header {
    const void *address;
    uint64_t size;
    uint64_t is_on_host;
    char operation[32];
    struct tensor tensor;
};

struct file_options {
    bool no_alloc;
    void *context;
};

typedef bool (*callback)(struct tensor *, bool, void *);

/* A callback of the program's own, which must go on being called. */
struct watcher {
    void *scheduler;
    callback function;
    void *argument;
};

struct graph {
    int socket;
    struct watcher own;
    bool own_wants_it;
    size_t (*size_of)(const struct tensor *);
    const char *(*operation_of)(const struct tensor *);
    void (*read)(const struct tensor *, void *, size_t, size_t);
    bool (*is_on_host)(void *);
};

static struct watcher watchers[MOST_WATCHERS];
static pthread_mutex_t watchers_lock = PTHREAD_MUTEX_INITIALIZER;

/* A library that was opened with dlopen is not behind this one, but its user's handle finds it. */
static void *find(const char *name, void *caller) {
    void *found = dlsym(RTLD_NEXT, name);
    Dl_info library;
    if (!found && dladdr(caller, &library)) {
        void *handle = dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
        found = handle ? dlsym(handle, name) : NULL;
    }
    return found;
}
#define FIND(name) find(name, __builtin_return_address(0))

static void send_all(int socket, const void *data, size_t size) {
    for (const char *rest = data; size;) {
        ssize_t sent = send(socket, rest, size, MSG_NOSIGNAL);
        if (sent < 0 && errno == EINTR) continue;
        if (sent < 0) return;
        rest += sent, size -= (size_t)sent;
    }
}

/* Negative if nothing listens, and the program then runs as it would have. */
static int begin_message(char kind) {
    const char *path = getenv("TRACEDIFF_GGML_SOCKET");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!path || strlen(path) >= sizeof address.sun_path) return -1;
    strcpy(address.sun_path, path);
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection >= 0 && connect(connection, (struct sockaddr *)&address, sizeof address)) {
        close(connection);
        return -1;
    }
    send_all(connection, &kind, 1);
    return connection;
}

static void send_text(char kind, const char *text) {
    int connection = begin_message(kind);
    if (connection < 0) return;
    send_all(connection, text, strlen(text));
    close(connection);
}

/* Weights and caches are large, and go without their data. */
static void send_tensor(const struct graph *graph, const struct tensor *tensor) {
    const struct tensor *whole = tensor->view_of ? tensor->view_of : tensor;
    bool is_kept = whole->operation == NO_OPERATION && !(whole->flags & IS_INPUT);
    size_t size = is_kept || !whole->buffer || !tensor->data ? 0 : graph->size_of(tensor);
    void *data = size ? malloc(size) : NULL;
    struct header header = {.address = tensor, .size = data ? size : 0, .tensor = *tensor};
    header.is_on_host = !whole->buffer || graph->is_on_host(whole->buffer);
    strncpy(header.operation, graph->operation_of(tensor), sizeof header.operation - 1);
    if (data) graph->read(tensor, data, 0, size);
    send_all(graph->socket, &header, sizeof header);
    send_all(graph->socket, data, header.size);
    free(data);
}

/* It is asked before each node runs, and told after. False, when told, abandons the graph. */
static bool watch(struct tensor *node, bool is_asked, void *argument) {
    struct graph *graph = argument;
    struct watcher own = graph->own;
    if (is_asked) {
        for (int n = 0; n < SOURCES; n++) {
            struct tensor *source = node->sources[n];
            if (source && source->operation == NO_OPERATION) send_tensor(graph, source);
        }
        graph->own_wants_it = own.function && own.function(node, true, own.argument);
        return true;
    }
    send_tensor(graph, node);
    return !graph->own_wants_it || own.function(node, false, own.argument);
}

static struct watcher *watcher_of(void *scheduler) {
    struct watcher *unused = NULL;
    for (struct watcher *slot = watchers; slot < watchers + MOST_WATCHERS; slot++) {
        if (slot->scheduler == scheduler) return slot;
        if (!slot->function && !unused) unused = slot;
    }
    return unused;
}

void ggml_backend_sched_set_eval_callback(void *scheduler, callback function, void *argument) {
    void (*set)(void *, callback, void *) = FIND("ggml_backend_sched_set_eval_callback");
    pthread_mutex_lock(&watchers_lock);
    struct watcher *slot = watcher_of(scheduler);
    if (slot) *slot = (struct watcher){scheduler, function, argument};
    pthread_mutex_unlock(&watchers_lock);
    set(scheduler, function, argument);
}

int ggml_backend_sched_graph_compute_async(void *scheduler, void *nodes) {
    int (*compute)(void *, void *) = FIND("ggml_backend_sched_graph_compute_async");
    void (*set)(void *, callback, void *) = FIND("ggml_backend_sched_set_eval_callback");
    size_t (*overhead)(void) = FIND("ggml_tensor_overhead");
    struct graph graph = {
        .size_of = FIND("ggml_nbytes"),
        .operation_of = FIND("ggml_op_desc"),
        .read = FIND("ggml_backend_tensor_get"),
        .is_on_host = FIND("ggml_backend_buffer_is_host"),
    };
    bool has_all = set && graph.size_of && graph.operation_of && graph.read && graph.is_on_host;
    if (!(has_all && overhead && overhead() == OVERHEAD)) {
        send_text('R', "");
        return compute(scheduler, nodes);
    }
    if ((graph.socket = begin_message('G')) < 0) return compute(scheduler, nodes);
    pthread_mutex_lock(&watchers_lock);
    struct watcher *slot = watcher_of(scheduler);
    if (slot) graph.own = *slot;
    pthread_mutex_unlock(&watchers_lock);
    set(scheduler, watch, &graph);
    int status = compute(scheduler, nodes);
    set(scheduler, graph.own.function, graph.own.argument);
    if (status == 0) send_all(graph.socket, &(struct header){0}, sizeof(struct header));
    close(graph.socket);
    return status;
}

void *gguf_init_from_file(const char *path, struct file_options options) {
    void *(*open_file)(const char *, struct file_options) = FIND("gguf_init_from_file");
    void *file = open_file(path, options);
    char whole[PATH_MAX];
    if (file && realpath(path, whole)) send_text('F', whole);
    return file;
}
