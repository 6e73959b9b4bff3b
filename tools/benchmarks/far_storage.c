/* A read-only mirror of a folder that takes a millisecond longer over every request, as network storage does.
 * Usage: far_storage FOLDER MOUNT_POINT. It runs until it is sent SIGTERM. */
#define _GNU_SOURCE
#define FUSE_USE_VERSION 35
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdlib.h>
#include <unistd.h>

static int root;

static const char *arrive(const char *path) {
    usleep(1000);
    return path[1] ? path + 1 : ".";
}

static int describe(const char *path, struct stat *status, struct fuse_file_info *file) {
    return fstatat(root, arrive(path), status, 0) ? -errno : 0;
}

static int list(const char *path, void *out, fuse_fill_dir_t add, off_t offset, struct fuse_file_info *file,
                enum fuse_readdir_flags flags) {
    DIR *folder = fdopendir(openat(root, arrive(path), O_RDONLY));
    if (!folder) return -errno;
    for (struct dirent *entry; (entry = readdir(folder));) add(out, entry->d_name, NULL, 0, 0);
    return closedir(folder);
}

static int open_file(const char *path, struct fuse_file_info *file) {
    int descriptor = openat(root, arrive(path), O_RDONLY);
    file->fh = descriptor;
    file->keep_cache = 1;
    return descriptor < 0 ? -errno : 0;
}

/* The reply is spliced from the mirrored file, so that this process leaves the cores to those being timed. */
static int read_file(const char *path, struct fuse_bufvec **reply, size_t size, off_t offset,
                     struct fuse_file_info *file) {
    arrive(path);
    if (!(*reply = malloc(sizeof **reply))) return -ENOMEM;
    **reply = FUSE_BUFVEC_INIT(size);
    (*reply)->buf[0] = (struct fuse_buf){.size = size, .flags = FUSE_BUF_IS_FD | FUSE_BUF_FD_SEEK, .fd = file->fh, .pos = offset};
    return 0;
}

static int close_file(const char *path, struct fuse_file_info *file) { return close(file->fh); }

static void *configure(struct fuse_conn_info *connection, struct fuse_config *config) {
    connection->want |= connection->capable & FUSE_CAP_SPLICE_WRITE;
    connection->max_background = connection->congestion_threshold = 64;
    config->use_ino = 1;
    return NULL;
}

int main(int count, char **arguments) {
    struct fuse_operations operations = {.init = configure, .getattr = describe, .readdir = list,
                                         .open = open_file, .read_buf = read_file, .release = close_file};
    if (count != 3 || (root = open(arguments[1], O_RDONLY | O_DIRECTORY)) < 0) return 2;
    char *options[] = {arguments[0], "-f", "-oro,max_threads=64", arguments[2]};
    return fuse_main(4, options, &operations, NULL);
}
