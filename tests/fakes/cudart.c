/* Preloaded. As much of CUDA's runtime, over the fake libcuda, as PyTorch needs to allocate and copy. It has no kernels. */
#include "fake.h"

enum { INVALID_DEVICE = 101, NON_BLOCKING = 1 };
enum direction { HOST_TO_DEVICE = 1, DEVICE_TO_HOST, DEVICE_TO_DEVICE };

/* The start of CUDA 13's cudaDeviceProp. */
struct properties { char name[256], ids[28]; size_t memory, shared; int registers, warp, limits[12], major, minor; };

int cuInit(unsigned), cuDeviceGetCount(int *), cuDeviceGetName(char *, int, int), cuDevicePrimaryCtxRetain(void **, int);
int cuCtxGetCurrent(void **), cuCtxSetCurrent(void *), cuCtxGetDevice(int *), cuCtxSynchronize(void);
int cuStreamCreate(void **, unsigned), cuStreamSynchronize(void *);
int cuEventCreate(void **, unsigned), cuEventRecord(void *, void *), cuEventQuery(void *), cuEventSynchronize(void *);
int cuEventDestroy_v2(void *), cuMemAlloc_v2(void **, size_t), cuMemFree_v2(void *), cuMemGetInfo_v2(size_t *, size_t *);
int cuMemHostAlloc(void **, size_t, unsigned), cuMemFreeHost(void *);
int cuMemcpyHtoDAsync_v2(void *, const void *, size_t, void *), cuMemcpyDtoHAsync_v2(void *, const void *, size_t, void *);
int cuMemcpyDtoDAsync_v2(void *, const void *, size_t, void *);

int cudaGetDeviceCount(int *count) { return cuInit(0) ?: cuDeviceGetCount(count); }
int cudaGetDevice(int *device) { return *device = 0, cuCtxGetDevice(device), 0; }

int cudaSetDevice(int device) {
    void *context;
    return cuDevicePrimaryCtxRetain(&context, device) ? INVALID_DEVICE : cuCtxSetCurrent(context);
}

/* As the runtime does, gives a thread that has no context that of the first GPU. */
static int enter(void) {
    void *context;
    return cuCtxGetCurrent(&context) ?: context ? 0 : cudaSetDevice(0);
}

static void *or_default(void *stream) {
    static void *defaults[2];
    LOCKED;
    int device;
    REQUIRE(!enter() && !cuCtxGetDevice(&device));
    if (!stream && !defaults[device]) cuStreamCreate(&defaults[device], NON_BLOCKING);
    return stream ?: defaults[device];
}

int cudaGetDeviceProperties(struct properties *properties, int device) {
    *properties = (struct properties){.memory = 80L << 30, .warp = 32, .major = 9};
    return cuDeviceGetName(properties->name, sizeof properties->name, device);
}

int cudaGetLastError(void) { return 0; }
int cudaDriverGetVersion(int *version) { return *version = 13000, 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -1, 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0, 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return *status = 0, 0; }
int cudaThreadExchangeStreamCaptureMode(int *mode) { return 0; }
int cudaIpcGetMemHandle(char handle[64], void *address) { return memset(handle, 0, 64), 0; }
int cudaIpcGetEventHandle(char handle[64], void *event) { return memset(handle, 0, 64), 0; }

int cudaDeviceSynchronize(void) { return enter() ?: cuCtxSynchronize(); }
int cudaStreamCreateWithPriority(void **stream, unsigned flags, int priority) { return enter() ?: cuStreamCreate(stream, flags); }
int cudaStreamSynchronize(void *stream) { return cuStreamSynchronize(or_default(stream)); }
int cudaEventCreateWithFlags(void **event, unsigned flags) { return enter() ?: cuEventCreate(event, flags); }
int cudaEventRecord(void *event, void *stream) { return cuEventRecord(event, or_default(stream)); }
int cudaEventRecordWithFlags(void *event, void *stream, unsigned flags) { return cudaEventRecord(event, stream); }
int cudaEventQuery(void *event) { return cuEventQuery(event); }
int cudaEventSynchronize(void *event) { return cuEventSynchronize(event); }
int cudaEventDestroy(void *event) { return cuEventDestroy_v2(event); }

int cudaMalloc(void **address, size_t len) { return enter() ?: cuMemAlloc_v2(address, len); }
int cudaFree(void *address) { return cudaDeviceSynchronize() ?: address ? cuMemFree_v2(address) : 0; }
int cudaMemGetInfo(size_t *left, size_t *total) { return enter() ?: cuMemGetInfo_v2(left, total); }
int cudaHostAlloc(void **address, size_t len, unsigned flags) { return enter() ?: cuMemHostAlloc(address, len, flags); }
int cudaFreeHost(void *address) { return cudaDeviceSynchronize() ?: cuMemFreeHost(address); }

int cudaMemcpyAsync(void *to, const void *from, size_t len, enum direction direction, void *stream) {
    if (direction == HOST_TO_DEVICE) return cuMemcpyHtoDAsync_v2(to, from, len, or_default(stream));
    if (direction == DEVICE_TO_HOST) return cuMemcpyDtoHAsync_v2(to, from, len, or_default(stream));
    REQUIRE(direction == DEVICE_TO_DEVICE);
    return cuMemcpyDtoDAsync_v2(to, from, len, or_default(stream));
}
