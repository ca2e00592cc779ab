/* libcufile over the fake libcuda. It takes only what could go direct: aligned requests, into registered GPU memory. */
#include "fake.h"

typedef struct { int code, cuda; } status;
struct properties { unsigned major, minor; size_t poll, max_io; unsigned status, control, rest[4], max_batch, timeout; };
struct descriptor { int kind; union { int fd; void *pointer; }; void *operations; };
struct request { int mode; char *buffer; off_t file_offset, buffer_offset; size_t size; int *file; int opcode; void *cookie; };
struct completion { void *cookie; int status; ssize_t result; };
struct batch { unsigned room, left; struct request *requests; };

#define CODE(code) (status){code, 0}
static bool is_open, allows_compat = true;
static struct { char *start; size_t len; } buffers[4096];
static long opens, files, live_buffers, batches, calls, requests, written, largest_batch, largest_request, peak_batches;

static void *cuda(const char *name) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return library ? dlsym(library, name) : NULL;
}

static bool has_context(void) {
    void *context = NULL;
    int (*get)(void **) = cuda("cuCtxGetCurrent");
    return get && get(&context) == 0 && context;
}

status cuFileGetVersion(int *version) { return *version = 1990, CODE(0); }

status cuFileSetParameterBool(int parameter, bool value) {
    REQUIRE(!is_open);
    if (parameter == 1) allows_compat = value;
    if (parameter == 2) report("forced_compat", value);
    return CODE(0);
}

status cuFileDriverOpen(void) {
    opens++;
    /* The real one makes a context on every visible GPU. */
    void *context;
    int (*retain)(void **, int) = cuda("cuDevicePrimaryCtxRetain");
    for (int device = 0; has_context() && retain(&context, device) == 0;) device++;
    if (fault("close_stdin")) close(0);
    while (fault("hang_at_open")) pause();
    return is_open = true, CODE(fault("no_open") ? 5001 : 0);
}

status cuFileDriverGetProperties(struct properties *properties) {
    REQUIRE(is_open);
    enum { NVME = 1 << 4, ALLOW_COMPAT = 1 << 1 };
    *properties = (struct properties){.status = fault("compat") ? 0 : NVME, .max_batch = 128};
    properties->control = allows_compat ? ALLOW_COMPAT : 0;
    return CODE(0);
}

status cuFileHandleRegister(int **handle, struct descriptor *descriptor) {
    LOCKED;
    REQUIRE(is_open && descriptor->kind == 1 && fcntl(descriptor->fd, F_GETFL) & O_DIRECT);
    if (fault("no_file") && is_chosen(descriptor->fd)) return CODE(5008);
    *(*handle = malloc(sizeof **handle)) = descriptor->fd;
    return files++, CODE(0);
}

void cuFileHandleDeregister(int *handle) {
    LOCKED;
    REQUIRE(fcntl(*handle, F_GETFL) != -1);
    files--, free(handle);
}

static int find(const char *start) {
    for (int number = 0; number < 4096; number++)
        if (buffers[number].start == start) return number;
    return -1;
}

status cuFileBufRegister(char *start, size_t len, int flags) {
    LOCKED;
    REQUIRE(is_open && has_context() && (uintptr_t)start % 4096 == 0 && find(start) < 0);
    if (fault("no_buffer") && live_buffers > 0) return CODE(5016);
    int number = find(NULL);
    return buffers[number].start = start, buffers[number].len = len, live_buffers++, CODE(0);
}

status cuFileBufDeregister(char *start) {
    LOCKED;
    char *(*bytes)(void *, size_t) = cuda("fake_cuda_bytes");
    REQUIRE(find(start) >= 0 && bytes(start, 1));
    return buffers[find(start)].start = NULL, live_buffers--, CODE(0);
}

static ssize_t transfer(bool writes, int *file, char *start, size_t size, off_t offset, off_t skip) {
    LOCKED;
    REQUIRE(size > 0 && (size | offset | skip | (uintptr_t)start) % 4096 == 0);
    if ((long)size > largest_request) largest_request = size;
    if (fault("fail_midway") && offset > 0 && is_chosen(*file)) return -5044;
    if (fault("short")) size = (size / 4096 + 2) / 3 * 4096;
    char *bytes = start + skip, *bounce = valloc(size);
    if (has_context()) {
        REQUIRE(find(start) >= 0 && skip + size <= buffers[find(start)].len);
        bytes = ((char *(*)(void *, size_t))cuda("fake_cuda_bytes"))(bytes, size);
    }
    ssize_t done = writes ? pwrite(*file, memcpy(bounce, bytes, size), size, offset) : TEMP_FAILURE_RETRY(pread64(*file, bounce, size, offset));
    if (done > 0 && !writes) memcpy(bytes, bounce, done);
    if (done > 0 && !writes && fault("wrong_dma") && is_chosen(*file)) bytes[done - 1] ^= 1;
    if (done > 0) written += writes ? done : 0, errno = EBADMSG;
    return free(bounce), done;
}

static ssize_t call(bool writes, int *file, char *start, size_t size, off_t offset, off_t skip) {
    LOCKED;
    if (++calls % 5 == 0 && fault("short")) return errno = EINTR, -1;
    return transfer(writes, file, start, size, offset, skip);
}

ssize_t cuFileRead(int *file, char *start, size_t size, off_t offset, off_t skip) {
    return call(false, file, start, size, offset, skip);
}

ssize_t cuFileWrite(int *file, char *start, size_t size, off_t offset, off_t skip) {
    return call(true, file, start, size, offset, skip);
}

status cuFileBatchIOSetUp(struct batch **batch, unsigned room) {
    LOCKED;
    if (room > 128) return CODE(5022);
    (*batch = calloc(1, sizeof **batch))->room = room;
    if (++batches > peak_batches) peak_batches = batches;
    return CODE(0);
}

status cuFileBatchIOSubmit(struct batch *batch, unsigned count, struct request *list, unsigned flags) {
    LOCKED;
    REQUIRE(batch->left == 0 && count > 0 && count <= batch->room);
    if (fault("no_submit")) return CODE(5035);
    if (count > largest_batch) largest_batch = count;
    return batch->requests = list, batch->left = count, requests += count, CODE(0);
}

/* Requests end backwards, two at a time. As in libcufile 1.20, the offset into the buffer is ignored. */
status cuFileBatchIOGetStatus(struct batch *batch, unsigned least, unsigned *count, struct completion *ends, void *wait) {
    unsigned room = *count;
    for (*count = 0; *count < room && *count < 2 && batch->left; ++*count) {
        struct request r = batch->requests[--batch->left];
        REQUIRE(r.mode == 1);
        ssize_t result = transfer(r.opcode, r.file, r.buffer, r.size, r.file_offset, 0);
        ends[*count] = (struct completion){r.cookie, result < 0 ? 0x40 : 0x10, result};
    }
    return CODE(0);
}

status cuFileBatchIOCancel(struct batch *batch) { return batch->left = 0, CODE(0); }

void cuFileBatchIODestroy(struct batch *batch) {
    LOCKED;
    REQUIRE(batch->left == 0);
    batches--, free(batch);
}

/* PyTorch links to these, and the tests never have it call them. */
void cuFileReadAsync(void) { abort(); }
void cuFileWriteAsync(void) { abort(); }

__attribute__((destructor)) static void finish(void) {
    report("live_cufile_files", files), report("live_cufile_buffers", live_buffers), report("live_batches", batches);
    report("cufile_opens", opens), report("cufile_calls", calls), report("batch_requests", requests);
    report("cufile_written", written), report("largest_batch", largest_batch), report("peak_batches", peak_batches);
    report("largest_request", largest_request), report("stdin_is_open", fcntl(0, F_GETFD) != -1);
}
