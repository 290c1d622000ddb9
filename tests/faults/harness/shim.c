// An LD_PRELOAD library that offsets the wall clock, injects write and sync errors, and journals changes to the
// database files, from which shim.py computes their contents after a power cut. It makes raw system calls, because an
// allocator may read the clock before dlsym is safe to call.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

// These three definitions must match shim.py.
struct shim_config { int64_t clock_offset_seconds, write_errno, sync_errno, skip_syncs; };
enum operation { WRITE, TRUNCATE, SYNC, FAILED_SYNC, UNLINK };
static const char *const FILE_SUFFIXES[] = {"", "-wal", "-journal"};

static const struct shim_config DEFAULT_CONFIG;
static const volatile struct shim_config *config = &DEFAULT_CONFIG;
static const char *database_path;
static int journal_fd = -1;

__attribute__((constructor)) static void initialize_shim(void) {
    int fd = open(getenv("SHIM_CONFIG"), O_RDONLY | O_CLOEXEC);
    void *mapped = mmap(NULL, sizeof *config, PROT_READ, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED) abort();
    close(fd);
    config = mapped;
    database_path = getenv("SHIM_DATABASE");
    if (!database_path) return;
    journal_fd = open(getenv("SHIM_JOURNAL"), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (journal_fd < 0) abort();
}

// Returns the index of `path` in FILE_SUFFIXES, or -1 if it is not a database file.
static int get_file_index_by_path(const char *path) {
    if (!database_path || strncmp(path, database_path, strlen(database_path))) return -1;
    for (size_t index = 0; index < sizeof FILE_SUFFIXES / sizeof *FILE_SUFFIXES; index++)
        if (!strcmp(path + strlen(database_path), FILE_SUFFIXES[index])) return index;
    return -1;
}

static int get_file_index_by_fd(int fd) {
    char link[32];
    char path[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return database_path && readlink(link, path, sizeof path - 1) > 0 ? get_file_index_by_path(path) : -1;
}

static void append_journal_entry(enum operation operation, int file_index, int64_t offset, const void *data,
                                 int64_t length) {
    if (file_index < 0) return;
    int64_t header[] = {operation, file_index, offset, length};
    struct iovec parts[] = {{header, sizeof header}, {(void *)data, length}};
    if (writev(journal_fd, parts, 2) != (ssize_t)sizeof header + length) abort();
}

ssize_t pwrite64(int fd, const void *data, size_t length, off64_t offset) {
    int file_index = get_file_index_by_fd(fd);
    int injected_errno = config->write_errno;
    if (file_index >= 0 && injected_errno) {
        errno = injected_errno;
        return -1;
    }
    ssize_t written = syscall(SYS_pwrite64, fd, data, length, offset);
    if (written > 0) append_journal_entry(WRITE, file_index, offset, data, written);
    return written;
}

int ftruncate64(int fd, off64_t length) {
    int result = syscall(SYS_ftruncate, fd, length);
    if (!result) append_journal_entry(TRUNCATE, get_file_index_by_fd(fd), length, NULL, 0);
    return result;
}

int unlink(const char *path) {
    int result = syscall(SYS_unlinkat, AT_FDCWD, path, 0);
    if (!result) append_journal_entry(UNLINK, get_file_index_by_path(path), 0, NULL, 0);
    return result;
}

int fsync(int fd) {
    int file_index = get_file_index_by_fd(fd);
    int injected_errno = config->sync_errno;
    if (file_index >= 0 && config->skip_syncs) return 0;
    if (file_index >= 0 && injected_errno) {
        append_journal_entry(FAILED_SYNC, file_index, 0, NULL, 0);
        errno = injected_errno;
        return -1;
    }
    // Journaled before the system call, which does not cover concurrent writes from other threads.
    append_journal_entry(SYNC, file_index, 0, NULL, 0);
    return syscall(SYS_fsync, fd);
}

ssize_t pwrite(int fd, const void *data, size_t length, off_t offset) { return pwrite64(fd, data, length, offset); }
int ftruncate(int fd, off_t length) { return ftruncate64(fd, length); }
int fdatasync(int fd) { return fsync(fd); }

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (!result && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE))
        now->tv_sec += config->clock_offset_seconds;
    return result;
}

int gettimeofday(struct timeval *now, void *zone) {
    int result = syscall(SYS_gettimeofday, now, zone);
    if (!result) now->tv_sec += config->clock_offset_seconds;
    return result;
}

time_t time(time_t *out) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (out) *out = now.tv_sec;
    return now.tv_sec;
}
