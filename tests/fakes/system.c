/* Preloaded. Shows the files that describe the machine from under FAKE_ROOT, and spoils reads, writes and locks. */
#include "fake.h"
#include <signal.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static const char *moved(const char *path, char *room) {
    static const char *const starts[] = {
        "/proc/modules", "/proc/sys/kernel/osrelease", "/proc/self/mounts", "/dev/nvidia", "/run/udev",
        "/etc/cufile.json", "/sys/bus/pci/devices/0000:fa:", "/sys/class/block/md", NULL,
    };
    for (int n = 0; getenv("FAKE_ROOT") && path && starts[n]; n++)
        if (!strncmp(path, starts[n], strlen(starts[n]))) return snprintf(room, 4096, "%s%s", getenv("FAKE_ROOT"), path), room;
    if (fault("cgroup") && path && (strstr(path, "/sys/fs/cgroup") == path || !strcmp(path, "/proc/self/cgroup")))
        return snprintf(room, 4096, "%s%s", getenv("FAKE_ROOT"), path), room;
    return path;
}

static int chosen_errno(void) { return atoi(getenv("FAKE_ERRNO") ?: "22"); }

int open64(const char *path, int flags, ...) {
    char room[4096];
    va_list rest;
    va_start(rest, flags);
    int fd = REAL(open64)(moved(path, room), flags, va_arg(rest, int));
    va_end(rest);
    if (fd >= 0 && flags & O_DIRECT && fault("direct_open") && is_chosen(fd)) return close(fd), errno = chosen_errno(), -1;
    return fd;
}

FILE *fopen64(const char *path, const char *mode) {
    char room[4096];
    return REAL(fopen64)(moved(path, room), mode);
}

/* As the kernel answers for a file that the caller may only read. */
int mincore(void *start, size_t len, unsigned char *pages) {
    return fault("blind_mincore") ? (*pages = 1, 0) : REAL(mincore)(start, len, pages);
}

/* As when the disk answers a read that may not wait before the kernel has given up on it. */
ssize_t preadv2(int fd, const struct iovec *into, int count, off_t offset, int how) {
    return REAL(preadv2)(fd, into, count, offset, fault("instant_disk") ? how & ~RWF_NOWAIT : how);
}

ssize_t pread64(int fd, void *into, size_t len, off64_t offset) {
    static __thread unsigned calls;
    static int has_slept;
    bool is_direct = fcntl(fd, F_GETFL) & O_DIRECT;
    if (is_direct && fault("count_reads")) report("direct_reads", 1);
    if (is_direct && fault("direct_read") && is_chosen(fd)) return errno = chosen_errno(), -1;
    if (fault("short") && ++calls % 3 == 0) return errno = EINTR, -1;
    if (fault("short") && len > 4096) len = is_direct ? len / 8192 * 4096 : len / 2 + 1;
    if (fault("one_slow_read") && offset > 1 << 20 && is_chosen(fd) && !__atomic_exchange_n(&has_slept, 1, __ATOMIC_RELAXED)) {
        kill(getpid(), SIGINT);
        sleep(1);
    }
    if (fault("truncate") && offset > 1 << 20 && is_chosen(fd)) REQUIRE(!truncate(getenv("FAKE_ONLY"), 1 << 20));
    if (fault("early_end") && offset > 1 << 20 && is_chosen(fd)) return 0;
    return REAL(pread64)(fd, into, len, offset);
}

/* The kernel tells only the first who waits that a write has failed. */
int sync_file_range(int fd, off64_t offset, off64_t len, unsigned how) {
    static int has_failed;
    bool waits_for_weights = how & SYNC_FILE_RANGE_WAIT_AFTER && len > 1 << 20;
    if (waits_for_weights && fault("stuck_disk"))
        for (report("stuck_threads", 1);;) pause();
    if (waits_for_weights && fault("writeback") && !__atomic_exchange_n(&has_failed, 1, __ATOMIC_RELAXED))
        return report("failed_writebacks", 1), errno = chosen_errno(), -1;
    return REAL(sync_file_range)(fd, offset, len, how);
}

/* Looked up once: the real libcufile throws if each call uses `dlsym`. */
static long (*real_syscall)(long, ...);
__attribute__((constructor)) static void find_syscall(void) { real_syscall = REAL(syscall); }

/* Reads by io_uring would go round the faults of `pread64`, so those forbid it. */
long syscall(long number, ...) {
    static int enters;
    long with[6];
    va_list rest;
    va_start(rest, number);
    for (int n = 0; n < 6; n++) with[n] = va_arg(rest, long);
    va_end(rest);
    bool sets_up = number == SYS_io_uring_setup, submits = number == SYS_io_uring_enter;
    bool spoils = sets_up && (fault("direct_read") || fault("short") || fault("one_slow_read") || fault("early_end") ||
                              (fault("truncate") && !fault("truncate_for_ring")));
    if (spoils || (sets_up && fault("no_ring"))) return errno = chosen_errno(), -1;
    if (submits && fault("ring_breaks") && __atomic_add_fetch(&enters, 1, __ATOMIC_RELAXED) > 3) return errno = chosen_errno(), -1;
    if (submits && fault("truncate_for_ring")) REQUIRE(!truncate(getenv("FAKE_ONLY"), 1 << 20));
    long result = real_syscall(number, with[0], with[1], with[2], with[3], with[4], with[5]);
    if (sets_up && result < 0 && fault("count_reads")) report("refused_rings", 1);
    if (submits && result > 0 && fault("count_reads")) report("ring_reads", result);
    return result;
}

/* With `idle_locks` everyone gets every lock, and with `no_locks` nobody does. */
static bool locks_are_stubbed(void) { return fault("idle_locks") || fault("no_locks"); }

static int stubbed_lock(void) {
    report("stubbed_locks", 1);
    return fault("no_locks") ? (errno = chosen_errno(), -1) : 0;
}

int flock(int fd, int operation) { return locks_are_stubbed() ? stubbed_lock() : REAL(flock)(fd, operation); }

int fcntl(int fd, int command, ...) {
    va_list rest;
    va_start(rest, command);
    struct flock *argument = va_arg(rest, void *);
    va_end(rest);
    bool asks = command == F_OFD_GETLK, sets = command == F_OFD_SETLK || command == F_OFD_SETLKW;
    if (!(asks || sets) || !locks_are_stubbed()) return REAL(fcntl)(fd, command, argument);
    if (asks && fault("idle_locks")) argument->l_type = F_UNLCK;
    return stubbed_lock();
}
