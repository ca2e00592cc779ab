/* 3FS's client library, for files under FAKE_3FS_MOUNT. Reads happen only when they are waited for, backwards. */
#include "fake.h"
#include <time.h>

struct iov { char *base; void *handle; char id[16], mount[256]; size_t size, block_size; int numa; };
struct read { char *into; int fd; size_t offset, len; const void *cookie; };
struct ior { struct iov iov; struct read *reads; char mount[256]; int entries, prepared, submitted, depth; };
struct completion { int32_t index, reserved; int64_t result; const void *cookie; };

static bool registered[4096];
static long files, rings, buffers, largest_ring, largest_buffer;

static bool is_mount(const char *path) { return getenv("FAKE_3FS_MOUNT") && !strcmp(path, getenv("FAKE_3FS_MOUNT")); }

int hf3fs_extract_mount_point(char *mount, int size, const char *path) {
    const char *ours = getenv("FAKE_3FS_MOUNT");
    return ours && !strncmp(path, ours, strlen(ours)) ? snprintf(mount, size, "%s", ours) + 1 : -1;
}

int hf3fs_iorcreate4(struct ior *ior, const char *mount, int entries, bool for_read, int depth, int timeout, int numa, uint64_t flags) {
    LOCKED;
    REQUIRE(for_read && entries > 0);
    if (!is_mount(mount)) return -EINVAL;
    *ior = (struct ior){.reads = calloc(entries, sizeof *ior->reads), .entries = entries, .depth = depth};
    if (entries > largest_ring) largest_ring = entries;
    return rings++, 0;
}

int hf3fs_iovcreate(struct iov *iov, const char *mount, size_t size, size_t block_size, int numa) {
    LOCKED;
    if (!is_mount(mount) || fault("no_shared_memory")) return -ENOMEM;
    *iov = (struct iov){mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), iov, .size = size};
    if ((long)size > largest_buffer) largest_buffer = size;
    return buffers++, 0;
}

/* Until this is called, the buffer has a name in /dev/shm, which a killed process would leave behind. */
void hf3fs_iovunlink(struct iov *iov) { iov->handle = NULL; }

void hf3fs_iordestroy(struct ior *ior) {
    LOCKED;
    rings--, free(ior->reads);
}

void hf3fs_iovdestroy(struct iov *iov) {
    LOCKED;
    buffers--, munmap(iov->base, iov->size);
}

/* Success is zero or below, and an error is positive. */
int hf3fs_reg_fd(int fd, uint64_t flags) {
    LOCKED;
    if (registered[fd] || (fault("no_file") && is_chosen(fd))) return EBADF;
    return registered[fd] = true, files++, -fd;
}

void hf3fs_dereg_fd(int fd) {
    LOCKED;
    REQUIRE(registered[fd] && fcntl(fd, F_GETFL) != -1);
    registered[fd] = false, files--;
}

int hf3fs_prep_io(struct ior *ior, struct iov *iov, bool read, char *into, int fd, size_t offset, uint64_t len, const void *cookie) {
    bool is_unlinked = !iov->handle;
    REQUIRE(is_unlinked);
    REQUIRE(read && registered[fd] && len > 0 && iov->base <= into && into + len <= iov->base + iov->size);
    if (ior->prepared == ior->entries) return -EAGAIN;
    ior->reads[ior->prepared] = (struct read){into, fd, offset, len, cookie};
    return ior->prepared++;
}

int hf3fs_submit_ios(struct ior *ior) {
    bool would_wait_for_more = ior->depth > 0 && ior->prepared % ior->depth;
    REQUIRE(!would_wait_for_more);
    return ior->submitted = ior->prepared, 0;
}

int hf3fs_wait_for_ios(struct ior *ior, struct completion *ends, int room, int least, const struct timespec *deadline) {
    LOCKED;
    REQUIRE(ior->submitted >= least && deadline->tv_sec > time(NULL));
    int count = 0;
    for (; count < room && count < 3 && ior->submitted; count++) {
        struct read r = ior->reads[ior->prepared = --ior->submitted];
        bool fails = fault("fail_midway") && r.offset > 0 && is_chosen(r.fd);
        ssize_t result = fails ? -EIO : TEMP_FAILURE_RETRY(pread64(r.fd, r.into, r.len, r.offset));
        ends[count] = (struct completion){ior->submitted, 0, result, r.cookie};
    }
    return count;
}

__attribute__((destructor)) static void finish(void) {
    report("live_3fs_files", files), report("live_3fs_rings", rings), report("live_3fs_buffers", buffers);
    report("largest_ring", largest_ring), report("largest_3fs_buffer", largest_buffer);
}
