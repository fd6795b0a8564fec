/* A stand-in for libnvidia-ml.so.1, with the calls that the agent makes.
 *
 * Every call reads the file named by FAKE_NVML_STATE again, so a test can change the hardware
 * under a running agent. Its lines are `KEY VALUE`; tests/support/nvml.py writes them. A value of
 * `!N` makes the call fail with error N, and a missing key means "not supported". A value of
 * `hang` blocks the call until it is changed. A GPU's key `all` applies to every call about it.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { DRIVER_NOT_LOADED = 9, TIMEOUT = 10, SIZE = 256, XID_EVENT = 8, RECOVERY_ACTION = 230 };

typedef void *Gpu; /* its index plus one */
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory2;
typedef struct { unsigned pid; unsigned long long memory; unsigned instances[2]; } Process;
typedef struct { unsigned id, scope; int64_t times[2]; unsigned type, status; uint64_t value; } Field;
typedef struct { Gpu gpu; unsigned long long type, data; unsigned instances[2]; } Event;
typedef struct { Gpu gpu; unsigned delivered; } EventSet;

static _Atomic int users;

static int look_up_once(const char *key, char *value) {
    const char *path = getenv("FAKE_NVML_STATE");
    FILE *state = path ? fopen(path, "r") : NULL;
    if (!state) return DRIVER_NOT_LOADED;
    char line[SIZE];
    size_t length = strlen(key);
    int status = NOT_SUPPORTED;
    while (fgets(line, SIZE, state)) {
        if (strncmp(line, key, length) || line[length] != ' ') continue;
        line[strcspn(line, "\n")] = 0;
        strcpy(value, line + length + 1);
        status = value[0] == '!' ? atoi(value + 1) : SUCCESS;
        break;
    }
    fclose(state);
    return status;
}

static int look_up(const char *key, char *value) {
    int status;
    while ((status = look_up_once(key, value)) == SUCCESS && !strcmp(value, "hang")) usleep(20000);
    return status;
}

/* The value of `name`, or of `INDEX.name` for a GPU. */
static int text(Gpu gpu, const char *name, char *out, unsigned size) {
    char key[SIZE], value[SIZE] = "";
    if (!users) return UNINITIALIZED;
    int index = (int)(intptr_t)gpu - 1;
    snprintf(key, SIZE, "%d.all", index);
    int status = gpu ? look_up(key, value) : NOT_SUPPORTED;
    snprintf(key, SIZE, "%d.%s", index, name);
    if (status == NOT_SUPPORTED) status = look_up(gpu ? key : name, value);
    snprintf(out, size, "%s", value);
    return status;
}

static int number(Gpu gpu, const char *name, unsigned *out) {
    char value[SIZE] = "";
    int status = text(gpu, name, value, SIZE);
    *out = atoi(value);
    return status;
}

/* A value that is a list of numbers. */
static int numbers(Gpu gpu, const char *name, unsigned *out, unsigned *count) {
    char value[SIZE] = "";
    int status = text(gpu, name, value, SIZE), length;
    *count = 0;
    for (char *at = value; sscanf(at, "%u%n", out + *count, &length) == 1; at += length) ++*count;
    return status;
}

static int far_end(Gpu gpu, unsigned link, char *out, unsigned size) {
    char name[32];
    snprintf(name, sizeof name, "link%u", link);
    return text(gpu, name, out, size);
}

int nvmlInitWithFlags(unsigned flags) {
    char value[SIZE];
    int status = look_up("driver", value);
    users += status == SUCCESS;
    return status;
}

int nvmlShutdown(void) { return users ? (users--, SUCCESS) : UNINITIALIZED; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(NULL, "driver", out, size); }
int nvmlSystemGetCudaDriverVersion(unsigned *out) { return number(NULL, "cuda", out); }
int nvmlDeviceGetCount_v2(unsigned *out) { return number(NULL, "count", out); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu *gpu) {
    unsigned unused;
    *gpu = (Gpu)(intptr_t)(index + 1);
    return number(*gpu, "handle", &unused);
}

int nvmlDeviceGetUUID(Gpu gpu, char *out, unsigned size) { return text(gpu, "uuid", out, size); }
int nvmlDeviceGetName(Gpu gpu, char *out, unsigned size) { return text(gpu, "name", out, size); }
int nvmlDeviceGetMinorNumber(Gpu gpu, unsigned *out) { return number(gpu, "minor", out); }
int nvmlDeviceGetPciInfo_v3(Gpu gpu, Pci *pci) { return text(gpu, "bus_id", pci->bus_id, 32); }

int nvmlDeviceGetMigMode(Gpu gpu, unsigned *current, unsigned *pending) {
    int status = number(gpu, "mig", current);
    *pending = *current;
    return status;
}

int nvmlDeviceGetMemoryInfo(Gpu gpu, Memory *memory) {
    unsigned mib;
    int status = number(gpu, "memory_mib", &mib);
    memory->total = memory->free = (unsigned long long)mib << 20;
    return status;
}

int nvmlDeviceGetCudaComputeCapability(Gpu gpu, int *major, int *minor) {
    char value[SIZE] = "";
    int status = text(gpu, "capability", value, SIZE);
    sscanf(value, "%d.%d", major, minor);
    return status;
}

int nvmlDeviceGetNvLinkState(Gpu gpu, unsigned link, unsigned *active) {
    char end[SIZE] = "";
    int status = far_end(gpu, link, end, SIZE);
    *active = strcmp(end, "down") != 0;
    return status;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(Gpu gpu, unsigned link, unsigned *type) {
    char end[SIZE] = "";
    int status = far_end(gpu, link, end, SIZE);
    *type = strcmp(end, "switch") ? 0 : 2;
    return status;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Gpu gpu, unsigned link, Pci *pci) {
    return far_end(gpu, link, pci->bus_id, 32);
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Gpu *gpu) {
    char key[SIZE], value[SIZE];
    for (int index = 0;; index++) {
        snprintf(key, SIZE, "%d.uuid", index);
        int status = look_up(key, value);
        if (status == NOT_SUPPORTED || status == DRIVER_NOT_LOADED) return NOT_FOUND;
        if (!strcmp(value, uuid)) return nvmlDeviceGetHandleByIndex_v2(index, gpu);
    }
}

int nvmlDeviceGetUtilizationRates(Gpu gpu, unsigned *rates) { return number(gpu, "busy", rates); }
int nvmlDeviceGetPowerUsage(Gpu gpu, unsigned *out) { return number(gpu, "milliwatts", out); }
int nvmlDeviceGetTemperature(Gpu gpu, int sensor, unsigned *out) { return number(gpu, "celsius", out); }

int nvmlDeviceGetMemoryInfo_v2(Gpu gpu, Memory2 *memory) {
    unsigned mib;
    int status = number(gpu, "used_mib", &mib);
    memory->used = (unsigned long long)mib << 20;
    return status;
}

int nvmlDeviceGetTotalEccErrors(Gpu gpu, int uncorrected, int aggregate, unsigned long long *out) {
    unsigned count;
    int status = number(gpu, uncorrected ? "uncorrected" : "corrected", &count);
    *out = count;
    return aggregate ? NOT_SUPPORTED : status;
}

int nvmlDeviceGetRemappedRows(Gpu gpu, unsigned *a, unsigned *b, unsigned *pending, unsigned *failed) {
    number(gpu, "remap_pending", pending);
    return number(gpu, "remap_failed", failed);
}

int nvmlDeviceGetFieldValues(Gpu gpu, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        unsigned value = 0;
        field->status = field->id == RECOVERY_ACTION ? number(gpu, "recovery", &value) : NOT_SUPPORTED;
        field->value = value;
    }
    return SUCCESS;
}

static int processes(Gpu gpu, const char *name, unsigned *count, Process *out) {
    unsigned pids[SIZE], room = *count;
    int status = numbers(gpu, name, pids, count);
    if (status == SUCCESS && *count > room) return INSUFFICIENT_SIZE;
    for (unsigned n = 0; n < *count; n++) out[n].pid = pids[n];
    return status;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu gpu, unsigned *count, Process *out) {
    return processes(gpu, "compute_pids", count, out);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Gpu gpu, unsigned *count, Process *out) {
    return processes(gpu, "graphics_pids", count, out);
}

/* `xids` lists all that a GPU has ever had. A set gets those that are added after it registers. */
int nvmlEventSetCreate(EventSet **set) { return (*set = calloc(1, sizeof **set)), SUCCESS; }

int nvmlDeviceRegisterEvents(Gpu gpu, unsigned long long types, EventSet *set) {
    unsigned xids[SIZE];
    if (types & XID_EVENT) set->gpu = gpu;
    return numbers(gpu, "xids", xids, &set->delivered);
}

int nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned milliseconds) {
    unsigned xids[SIZE], count;
    int status = numbers(set->gpu, "xids", xids, &count);
    if (status != SUCCESS) return status;
    if (set->delivered >= count) return TIMEOUT;
    *event = (Event){set->gpu, XID_EVENT, xids[set->delivered++]};
    return SUCCESS;
}
