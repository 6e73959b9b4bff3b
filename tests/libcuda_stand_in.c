/* Just enough of libcuda for cuda-bindings to load, to check what our calls become in C. The device is the host. */
#include <stddef.h>
#include <string.h>

enum { OK = 0, BAD_VALUE = 1, BAD_DEVICE = 101, BAD_CONTEXT = 201, BAD_HANDLE = 400 };
#define STREAM ((void *)0x7F0000000010)

int held; /* contexts, pinned ranges and events that were not given back */
static char context, event, *pinned;
static size_t pinned_size;
static __thread int pushed;

static int give_back(int valid) { return valid ? (held--, OK) : BAD_HANDLE; }

static int cuInit(unsigned flags) { return flags ? BAD_VALUE : OK; }
static int cuDeviceGet(int *device, int number) { return number ? BAD_DEVICE : (*device = 5, OK); }
static int cuDevicePrimaryCtxRetain(void **out, int device) { return device != 5 ? BAD_DEVICE : (*out = &context, held++, OK); }
static int cuDevicePrimaryCtxRelease(int device) { return give_back(device == 5); }
static int cuCtxPushCurrent(void *which) { return which != &context ? BAD_CONTEXT : (pushed++, held++, OK); }
static int cuCtxPopCurrent(void **out) { return *out = &context, give_back(pushed--); }
static int cuMemHostUnregister(char *start) { return give_back(pushed && start == pinned); }
static int cuEventCreate(void **out, unsigned flags) { return flags != 3 ? BAD_VALUE : (*out = &event, held++, OK); }
static int cuEventDestroy(void *which) { return give_back(which == &event); }
static int cuEventRecord(void *which, void *stream) { return which == &event && stream == STREAM ? OK : BAD_HANDLE; }
static int cuEventSynchronize(void *which) { return which == &event ? OK : BAD_HANDLE; }
static int cuStreamSynchronize(void *stream) { return stream == STREAM ? OK : BAD_HANDLE; }

static int cuMemHostRegister(char *start, size_t size, unsigned flags) {
    if (!pushed) return BAD_CONTEXT;
    pinned = start, pinned_size = size, held++;
    return flags ? BAD_VALUE : OK;
}

static int cuMemcpyHtoDAsync(void *device, char *host, size_t size, void *stream) {
    if (stream != STREAM) return BAD_HANDLE;
    if (!pushed || host < pinned || host + size > pinned + pinned_size) return BAD_VALUE;
    memcpy(device, host, size);
    return OK;
}

typedef struct { size_t x, y; int kind; char *host, *device; void *array; size_t pitch; } Side;
typedef struct { Side from, to; size_t width, rows; } Copy2D;

static int cuMemcpy2DAsync(Copy2D *copy, void *stream) {
    Side from = copy->from, to = copy->to;
    int status = from.kind == 1 && to.kind == 2 && !(from.x | from.y | to.x | to.y) ? OK : BAD_VALUE;
    for (size_t row = 0; row < copy->rows && !status; row++)
        status = cuMemcpyHtoDAsync(to.device + row * to.pitch, from.host + row * from.pitch, copy->width, stream);
    return status;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
#define OFFER(each) if (!strcmp(name, #each)) *function = each;
    *function = NULL;
    OFFER(cuInit) OFFER(cuDeviceGet) OFFER(cuDevicePrimaryCtxRetain) OFFER(cuDevicePrimaryCtxRelease)
    OFFER(cuCtxPushCurrent) OFFER(cuCtxPopCurrent) OFFER(cuMemHostRegister) OFFER(cuMemHostUnregister)
    OFFER(cuEventCreate) OFFER(cuEventDestroy) OFFER(cuEventRecord) OFFER(cuEventSynchronize)
    OFFER(cuStreamSynchronize) OFFER(cuMemcpyHtoDAsync) OFFER(cuMemcpy2DAsync)
    return OK;
}
