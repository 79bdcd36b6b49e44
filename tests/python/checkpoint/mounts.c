// Preloaded, this makes folders behave like the mounts that people save to. A path's name says how:
//
//   /fuse/     has no nameless files, shared mappings, locks, links, preallocation, renames of
//              folders or syncs of folders. Direct I/O needs 64 KiB. An open file cannot be
//              removed.
//   /bucket/   is /fuse/ that also renames and truncates nothing, and takes writes only in order.
//   /keeps/    removes nothing.
//   /offline/  fails a written file when it is closed.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define REFUSE_IF(condition, error) \
  if (condition) return errno = (error), -1

static const char* path_of(int file) {
  static __thread char path[4096];
  char link[64];
  sprintf(link, "/proc/self/fd/%d", file);
  const ssize_t size = readlink(link, path, sizeof path - 1);
  path[size < 0 ? 0 : size] = 0;
  return path;
}

static int is_bucket(const char* path) { return strstr(path, "/bucket/") != NULL; }
static int is_fuse(const char* path) { return is_bucket(path) || strstr(path, "/fuse/"); }

static struct stat status_of(const char* path) {
  struct stat status = {0};
  stat(path, &status);
  return status;
}

static int is_open(const char* path) {
  char own[4096];
  snprintf(own, sizeof own, "%s", path);
  for (int file = 3; file < 256; ++file) {
    if (strcmp(path_of(file), own) == 0) return !S_ISDIR(status_of(own).st_mode);
  }
  return 0;
}

static int is_misaligned(int file, const void* bytes, size_t size, off_t at) {
  return is_fuse(path_of(file)) && (fcntl(file, F_GETFL) & O_DIRECT) &&
         (((size_t)bytes | size | at) & 0xffff);
}

static int is_out_of_order(int file, off_t at) {
  return is_bucket(path_of(file)) && status_of(path_of(file)).st_size != at;
}

int open64(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = va_arg(rest, int);
  va_end(rest);
  REFUSE_IF(is_fuse(path) && (flags & O_TMPFILE) == O_TMPFILE, EOPNOTSUPP);
  return REAL(open64)(path, flags, mode);
}

ssize_t pread(int file, void* bytes, size_t size, off_t at) {
  REFUSE_IF(is_misaligned(file, bytes, size, at), EINVAL);
  return REAL(pread)(file, bytes, size, at);
}

ssize_t pwrite(int file, const void* bytes, size_t size, off_t at) {
  REFUSE_IF(is_misaligned(file, bytes, size, at) || is_out_of_order(file, at), EINVAL);
  return REAL(pwrite)(file, bytes, size, at);
}

ssize_t write(int file, const void* bytes, size_t size) {
  REFUSE_IF(is_out_of_order(file, lseek(file, 0, SEEK_CUR)), EINVAL);
  return REAL(write)(file, bytes, size);
}

int close(int file) {
  const int fails = strstr(path_of(file), "/offline/") && (fcntl(file, F_GETFL) & O_ACCMODE);
  const int result = REAL(close)(file);
  REFUSE_IF(fails, EIO);
  return result;
}

int fsync(int file) {
  REFUSE_IF(is_fuse(path_of(file)) && S_ISDIR(status_of(path_of(file)).st_mode), EINVAL);
  return 0;
}

int rename(const char* from, const char* to) {
  REFUSE_IF(is_bucket(from), ENOSYS);
  REFUSE_IF(is_fuse(from) && S_ISDIR(status_of(from).st_mode), EMFILE);
  return REAL(rename)(from, to);
}

int unlink(const char* path) {
  REFUSE_IF(strstr(path, "/keeps/") && access(path, F_OK) == 0, EPERM);
  REFUSE_IF(is_fuse(path) && is_open(path), EACCES);
  return REAL(unlink)(path);
}

int remove(const char* path) {
  return S_ISDIR(status_of(path).st_mode) ? rmdir(path) : unlink(path);
}

int symlink(const char* target, const char* path) {
  REFUSE_IF(is_fuse(path), EOPNOTSUPP);
  return REAL(symlink)(target, path);
}

int ftruncate(int file, off_t size) {
  REFUSE_IF(is_bucket(path_of(file)), EPERM);
  return REAL(ftruncate)(file, size);
}

int fallocate(int file, int mode, off_t at, off_t size) {
  REFUSE_IF(is_fuse(path_of(file)), ENOSYS);
  return REAL(fallocate)(file, mode, at, size);
}

int flock(int file, int operation) {
  REFUSE_IF(is_fuse(path_of(file)), ENOSYS);
  return syscall(SYS_flock, file, operation);
}

void* mmap(void* address, size_t size, int access, int flags, int file, off_t at) {
  if (file >= 0 && (flags & MAP_SHARED) && is_fuse(path_of(file)))
    return errno = ENODEV, MAP_FAILED;
  return (void*)syscall(SYS_mmap, address, size, access, flags, file, at);
}

#define SECOND_NAME(name) __typeof__(name##64) name##64 __attribute__((alias(#name)))
SECOND_NAME(pread);
SECOND_NAME(pwrite);
SECOND_NAME(ftruncate);
SECOND_NAME(fallocate);
SECOND_NAME(mmap);
