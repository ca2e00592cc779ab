/* Preloaded. Counts the calls on what is under FAKE_DISK, and spoils the FAKE_NTH with FAKE_ERRNO, or else by SIGKILL.
 * Each fsync copies what it makes durable to FAKE_SYNCED/INODE: a file's bytes, or a folder's lines of `INODE NAME`.
 * FAKE_TRACE prints every call. */
#include "fake.h"
#include <dirent.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>

#define REAL(name) ({ static void *found; (__typeof__(&name))(found ?: (found = dlsym(RTLD_NEXT, #name))); })
#define LAST(type, after) ({ va_list rest; va_start(rest, after); type last = va_arg(rest, type); va_end(rest); last; })

enum { TAKES_NO_ROOM, TAKES_ROOM };
static long calls, room = -1, refused;

/* Lets this many more calls take room, or all of them if it is negative. Returns how many were refused meanwhile. */
long leave_room(long count) {
    LOCKED;
    long before = refused;
    room = count, refused = 0;
    return before;
}

static bool is_ours(int fd, const char *name) {
    char link[64], path[4096] = "";
    const char *disk = getenv("FAKE_DISK");
    if (!name || *name != '/') {
        snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
        if (REAL(readlink)(link, path, sizeof path - 1) < 0) return false;
        name = path;
    }
    return disk && !strncmp(name, disk, strlen(disk)) && strchr("/", name[strlen(disk)]);
}

/* Whether this call is to fail. If so, `spoil` comes next. */
static bool is_due(const char *call, int fd, const char *name, bool takes_room) {
    int before = errno;
    bool counts = is_ours(fd, name);
    errno = before;
    if (!counts) return false;
    LOCKED;
    if (getenv("FAKE_TRACE")) dprintf(2, "disk call: %s\n", call);
    if (takes_room && room == 0) return ++refused;
    if (takes_room && room > 0) room--;
    if (++calls != atol(getenv("FAKE_NTH") ?: "0")) return false;
    dprintf(2, "disk fault: %s %s\n", call, name ?: "");
    return true;
}

static void spoil(void) {
    int chosen = atoi(getenv("FAKE_ERRNO") ?: "0");
    if (!chosen) {
        LOCKED;
        kill(getpid(), SIGKILL);
    }
    errno = chosen;
}

#define CHECK(type, fd, name, takes_room) \
    if (is_due(__func__, fd, name, takes_room)) return spoil(), (type)-1
#define WRAP(type, call, fd, name, takes_room, parameters, ...) \
    type call parameters { \
        CHECK(type, fd, name, takes_room); \
        return REAL(call)(__VA_ARGS__); \
    }
#define BY_FD(type, call, takes_room, parameters, ...) WRAP(type, call, fd, NULL, takes_room, parameters, __VA_ARGS__)
#define BY_PATH(type, call, takes_room, parameters, ...) WRAP(type, call, -1, path, takes_room, parameters, __VA_ARGS__)
#define BY_BOTH(type, call, takes_room, parameters, ...) WRAP(type, call, fd, path, takes_room, parameters, __VA_ARGS__)

typedef const char *Path;
BY_PATH(int, open, flags & O_CREAT, (Path path, int flags, ...), path, flags, LAST(int, flags))
BY_PATH(int, open64, flags & O_CREAT, (Path path, int flags, ...), path, flags, LAST(int, flags))
BY_BOTH(int, openat64, flags & O_CREAT, (int fd, Path path, int flags, ...), fd, path, flags, LAST(int, flags))
BY_BOTH(int, statx, TAKES_NO_ROOM, (int fd, Path path, int how, unsigned of, struct statx *to), fd, path, how, of, to)
BY_BOTH(int, fstatat64, TAKES_NO_ROOM, (int fd, Path path, struct stat64 *to, int how), fd, path, to, how)
BY_PATH(int, stat64, TAKES_NO_ROOM, (Path path, struct stat64 *to), path, to)
BY_PATH(int, lstat64, TAKES_NO_ROOM, (Path path, struct stat64 *to), path, to)
BY_FD(int, fstat64, TAKES_NO_ROOM, (int fd, struct stat64 *to), fd, to)
BY_PATH(int, statvfs, TAKES_NO_ROOM, (Path path, struct statvfs *to), path, to)
BY_FD(int, fstatvfs, TAKES_NO_ROOM, (int fd, struct statvfs *to), fd, to)
BY_PATH(ssize_t, readlink, TAKES_NO_ROOM, (Path path, char *to, size_t len), path, to, len)
BY_FD(ssize_t, read, TAKES_NO_ROOM, (int fd, void *to, size_t len), fd, to, len)
BY_FD(ssize_t, pread64, TAKES_NO_ROOM, (int fd, void *to, size_t len, off64_t at), fd, to, len, at)
BY_FD(ssize_t, preadv2, TAKES_NO_ROOM, (int fd, const struct iovec *to, int n, off_t at, int how), fd, to, n, at, how)
BY_FD(off64_t, lseek64, TAKES_NO_ROOM, (int fd, off64_t at, int from), fd, at, from)
BY_FD(int, ftruncate64, TAKES_ROOM, (int fd, off64_t len), fd, len)
BY_FD(int, fallocate, TAKES_ROOM, (int fd, int how, off_t at, off_t len), fd, how, at, len)
BY_FD(int, sync_file_range, TAKES_ROOM, (int fd, off64_t at, off64_t len, unsigned how), fd, at, len, how)
BY_PATH(int, mkdir, TAKES_ROOM, (Path path, mode_t mode), path, mode)
BY_PATH(int, rename, TAKES_ROOM, (Path from, Path path), from, path)
BY_BOTH(int, linkat, TAKES_ROOM, (int in, Path from, int fd, Path path, int how), in, from, fd, path, how)
BY_PATH(int, symlink, TAKES_ROOM, (Path to, Path path), to, path)
BY_PATH(int, unlink, TAKES_NO_ROOM, (Path path), path)
BY_BOTH(int, unlinkat, TAKES_NO_ROOM, (int fd, Path path, int how), fd, path, how)
BY_PATH(int, rmdir, TAKES_NO_ROOM, (Path path), path)
BY_PATH(int, chmod, TAKES_NO_ROOM, (Path path, mode_t mode), path, mode)
BY_FD(int, fchmod, TAKES_NO_ROOM, (int fd, mode_t mode), fd, mode)
BY_PATH(int, chown, TAKES_NO_ROOM, (Path path, uid_t user, gid_t group), path, user, group)
BY_FD(int, fchown, TAKES_NO_ROOM, (int fd, uid_t user, gid_t group), fd, user, group)
BY_FD(int, futimens, TAKES_NO_ROOM, (int fd, const struct timespec times[2]), fd, times)
BY_FD(int, flock, TAKES_NO_ROOM, (int fd, int how), fd, how)
BY_FD(int, fcntl, TAKES_NO_ROOM, (int fd, int command, ...), fd, command, LAST(void *, command))
BY_FD(void *, mmap, TAKES_NO_ROOM, (void *to, size_t n, int may, int how, int fd, off_t at), to, n, may, how, fd, at)

long syscall(long number, ...) {
    long with[6];
    va_list rest;
    va_start(rest, number);
    for (int n = 0; n < 6; n++) with[n] = va_arg(rest, long);
    va_end(rest);
    if (number == SYS_renameat2 && is_due("renameat2", with[2], (Path)with[3], TAKES_ROOM)) return spoil(), -1;
    return REAL(syscall)(number, with[0], with[1], with[2], with[3], with[4], with[5]);
}

/* rustix calls these by their other names. */
BY_BOTH(int, renameat2, TAKES_ROOM, (int in, Path from, int fd, Path path, unsigned how), in, from, fd, path, how)
int statvfs64(Path path, struct statvfs64 *to) { return statvfs(path, (struct statvfs *)to); }
int fstatvfs64(int fd, struct statvfs64 *to) { return fstatvfs(fd, (struct statvfs *)to); }
int fallocate64(int fd, int how, off64_t at, off64_t len) { return fallocate(fd, how, at, len); }
ssize_t pwritev64(int fd, const struct iovec *parts, int count, off64_t at) { return pwritev(fd, parts, count, at); }

DIR *opendir(Path path) { return is_due(__func__, -1, path, TAKES_NO_ROOM) ? spoil(), NULL : REAL(opendir)(path); }

struct dirent64 *readdir64(DIR *folder) {
    struct dirent64 *item = REAL(readdir64)(folder);
    bool is_dots = item && (!strcmp(item->d_name, ".") || !strcmp(item->d_name, ".."));
    return !is_dots && is_due(__func__, dirfd(folder), NULL, TAKES_NO_ROOM) ? spoil(), NULL : item;
}

/* A write that fails leaves half of its pages behind. */
ssize_t write(int fd, const void *from, size_t len) {
    if (!is_due(__func__, fd, NULL, TAKES_ROOM)) return REAL(write)(fd, from, len);
    return REAL(write)(fd, from, len / 8192 * 4096), spoil(), -1;
}

ssize_t pwrite64(int fd, const void *from, size_t len, off64_t at) {
    if (!is_due(__func__, fd, NULL, TAKES_ROOM)) return REAL(pwrite64)(fd, from, len, at);
    return REAL(pwrite64)(fd, from, len / 8192 * 4096, at), spoil(), -1;
}

/* It always falls short, as it may: in its first part, at that part's end, or in its second, in turn. */
ssize_t pwritev(int fd, const struct iovec *parts, int count, off_t at) {
    static _Atomic unsigned turns;
    unsigned turn = turns++ % 3;
    if (turn < 2) return pwrite64(fd, parts[0].iov_base, turn ? parts[0].iov_len : parts[0].iov_len / 2, at);
    if (is_due(__func__, fd, NULL, TAKES_ROOM)) return spoil(), -1;
    return REAL(pwritev)(fd, (struct iovec[]){parts[0], {parts[1].iov_base, parts[1].iov_len / 2}}, 2, at);
}

static int keep(int fd) {
    char path[4096];
    struct stat64 status;
    LOCKED;
    REQUIRE(!REAL(fstat64)(fd, &status));
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    int from = REAL(open64)(path, O_RDONLY);
    snprintf(path, sizeof path, "%s/%lu", getenv("FAKE_SYNCED"), status.st_ino);
    int to = REAL(open64)(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    REQUIRE(from >= 0 && to >= 0);
    if (S_ISDIR(status.st_mode)) {
        DIR *folder = fdopendir(from);
        for (struct dirent64 *item; (item = REAL(readdir64)(folder));)
            dprintf(to, "%lu %s\n", item->d_ino, item->d_name);
        closedir(folder);
    } else {
        REQUIRE(sendfile(to, from, NULL, status.st_size) >= 0);
        close(from);
    }
    REAL(futimens)(to, (struct timespec[]){status.st_atim, status.st_mtim});
    return close(to);
}

int fsync(int fd) {
    CHECK(int, fd, NULL, TAKES_ROOM);
    return getenv("FAKE_SYNCED") && is_ours(fd, NULL) ? keep(fd) : REAL(fsync)(fd);
}

int fdatasync(int fd) { return fsync(fd); }

/* The date is FAKE_LATER seconds ahead. */
int clock_gettime(clockid_t clock, struct timespec *time) {
    int status = REAL(clock_gettime)(clock, time);
    if (clock == CLOCK_REALTIME) time->tv_sec += atoi(getenv("FAKE_LATER") ?: "0");
    return status;
}
