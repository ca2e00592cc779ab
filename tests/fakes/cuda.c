/* libcuda with two GPUs. The host cannot touch their memory, and no copy or kernel runs until something waits for it. */
#include "fake.h"
#include <sched.h>

/* mega's kernel, whose threads run one after another. */
#define __global__ static
#define __device__
#define atomicXor(word, value) (*(word) ^= (value))
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
#include "../../drivers/src/cuda/crc32c.cu"

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201 };
enum { NO_JIT = 221, UNSUPPORTED_PTX = 222, NOT_FOUND = 500, NOT_READY = 600, OUT_OF_RESOURCES = 701, NOT_SUPPORTED = 801 };
enum kind { FREE, DEVICE, MANAGED, PINNED, REGISTERED, KINDS };

struct region { enum kind kind; char *start, *bytes; size_t len; int *context; };
struct launch { unsigned groups, threads, block, stripe; };
/* Work in a stream. It is a kernel if it has a launch, and without a source it zeroes its destination. */
struct copy { char *to; const char *from; size_t len; struct launch launch; };
struct module { int *context; char *ptx; };
struct stream { int *context; struct copy *copies; size_t queued, done; };
struct event { struct stream *stream; size_t position; };

/* Each is true once it has been made. */
static int contexts[2];
static __thread int *current;
static struct region regions[4096];
static struct stream streams[256];
static size_t region_count, stream_count;
static long taken, peak_taken;
static long live[KINDS], bytes[KINDS], peak[KINDS], events, uploads, pageable_uploads, confined_uploads, event_waits;
static long allocations, context_waits, launches, prefetched;

static struct region *find(const void *address) {
    for (struct region *r = regions; r < regions + region_count; r++)
        if (r->kind && r->start <= (char *)address && (char *)address < r->start + r->len) return r;
    return NULL;
}

/* What the real driver takes for an allocation. */
static long rounded(enum kind kind, size_t len) { return kind != DEVICE ? 0 : len > 1 << 20 ? (len + 0x1fffff) & ~0x1fffffL : len; }

static void add(enum kind kind, char *start, char *shadow, size_t len) {
    struct region *r = regions;
    while (r->kind) r++;
    REQUIRE(current && len > 0 && r < regions + 4095);
    *r = (struct region){kind, start, shadow, len, current};
    if (r == regions + region_count) region_count++;
    live[kind]++, bytes[kind] += len, taken += rounded(kind, len);
    if (taken > peak_taken) peak_taken = taken;
    if (bytes[kind] > peak[kind]) peak[kind] = bytes[kind];
}

static struct region drop(const void *start) {
    struct region *r = find(start);
    REQUIRE(r && r->start == start && r->context == current);
    for (struct stream *s = streams; s < streams + stream_count; s++)
        for (struct copy *c = s->copies + s->done; c < s->copies + s->queued; c++) {
            bool is_in_use = (size_t)(c->to - r->bytes) < r->len || (size_t)(c->from - r->bytes) < r->len;
            REQUIRE(!is_in_use);
        }
    struct region was = *r;
    live[r->kind]--, bytes[r->kind] -= r->len, taken -= rounded(r->kind, r->len), r->kind = FREE;
    return was;
}

/* Where the bytes behind a GPU's address are. The fake cuFile calls this too. */
char *fake_cuda_bytes(const void *address, size_t len) {
    LOCKED;
    struct region *r = find(address);
    if (!r && fault("shared_memory")) return (char *)address;
    REQUIRE(r && r->context == current && (char *)address + len <= r->start + r->len);
    return r->bytes + ((char *)address - r->start);
}

static int queue(struct stream *stream, struct copy copy) {
    REQUIRE(stream && stream->context == current && copy.len > 0);
    stream->copies = realloc(stream->copies, (stream->queued + 1) * sizeof *stream->copies);
    stream->copies[stream->queued++] = copy;
    return 0;
}

static void run_kernel(struct copy work) {
    struct launch launch = work.launch;
    blockDim.x = launch.threads;
    /* Backwards, since a GPU promises no order. */
    for (blockIdx.x = launch.groups; blockIdx.x--;)
        for (threadIdx.x = launch.threads; threadIdx.x--;)
            crc32c((const unsigned char *)work.from, work.len, launch.block, launch.stripe, (unsigned *)work.to);
    if (fault("wrong_kernel") && work.len > launch.block) work.to[4] ^= 1;
}

static int run(struct stream *stream, size_t until) {
    for (; stream->done < until; stream->done++) {
        struct copy copy = stream->copies[stream->done];
        if (copy.launch.groups) run_kernel(copy);
        else if (copy.from) memcpy(copy.to, copy.from, copy.len);
        else memset(copy.to, 0, copy.len);
    }
    return 0;
}

static int visible(void) { return strchr(getenv("CUDA_VISIBLE_DEVICES") ?: ",", ',') ? 2 : 1; }

int cuInit(unsigned flags) { return fault("no_device") ? NO_DEVICE : 0; }
int cuDriverGetVersion(int *version) { return *version = 12080, 0; }
int cuDeviceGetCount(int *count) { return *count = visible(), 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, ordinal < visible() ? 0 : INVALID_DEVICE; }
int cuDeviceGetName(char *name, int len, int device) { return snprintf(name, len, "Fake GPU %d", device), 0; }
int cuDeviceGetPCIBusId(char *id, int len, int device) { return snprintf(id, len, "0000:FA:0%d.0", device), 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *flags = 0, *active = contexts[device], 0; }
int cuCtxGetDevice(int *device) { return current ? (*device = current - contexts, 0) : INVALID_CONTEXT; }
int cuCtxGetCurrent(int **context) { return *context = current, 0; }
int cuCtxSetCurrent(int *context) { return current = context, 0; }

int cuDevicePrimaryCtxRetain(int **context, int device) {
    if (device >= visible()) return INVALID_DEVICE;
    return contexts[device] = true, *context = &contexts[device], 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { USES_HOST_PAGE_TABLES = 100, READ_ONLY_REGISTER = 113 };
    *value = attribute == USES_HOST_PAGE_TABLES ? fault("shared_memory")
                                                : attribute == READ_ONLY_REGISTER && !fault("no_read_only");
    return 0;
}

int cuCtxSynchronize(void) {
    LOCKED;
    REQUIRE(current);
    context_waits++;
    if (fault("skip_context_waits")) return 0;
    for (struct stream *s = streams; s < streams + stream_count; s++)
        if (s->context == current) run(s, s->queued);
    return 0;
}

int cuStreamCreate(struct stream **stream, unsigned flags) {
    LOCKED;
    REQUIRE(current && stream_count < 256);
    return (*stream = &streams[stream_count++])->context = current, 0;
}

int cuStreamSynchronize(struct stream *stream) {
    LOCKED;
    /* Work that is not waited for is dropped. If it ran later, it could write to memory that has been freed. */
    if (fault("skip_stream_waits")) stream->done = stream->queued;
    return run(stream, stream->queued);
}

int cuEventCreate(struct event **event, unsigned flags) {
    LOCKED;
    REQUIRE(current);
    return events++, *event = calloc(1, sizeof **event), 0;
}

int cuEventRecord(struct event *event, struct stream *stream) {
    LOCKED;
    return *event = (struct event){stream, stream->queued}, 0;
}

int cuEventSynchronize(struct event *event) {
    LOCKED;
    event_waits++;
    return !event->stream || fault("skip_event_waits") ? 0 : run(event->stream, event->position);
}

int cuEventQuery(struct event *event) {
    LOCKED;
    return event->stream && event->stream->done < event->position ? NOT_READY : 0;
}

int cuEventDestroy_v2(struct event *event) {
    LOCKED;
    return events--, free(event), 0;
}

/* As the real one's, the fake's allocations are aligned to 256 bytes and no more, and hold junk. */
static char *junk(size_t len) { return (char *)memset(valloc(len + 256), 0xAB, len + 256) + 256; }

static long capacity(void) { return getenv("FAKE_GPU_BYTES") ? atol(getenv("FAKE_GPU_BYTES")) : 80L << 30; }
int cuMemGetInfo_v2(size_t *left, size_t *total) { return *total = capacity(), *left = capacity() - bytes[DEVICE], 0; }

/* With `whole_pages`, an allocation starts on a page, as the real driver's large ones do though it does not promise it. */
static size_t lead(void) { return fault("whole_pages") ? 4096 : 256; }

int cuMemAlloc_v2(char **address, size_t len) {
    LOCKED;
    if (bytes[DEVICE] + (long)len > capacity()) return OUT_OF_MEMORY;
    *address = (char *)mmap(NULL, len + lead(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + lead();
    return allocations++, add(DEVICE, *address, junk(len), len), 0;
}

int cuMemAllocManaged(char **address, size_t len, unsigned flags) {
    LOCKED;
    return *address = junk(len), add(MANAGED, *address, *address, len), 0;
}

int cuMemPrefetchAsync(char *address, size_t len, int device, struct stream *stream) {
    LOCKED;
    REQUIRE(fake_cuda_bytes(address, len) && find(address)->kind == MANAGED && stream->context == &contexts[device]);
    return fault("no_prefetch") ? INVALID_DEVICE : (prefetched += len, 0);
}

int cuMemFree_v2(char *address) {
    LOCKED;
    struct region was = drop(address);
    REQUIRE(was.kind == DEVICE || was.kind == MANAGED);
    if (was.kind == DEVICE) munmap(address - lead(), was.len + lead());
    return free(was.bytes - 256), 0;
}

int cuMemHostAlloc(char **address, size_t len, unsigned flags) {
    LOCKED;
    bool is_write_combined = flags & 4;
    REQUIRE(!is_write_combined);
    return *address = junk(len), add(PINNED, *address, *address, len), 0;
}

int cuMemFreeHost(char *address) {
    LOCKED;
    REQUIRE(drop(address).kind == PINNED);
    return free(address - 256), 0;
}

int cuMemHostRegister_v2(char *address, size_t len, unsigned flags) {
    enum { READ_ONLY = 8, POPULATE_WRITE = 23 };
    LOCKED;
    REQUIRE((uintptr_t)address % 4096 == 0 && !find(address) && !find(address + len - 1));
    if (fault("no_register") || (flags & READ_ONLY && fault("no_read_only"))) return NOT_SUPPORTED;
    if (!(flags & READ_ONLY) && madvise(address, len, POPULATE_WRITE) && errno != EINVAL) return INVALID_VALUE;
    return add(REGISTERED, address, address, len), 0;
}

int cuMemHostUnregister(char *address) {
    LOCKED;
    REQUIRE(drop(address).kind == REGISTERED);
    return 0;
}

int cuMemHostGetDevicePointer_v2(char **device, char *host, unsigned flags) {
    return *device = fake_cuda_bytes(host, 1), 0;
}

int cuMemcpyHtoDAsync_v2(char *to, const char *from, size_t len, struct stream *stream) {
    LOCKED;
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    struct region *source = find(from);
    REQUIRE(!source || (source->kind != DEVICE && from + len <= source->start + source->len));
    uploads++, pageable_uploads += !source, confined_uploads += CPU_COUNT(&cores) == 1;
    return queue(stream, (struct copy){fake_cuda_bytes(to, len), from, len});
}

int cuMemcpyDtoHAsync_v2(char *to, const char *from, size_t len, struct stream *stream) {
    LOCKED;
    return queue(stream, (struct copy){to, fake_cuda_bytes(from, len), len});
}

int cuMemcpyDtoDAsync_v2(char *to, const char *from, size_t len, struct stream *stream) {
    LOCKED;
    return queue(stream, (struct copy){fake_cuda_bytes(to, len), fake_cuda_bytes(from, len), len});
}

int cuMemsetD8Async(char *to, unsigned char value, size_t len, struct stream *stream) {
    LOCKED;
    REQUIRE(value == 0);
    return queue(stream, (struct copy){fake_cuda_bytes(to, len), NULL, len});
}

/* It takes the PTX of CUDA 12.8 or earlier, as its version says. A module is never unloaded. */
int cuModuleLoadData(struct module **module, const char *ptx) {
    int major, minor;
    REQUIRE(current && strstr(ptx, "\n.version ") && strstr(ptx, "\n.address_size 64"));
    REQUIRE(sscanf(strstr(ptx, "\n.version "), " .version %d.%d", &major, &minor) == 2);
    if (fault("no_jit")) return NO_JIT;
    if (major * 10 + minor > 87) return UNSUPPORTED_PTX;
    return *(*module = malloc(sizeof **module)) = (struct module){current, strdup(ptx)}, 0;
}

int cuModuleGetFunction(struct module **function, struct module *module, const char *name) {
    REQUIRE(module->context == current);
    return *function = module, !strcmp(name, "crc32c") && strstr(module->ptx, ".entry crc32c(") ? 0 : NOT_FOUND;
}

int cuLaunchKernel(struct module *function, unsigned groups, unsigned groups_y, unsigned groups_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared, struct stream *stream, void **with, void **extra) {
    LOCKED;
    REQUIRE(function->context == current && groups_y * groups_z * threads_y * threads_z == 1 && !shared && !extra);
    if (!groups || groups >= 1u << 31 || !threads || threads > 1024) return INVALID_VALUE;
    if (++launches > atol(getenv("FAKE_LAUNCHES") ?: "1000000000")) return OUT_OF_RESOURCES;
    char *from = *(char **)with[0], *to = *(char **)with[4];
    unsigned len = *(unsigned *)with[1], block = *(unsigned *)with[2], stripe = *(unsigned *)with[3];
    bool is_aligned = ((uintptr_t)from | (uintptr_t)to | stripe) % 4 == 0 && block % stripe == 0;
    REQUIRE(is_aligned && (uint64_t)groups * threads * stripe <= UINT32_MAX);
    size_t blocks = ((size_t)len + block - 1) / block;
    struct launch launch = {groups, threads, block, stripe};
    return queue(stream, (struct copy){fake_cuda_bytes(to, 4 * blocks), fake_cuda_bytes(from, len), len, launch});
}

long fake_cuda_device_bytes(void) { return bytes[DEVICE]; }
long fake_cuda_context_waits(void) { return context_waits; }

__attribute__((destructor)) static void finish(void) {
    const char *names[] = {"", "device", "managed", "pinned", "registered"};
    char name[32];
    for (int kind = DEVICE; kind < KINDS; kind++) {
        sprintf(name, "live_%s", names[kind]), report(name, live[kind]);
        sprintf(name, "peak_%s", names[kind]), report(name, peak[kind]);
    }
    report("peak_rounded", peak_taken), report("allocations", allocations), report("prefetched", prefetched);
    report("contexts", contexts[0] + contexts[1]), report("launches", launches);
    report("live_events", events), report("event_waits", event_waits), report("uploads", uploads);
    report("pageable_uploads", pageable_uploads), report("confined_uploads", confined_uploads);
}
