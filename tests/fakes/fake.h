/* What the fakes share. They prove logic, never speed or DMA. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* A broken rule ends the process, so that no caller can take it for an error to recover from. */
#define REQUIRE(rule) \
    do { \
        if (!(rule)) { \
            fprintf(stderr, "broken rule in %s: %s\n", __func__, #rule); \
            abort(); \
        } \
    } while (0)

/* Holds the library's lock to the end of the block. */
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static inline void unlock(int *held) { pthread_mutex_unlock(&lock); }

/* Whether `name` is one of the words in FAKE_FAULTS. */
static inline bool fault(const char *name) {
    char all[512], word[64];
    snprintf(all, sizeof all, " %s ", getenv("FAKE_FAULTS") ?: "");
    snprintf(word, sizeof word, " %s ", name);
    return strstr(all, word);
}

/* Whether faults apply to this file: its path holds FAKE_ONLY, or that is unset. */
static inline bool is_chosen(int fd) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, getenv("FAKE_ONLY") ?: "");
}

/* Adds a line to the file FAKE_REPORT. A name that starts with `live` counts things that must be gone at exit. */
static inline void report(const char *name, long value) {
    FILE *file = getenv("FAKE_REPORT") ? fopen(getenv("FAKE_REPORT"), "a") : NULL;
    if (file) fprintf(file, "%s %ld\n", name, value), fclose(file);
}
