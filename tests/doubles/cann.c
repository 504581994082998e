// A double of the device calls that the real Yuanrong makes: CANN's, and its P2P library's.
//
// As in CANN, each thread has its own current device, and a link belongs to the device of the
// thread that made it. A link is a file in memory: the sender appends, and the receiver empties it.

#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK = 0, WRONG_DEVICE = 1, BROKEN = 2, MOST_POSTED = 4096 };

typedef struct {
    int device, file;
} Link;

static __thread int device = -1;
static __thread struct { Link *link; void *target; uint64_t size; } posted[MOST_POSTED];
static __thread int posted_count;

int current_device(void) { return device; }

int aclrtSetDevice(int index) {
    device = index;
    return OK;
}

int aclrtGetCurrentContext(void **context) {
    *context = device < 0 ? NULL : &device;
    return OK;
}

int aclrtCreateStream(void **stream) { return aclrtGetCurrentContext(stream); }
int aclrtCreateEvent(void **event) { return aclrtGetCurrentContext(event); }
int aclrtRecordEvent(void *event, void *stream) { return OK; }

int aclrtSynchronizeEvent(void *event) {
    int count = posted_count;
    off_t offset = posted_count = 0;
    for (int at = 0; at < count; offset += posted[at++].size) {
        ssize_t got = pread(posted[at].link->file, posted[at].target, posted[at].size, offset);
        if (got != (ssize_t)posted[at].size) return BROKEN;
    }
    return count && ftruncate(posted[0].link->file, 0) ? BROKEN : OK;
}

int P2PGetRootInfo(char *path) {
    if (device < 0) return WRONG_DEVICE;
    sprintf(path, "/proc/%d/fd/%d", getpid(), memfd_create("link", 0));
    return OK;
}

int P2PCommInitRootInfo(const char *path, int role, int medium, Link **link) {
    *link = malloc(sizeof(Link));
    **link = (Link){device, open(path, O_RDWR | O_APPEND)};
    return (*link)->file < 0 ? BROKEN : OK;
}

int P2PSend(void *source, uint64_t size, int type, Link *link, void *stream) {
    if (device != link->device) return WRONG_DEVICE;
    return write(link->file, source, size) == (ssize_t)size ? OK : BROKEN;
}

int P2PRecv(void *target, uint64_t size, int type, Link *link, void *stream) {
    if (device != link->device) return WRONG_DEVICE;
    if (posted_count == MOST_POSTED) return BROKEN;
    posted[posted_count++] = (typeof(posted[0])){link, target, size};
    return OK;
}
